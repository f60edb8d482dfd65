"""`load` and `sweep`, which drive a server that is running."""

import argparse
import math
import os
import sys
from dataclasses import replace

from bench import values
from bench.errors import BenchError
from bench.load.flags import add_workload_flags, chosen_workloads
from bench.load.reports import load_report, sweep_report
from bench.load.run import run_load
from bench.load.summary import Goal, LoadRun
from bench.load.sweep import highest_rate, sweep
from bench.load.target import Target
from bench.load.workloads import Workload
from bench.report.report import add_output_flags, amount, publish

DEFAULT_WORKLOAD = "chats"
FEWEST_REQUESTS_IN_TRIAL = 20

_GOALS = ("first_token", "per_token", "end_to_end")


def add_load(parser: argparse.ArgumentParser) -> None:
    """load a running server"""
    add = parser.add_argument_group("server").add_argument
    add("--url", type=values.url, default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--model", help="default: the first that the server lists")
    key = os.environ.get("HEADRACE_API_KEY")
    add("--api-key", type=values.api_key, default=key, help="default: $HEADRACE_API_KEY")
    add("--timeout", type=values.seconds, default="300s", help="of silence (default: %(default)s)")
    add("--warm-up", type=values.count, metavar="N", help="requests to send first, unmeasured")
    add_workload_flags(parser, DEFAULT_WORKLOAD)
    add = parser.add_argument_group("goal", "Goodput counts requests that meet all.").add_argument
    for name in _GOALS:
        add(f"--max-{name.replace('_', '-')}", type=values.seconds, metavar="TIME")
    add_output_flags(parser)
    parser.set_defaults(run=_load)


def add_sweep(parser: argparse.ArgumentParser) -> None:
    """find the highest rate at which a running server meets a goal"""
    add_load(parser)
    add = parser.add_argument_group("sweep", "It begins at --rate, or at 1.").add_argument
    share = values.within(int, 1, 100)
    add("--percent", type=share, default=95, help="that must meet the goal (default: %(default)s)")
    add("--trial", type=values.seconds, default="20s", help="of arrivals (default: %(default)s)")
    parser.set_defaults(run=_sweep)


def _load(args: argparse.Namespace) -> int:
    runs = []
    for workload in chosen_workloads(args, [DEFAULT_WORKLOAD]):
        _warm_up(args, workload)
        runs.append(_run(args, workload, args.seed))
    publish(load_report(args.url, runs), args)
    return int(any(run.has_errors for run in runs))


def _sweep(args: argparse.Namespace) -> int:
    args.rate = args.rate or 1
    workload, *others = chosen_workloads(args, [DEFAULT_WORKLOAD])
    if not _goal(args):
        raise BenchError("a sweep needs a goal, such as --max-first-token 500ms")
    if others or args.requests:
        raise BenchError("a sweep takes one --workload, and --trial in place of --requests")
    _warm_up(args, workload)
    seeds = iter(range(args.seed, sys.maxsize))  # or a trial would find its prompts cached

    def run_at(rate: float) -> LoadRun:
        requests = max(FEWEST_REQUESTS_IN_TRIAL, math.ceil(rate * args.trial))
        run = _run(args, replace(workload, rate=rate, requests=requests), next(seeds))
        met = f"{run.main.within_goal:,} of {run.main.sent:,}"
        print(f"At {amount(rate)} a second, {met} met the goal.", file=sys.stderr)
        return run

    trials = sweep(run_at, args.rate, args.percent / 100)
    publish(sweep_report(args.url, trials, args.percent / 100), args)
    return int(highest_rate(trials) is None)


def _warm_up(args: argparse.Namespace, workload: Workload) -> None:
    if args.warm_up:
        _run(args, workload.as_warm_up(args.warm_up), args.seed)


def _run(args: argparse.Namespace, workload: Workload, seed: int) -> LoadRun:
    target = Target(args.url, args.model, args.api_key, args.timeout)
    run = run_load(target, workload, seed, args.processes, _goal(args))
    args.model = run.model  # or a server that dies would take the earlier runs' results with it
    return run


def _goal(args: argparse.Namespace) -> Goal:
    return {name: limit for name in _GOALS if (limit := getattr(args, f"max_{name}")) is not None}
