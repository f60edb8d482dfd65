"""Measures contenders in turn, so that a machine's drift favours none."""

import contextlib
import itertools
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from bench.compare.contenders import Contender, Measure, Measurement
from bench.load.lengths import Lengths
from bench.load.script import write_script
from bench.load.summary import LoadRun
from bench.load.workloads import Workload
from bench.report.report import amount

WARM_UP_TOKENS = 8
FEWEST_WARM_UPS = 4


@dataclass
class Results:
    # By workload, and then by contender.
    measured: dict[str, dict[str, list[Measurement]]] = field(default_factory=dict)
    void: list[str] = field(default_factory=list)


def run_rounds(
    contenders: list[Contender], workloads: list[Workload], rounds: int, seed: int, together: bool
) -> Results:
    results = Results({workload.name: defaultdict(list) for workload in workloads})
    with contextlib.ExitStack() as stack:
        if together:
            contenders = _started_at_once(contenders, stack)
        # Where a start costs nothing, the runs that are compared can follow each other at once.
        turns = [[workload] for workload in workloads] if together else [workloads]
        for number, turn in itertools.product(range(rounds), turns):
            for contender in contenders[:: -1 if number % 2 else 1]:
                with contender.start() as measure:
                    for workload in turn:
                        measurement = _warmed_up(measure, workload, seed + number)
                        _note(results, f"Round {number + 1}", contender.label, measurement)
    return results


def _started_at_once(contenders: list[Contender], stack: contextlib.ExitStack) -> list[Contender]:
    def start(contender: Contender) -> Contender:
        measure = stack.enter_context(contender.start())
        return replace(contender, start=lambda: contextlib.nullcontext(measure))

    with ThreadPoolExecutor(len(contenders)) as threads:
        return list(threads.map(start, contenders))


def _warmed_up(measure: Measure, workload: Workload, seed: int) -> Measurement:
    warm_up = workload.as_warm_up(max(FEWEST_WARM_UPS, workload.concurrency or 0))
    tokens = Lengths(min(WARM_UP_TOKENS, round(workload.max_tokens.middle)))
    measure(replace(warm_up, max_tokens=tokens), seed)
    return measure(workload, seed)


def _note(results: Results, when: str, label: str, measurement: Measurement) -> None:
    run = measurement.run
    workload = run.workload
    line = f"{when}, {workload.name}, {label}"
    if flaw := _flaw(run):
        results.void.append(line := f"{line} is void: {flaw}")
    else:
        results.measured[workload.name][label].append(measurement)
        line += f": {amount(run.main.per_second[workload.unit])} {workload.unit}s/s"
    print(line, file=sys.stderr)


def _flaw(run: LoadRun) -> str | None:
    """A server must not win by doing less."""
    for group in run.groups:
        for kind, count in group.errors.items():
            return f"{count} of {group.sent} requests met {kind}: {group.error_examples[kind]}"
    bodies = [b for c in write_script(run.workload, run.model, run.seed) for b in c.turns]
    if run.workload.route == "embedding":
        made, owed = run.main.vectors, len(bodies) * run.workload.inputs
    else:
        made = run.main.completion_tokens
        owed = sum(body.get("max_tokens") or 0 for body in bodies if body.get("ignore_eos"))
    return f"{made:,} of {owed:,} arrived" if made < owed else None
