"""Times chats beside bulk work, and each alone, on Headrace and on `vllm serve`."""

import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from bench.compare.servers import HEADRACE, VLLM
from bench.compare.setup import Setup
from bench.errors import BenchError
from bench.load.lengths import Lengths
from bench.load.run import run_load
from bench.load.summary import Group
from bench.load.target import Target
from bench.load.workloads import WORKLOADS, Workload, chats_beside
from bench.report.report import Table, duration

IDLE_CHATS = 15
# Bulk requests are all sent at once and not streamed, so the last is silent for the whole run.
SILENCE_SECONDS = 3600


@dataclass(frozen=True)
class Scenario:
    bulk: Workload
    flags: tuple[str, ...] = ()


_PROMPTS = replace(WORKLOADS["mixed"], name="prompts", burstiness=0)
_ANSWERS = replace(_PROMPTS, name="answers", prompt_words=Lengths(10), max_tokens=Lengths(256))
SCENARIOS = {"prompts": Scenario(_PROMPTS), "answers": Scenario(_ANSWERS, ("--max-num-seqs", "32"))}


class _Round(NamedTuple):
    bulk_alone: Group
    chats_alone: Group
    bulk: Group
    chats: Group


def measure_mixed(setup: Setup, requests: dict[str, int], rounds: int) -> Table:
    """`requests` has the size of the bulk work in each scenario to run."""
    runs: dict[tuple[str, str], list[_Round]] = defaultdict(list)
    for name, number in itertools.product(requests, range(rounds)):
        bulk = replace(SCENARIOS[name].bulk, requests=requests[name])
        for launcher in (HEADRACE, VLLM)[:: -1 if number % 2 else 1]:
            print(f"Round {number + 1}, {name}, {launcher.label}", file=sys.stderr)
            with launcher.start(setup, *SCENARIOS[name].flags) as server:
                result = _round(Target(server.url, timeout=SILENCE_SECONDS), bulk, number)
            runs[name, launcher.label].append(result)
    rows = [{"Bulk work": name, "Server": label} | _row(own) for (name, label), own in runs.items()]
    return Table("Chats beside bulk work", rows, 2)


def _round(target: Target, bulk: Workload, seed: int) -> _Round:
    def groups(workload: Workload) -> list[Group]:
        run = run_load(target, workload, seed)
        if run.has_errors:
            raise BenchError(f"the run is void: {[group.error_examples for group in run.groups]}")
        return run.groups

    groups(replace(bulk.as_warm_up(8), max_tokens=Lengths(8)))
    alone = replace(bulk.without_chats(), name="alone")
    idle = replace(chats_beside(bulk), name="idle", requests=IDLE_CHATS, rate=None, concurrency=1)
    measured = [*groups(alone), *groups(idle), *groups(bulk)]
    if len(measured) < len(_Round._fields):
        raise BenchError("the run is void, as the bulk work ended before a chat was due")
    return _Round(*measured)


def _row(rounds: list[_Round]) -> dict[str, str]:
    def times(measure: str) -> str:
        idle = median(r.chats_alone.latency[measure].median for r in rounds)
        beside = median(r.chats.latency[measure].median for r in rounds)
        longest = max(r.chats.latency[measure].percentiles[100] for r in rounds)
        return ", ".join(map(duration, (idle, beside, longest)))

    return {
        "First token: idle, beside, slowest": times("first_token"),
        "Gap: idle, beside, longest": times("gap"),
        "Bulk alone": duration(median(r.bulk_alone.seconds for r in rounds)),
        "Bulk beside chats": duration(median(r.bulk.seconds for r in rounds)),
    }
