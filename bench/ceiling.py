"""Finds what one front can carry, with a simulated engine that steps as fast as a GPU."""

from dataclasses import dataclass, replace

from bench.compare.contenders import Measurement, measure
from bench.load.lengths import Lengths
from bench.load.target import Target
from bench.load.workloads import Workload
from bench.report.report import Report, Table, amount, duration
from bench.servers import running_simulated, running_simulated_remotely

GPU_STEP_SECONDS = 0.005
# So slow that no token waits for another, which would make more streams look cheaper.
CALM_STEP_SECONDS = 0.3


@dataclass(frozen=True)
class _Case:
    step_seconds: float
    workload: Workload
    is_remote: bool = False
    has_access_log: bool = False


def _streams(count: int, tokens: int, step_seconds: float) -> _Case:
    workload = Workload(f"{count:,} streams", count, count, max_tokens=Lengths(tokens))
    return _Case(step_seconds, workload)


def _requests(clients: int) -> _Case:
    workload = Workload(
        f"{clients:,} clients", 10_000, clients, stream=False, max_tokens=Lengths(1)
    )
    return _Case(GPU_STEP_SECONDS, workload)


def _cost_cases() -> list[_Case]:
    """Each unit of work, from a local worker and from one across the link."""
    whole = Workload("Whole answers", 1024, 256, stream=False, max_tokens=Lengths(1000))
    requests = _requests(256)
    local = [_streams(64, 2000, GPU_STEP_SECONDS), _Case(GPU_STEP_SECONDS, whole), requests]
    remote = [_renamed(case, "remote", is_remote=True) for case in local]
    return [*local, *remote, _renamed(requests, "access log", has_access_log=True)]


def _renamed(
    case: _Case, suffix: str, is_remote: bool = False, has_access_log: bool = False
) -> _Case:
    workload = replace(case.workload, name=f"{case.workload.name}, {suffix}")
    return _Case(case.step_seconds, workload, is_remote, has_access_log)


CASES = {
    "tokens": [_streams(count, 1000, GPU_STEP_SECONDS) for count in (128, 256, 512, 1024)],
    "requests": [_requests(clients) for clients in (16, 64, 256)],
    "open-streams": [_streams(count, 100, CALM_STEP_SECONDS) for count in (500, 5000)],
    "costs": _cost_cases(),
}


def measure_ceiling(names: list[str], processes: int) -> Report:
    measured = {name: [_measure(case, processes) for case in CASES[name]] for name in names}
    tables = [
        Table(f"{name}, at {duration(CASES[name][0].step_seconds)} a step", list(map(_row, own)))
        for name, own in measured.items()
    ]
    runs = [measurement.run for own in measured.values() for measurement in own]
    notes = [f"{run.workload.name}: {run.warning}" for run in runs if run.warning]
    return Report("The front's ceiling", tables, measured, notes)


def _measure(case: _Case, processes: int) -> Measurement:
    flags = {
        "--step-seconds": case.step_seconds,
        "--max-num-seqs": case.workload.concurrency,
        "--max-num-batched-tokens": 10**6,
        "--prefill-tokens-per-second": 10**9,
    }
    words = ["--overlap", *(f"{flag}={value}" for flag, value in flags.items())]
    words += ["--no-disable-access-log"] if case.has_access_log else []
    with (
        running_simulated_remotely(words) if case.is_remote else running_simulated(words) as server
    ):
        return measure(Target(server.url), server.root, processes, case.workload, seed=0)


def _row(measurement: Measurement) -> dict[str, str]:
    group, unit = measurement.run.main, measurement.run.workload.unit
    errors = {"Errors": f"{group.sent - group.succeeded:,}"}
    if not group.succeeded:
        return {"Load": group.name} | errors
    by_name = {process.name: process for process in measurement.processes}
    front, worker = by_name["front"], by_name.get("engine")
    rate = group.per_second[unit]
    row = {"Load": group.name, f"{unit.title()}s/s": amount(rate)}
    if group.events:
        row["Tokens an event"] = f"{group.completion_tokens / group.events:.2f}"
        row["Gap, p99"] = duration(group.latency["gap"].percentiles[99])
    return row | {
        "Front CPU": f"{amount(1e6 * front.cpu_seconds / (rate * group.seconds))} µs/{unit}",
        "Front busy": f"{front.cpu_seconds / group.seconds:.0%}",
        "Worker busy": f"{worker.cpu_seconds / group.seconds:.0%}" if worker else "",
        "Supervisor busy": f"{by_name['main'].cpu_seconds / group.seconds:.0%}",
        "Front memory": f"{front.peak_mib:,.0f} MiB",
        **errors,
    }
