"""What `load` and `sweep` show."""

from urllib.parse import urlsplit

import numpy as np

from bench.load.summary import Group, LoadRun
from bench.load.sweep import Trial, highest_rate
from bench.report.plots import Lines
from bench.report.report import Report, Table, amount, duration

MEASURES = {
    "first_token": "First token",
    "gap": "Gap between events",
    "per_token": "Time per token",
    "end_to_end": "End to end",
}
_UNITS = {"token": "Tokens/s", "prompt_token": "Prompt tokens/s", "vector": "Vectors/s"}
_PERCENTILES = {"Median": 50, "p90": 90, "p95": 95, "p99": 99, "Longest": 100}


def load_report(url: str, runs: list[LoadRun]) -> Report:
    groups = [group for run in runs for group in run.groups]
    throughput = [_throughput(group, bool(runs[0].goal)) for group in groups]
    latency = [
        {"Workload": group.name, "Time": label, "Mean": duration(spread.mean)}
        | {name: duration(spread.percentiles[rank]) for name, rank in _PERCENTILES.items()}
        for group in groups
        for measure, label in MEASURES.items()
        if (spread := group.latency.get(measure))
    ]
    notes = [f"{run.workload.name}: {run.warning}" for run in runs if run.warning]
    notes += [
        f"{run.workload.name} ended before a chat beside it was due."
        for run in runs
        if run.workload.chats_beside and len(run.groups) == 1
    ]
    return Report(
        f"Load on {runs[0].model}",
        [Table("Throughput", throughput), Table("Latency", latency, 2), _errors(groups)],
        runs,
        notes,
        [plot for group in groups if group.succeeded for plot in _plots_of(group, runs[0].goal)],
        _tested(url, runs[0], {run.workload.name: str(run.workload) for run in runs}),
    )


def sweep_report(url: str, trials: list[Trial], share: float) -> Report:
    trials = sorted(trials, key=lambda trial: trial.rate)
    goal, best = trials[0].run.goal, highest_rate(trials)
    rank = round(100 * share)
    rows = [
        {"Offered/s": amount(trial.rate), "Passed": "yes" if trial.passed else "no"}
        | _throughput(trial.run.main, has_goal=True)
        | {
            f"{MEASURES[measure]}, p{rank}": duration(spread.percentiles[rank])
            for measure in goal
            if (spread := trial.run.main.latency.get(measure))
        }
        for trial in trials
    ]
    if any(trial.lost_server for trial in trials):
        result = "The sweep has no result, as the server could not be reached."
    elif best is None:
        result = f"At no rate that was tried did {share:.0%} of requests meet the goal."
    else:
        bound = ", the highest that was tried" if trials[-1].passed else ""
        result = f"{share:.0%} of requests meet the goal at up to {amount(best)} a second{bound}."
    warnings = [f"At {amount(t.rate)}/s: {t.run.warning}" for t in trials if t.run.warning]
    first = trials[0].run
    workload = f"Each trial has its own rate. The slowest had {first.workload}"
    return Report(
        f"Sweep on {trials[0].run.model}",
        [Table("Trials", rows, 3), _errors([trial.run.main for trial in trials])],
        {"highest_rate": best, "share": share, "trials": trials},
        [result, *warnings],
        _sweep_plots(trials, share),
        _tested(url, first, {first.workload.name: workload}, f"For {share:.0%} of requests: "),
    )


def _tested(url: str, run: LoadRun, workloads: dict[str, str], share: str = "") -> dict[str, str]:
    limits = [f"{MEASURES[name].lower()} within {duration(s)}" for name, s in run.goal.items()]
    address = urlsplit(url)
    return {
        "Server": address._replace(netloc=address.netloc.rpartition("@")[2]).geturl(),
        "Model": run.model,
        **{f"Workload {name}": text for name, text in workloads.items()},
        "Goal": share + ", and ".join(limits) if limits else "none was set",
    }


def _throughput(group: Group, has_goal: bool) -> dict[str, str]:
    rates = group.per_second
    row = {
        "Workload": group.name,
        "Requests": f"{group.sent:,}",
        "Errors": f"{group.sent - group.succeeded:,}",
        "Time": duration(group.seconds),
        "Requests/s": amount(rates["request"]),
        **{label: amount(rates[unit]) for unit, label in _UNITS.items() if rates[unit]},
    }
    if has_goal:
        row["Within goal"] = f"{group.within_goal / group.sent:.1%}"
        row["Goodput/s"] = amount(rates["good_request"])
    return row


def _errors(groups: list[Group]) -> Table:
    rows = [
        {"Workload": g.name, "Kind": kind, "Example": g.error_examples[kind], "Count": f"{count:,}"}
        for g in groups
        for kind, count in g.errors.items()
    ]
    return Table("Errors", rows, 3)


def _plots_of(group: Group, goal: dict[str, float]) -> list[Lines]:
    times = np.linspace(0, group.seconds, len(group.timeline) + 1)[1:].tolist()
    plots = [
        Lines(f"{group.name}: requests ended, a second", "seconds", {"": (times, group.timeline)})
    ]
    for measure, label in MEASURES.items():
        if spread := group.latency.get(measure):
            line = range(101), [1000 * seconds for seconds in spread.percentiles]
            limit = 1000 * goal[measure] if measure in goal else None
            plots.append(
                Lines(f"{group.name}: {label.lower()}, ms", "percentile", {group.name: line}, limit)
            )
    return plots


def _sweep_plots(trials: list[Trial], share: float) -> list[Lines]:
    rates, across = [trial.rate for trial in trials], "offered, a second"
    done = {
        name: (rates, [trial.run.main.per_second[unit] for trial in trials])
        for name, unit in (("all", "request"), ("within goal", "good_request"))
    }
    attained = {"within goal": (rates, [100 * trial.attained for trial in trials])}
    plots = [
        Lines("Requests a second", across, done, has_points=True),
        Lines("Within goal, %", across, attained, 100 * share, has_points=True),
    ]
    for measure, limit in trials[0].run.goal.items():
        spreads = {t.rate: s for t in trials if (s := t.run.main.latency.get(measure))}
        lines = {
            f"p{rank}": (list(spreads), [1000 * s.percentiles[rank] for s in spreads.values()])
            for rank in (50, round(100 * share))
        }
        plots.append(Lines(f"{MEASURES[measure]}, ms", across, lines, 1000 * limit, True))
    return plots
