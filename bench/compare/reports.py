"""What `compare` shows. Each figure is the median of its rounds."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from statistics import median

from bench.compare.contenders import Measurement
from bench.compare.rounds import Results
from bench.report.plots import Bars
from bench.report.report import Report, Table, amount, duration
from bench.usage import ProcessUsage

_Rounds = list[Measurement]


def compare_report(results: Results, model: str, flags: list[str]) -> Report:
    measured = {workload: own for workload, own in results.measured.items() if own}
    rates, costs, processes, warnings = [], [], [], dict[str, str | None]()
    for workload, by_server in measured.items():
        ours = by_server.get("headrace")
        for server, rounds in by_server.items():
            names = {"Workload": workload, "Server": server}
            rates.append(names | _speed(rounds, ours))
            costs.append(names | _cost(rounds))
            processes += [names | row for row in _processes(rounds)]
            warnings |= {f"{workload}, {server}": m.run.warning for m in rounds if m.run.warning}
    workloads = {
        f"Workload {name}": str(next(iter(own.values()))[0].run.workload)
        for name, own in measured.items()
    }
    return Report(
        f"Servers compared on {model}",
        [Table("Speed", rates, 2), Table("Cost", costs, 2), Table("Processes", processes, 3)],
        results,
        [*results.void, *(f"{where}: {warning}" for where, warning in warnings.items())],
        [_bars(*item) for item in measured.items()],
        {"Model": model, "Flags": shlex.join(flags)} | workloads,
    )


def _rates(rounds: _Rounds) -> list[float]:
    return [m.run.main.per_second[m.run.workload.unit] for m in rounds]


def _speed(rounds: _Rounds, ours: _Rounds | None) -> dict[str, str]:
    rates = _rates(rounds)
    row = {
        "Rate": f"{amount(median(rates))} {rounds[0].run.workload.unit}s/s",
        "Range": f"{amount(min(rates))} to {amount(max(rates))}",
        "Headrace's ratio": _ratio(ours, rounds) if ours and ours is not rounds else "",
    }
    # With chats beside bulk work, it is their times that matter.
    groups = [measurement.run.groups[-1] for measurement in rounds]
    for measure, label in (("first_token", "First token"), ("end_to_end", "End to end")):
        if medians := [g.latency[measure].median for g in groups if measure in g.latency]:
            row[label] = duration(median(medians))
    if waits := [
        g.latency["first_token"].percentiles[100] for g in groups if "first_token" in g.latency
    ]:
        row["Longest wait"] = duration(max(waits))
    return row


def _ratio(ours: _Rounds, theirs: _Rounds) -> str:
    """Taken within each round, as a machine's speed drifts. A round is known by its seed."""
    our_rates = {m.run.seed: rate for m, rate in zip(ours, _rates(ours), strict=True)}
    ratios = [
        our_rates[m.run.seed] / rate
        for m, rate in zip(theirs, _rates(theirs), strict=True)
        if m.run.seed in our_rates
    ]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def _cost(rounds: _Rounds) -> dict[str, str]:
    row: dict[str, str] = {}
    has_front = len({process.is_engine for process in rounds[0].processes}) > 1
    parts: dict[str, Callable[[ProcessUsage], bool]] = {
        "Front": lambda p: not p.is_engine,
        "All": bool,
    }
    for label, counts in parts.items():
        is_shown = has_front or label == "All"
        cpu, memory = _usage(rounds, counts) if is_shown else ("", "")
        row |= {f"{label}: CPU": cpu, f"{label}: memory": memory}
    return row


def _processes(rounds: _Rounds) -> list[dict[str, str]]:
    counts: dict[str, int] = defaultdict(int)
    for process in rounds[0].processes:
        counts[process.name] += 1
    rows = []
    for name, count in counts.items():
        cpu, memory = _usage(rounds, lambda process, name=name: process.name == name)  # type: ignore[misc]
        rows.append(
            {"Process": name if count == 1 else f"{count} × {name}", "CPU": cpu, "Memory": memory}
        )
    return rows


def _usage(rounds: _Rounds, counts: Callable[[ProcessUsage], bool]) -> tuple[str, str]:
    cpus, memories = [], []
    for measurement, rate in zip(rounds, _rates(rounds), strict=True):
        own = list(filter(counts, measurement.processes))
        cpus.append(sum(p.cpu_seconds for p in own) / (rate * measurement.run.main.seconds))
        memories.append(sum(p.peak_mib for p in own))
    unit = rounds[0].run.workload.unit
    return f"{amount(1e6 * median(cpus))} µs/{unit}", f"{median(memories):,.0f} MiB"


def _bars(workload: str, by_server: dict[str, _Rounds]) -> Bars:
    unit = next(iter(by_server.values()))[0].run.workload.unit
    rates = {server: _rates(rounds) for server, rounds in by_server.items()}
    bars = {server: (min(own), median(own), max(own)) for server, own in rates.items()}
    return Bars(workload, f"{unit}s a second", bars)
