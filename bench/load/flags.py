"""The flags that choose and change a workload."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

from bench import values
from bench.errors import BenchError
from bench.load.replay import PATHS, recorded_conversations
from bench.load.workloads import WORKLOADS, Route, Workload

MOST_PROCESSES = 64

_NOT_WITH_REPLAY = ("route", "prompt_words", "prefix_words", "prefixes", "max_tokens", "inputs")


def add_workload_flags(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("workload", "A flag replaces the workload's own value.")
    add: Any = group.add_argument
    switch = argparse.BooleanOptionalAction
    lengths = {"type": values.lengths, "metavar": "LENGTH"}
    count = {"type": values.count, "metavar": "N"}
    add("--workload", nargs="+", action="extend", choices=WORKLOADS, help=f"default: {default}")
    add("--replay", metavar="FILE", help="request bodies or batch rows as JSONL, or ShareGPT")
    add("--requests", **count, help="with several turns, conversations")
    add("--route", choices=get_args(Route))
    add("--stream", action=switch)
    add("--prompt-words", **lengths, help="after the shared prefix, which has 88 in `chats`")
    add("--max-tokens", **lengths, help="a length is 128, uniform 64-192, or log-normal 128~40")
    add("--ignore-eos", action=switch, help="some servers refuse this field (default: sent)")
    add("--prefix-words", type=values.within(int, 0, 10**6), metavar="N", help="that prompts share")
    add(
        "--prefixes",
        type=values.within(int, 0, 10**6),
        metavar="N",
        help="how many; 0: one for each",
    )
    add("--turns", **count, help="each has the earlier ones and their answers")
    add("--think", dest="think_seconds", type=values.seconds, metavar="TIME", help="between turns")
    add("--inputs", **count, help="to embed in each request")
    add("--extra-body", type=values.json_object, metavar="JSON", help="fields for every request")
    add("--seed", type=int, default=0, help="default: %(default)s")

    add = parser.add_argument_group("arrivals").add_argument
    add("--concurrency", **count, help="clients in a closed loop; with --rate, a cap")
    add("--rate", type=values.rate, help="arrivals a second, in an open loop")
    add(
        "--burstiness",
        type=values.within(float, 0.0, 20),
        metavar="B",
        help="the deviation of gaps over their mean: 0 is steady, 1 Poisson (default), 3 bursty",
    )
    add(
        "--chats-beside",
        type=values.within(float, 0.0, 1000),
        metavar="RATE",
        help="send the workload as bulk work, and time this many short chats a second beside it",
    )
    add_processes_flag(parser)


def add_processes_flag(parser: argparse.ArgumentParser) -> None:
    count = values.within(int, 1, MOST_PROCESSES)
    parser.add_argument(
        "--processes", type=count, default=1, metavar="N", help="of the client (default: 1)"
    )


def chosen_workloads(args: argparse.Namespace, default: list[str]) -> list[Workload]:
    given = {f.name: v for f in fields(Workload) if (v := getattr(args, f.name, None)) is not None}
    if args.rate:
        given.setdefault("concurrency", None)
    if not args.replay:
        return [
            replace(WORKLOADS[name], **given) for name in dict.fromkeys(args.workload or default)
        ]
    for name in ("workload", *_NOT_WITH_REPLAY):
        if getattr(args, name) is not None:
            flag = name.replace("_", "-")
            raise BenchError(f"--{flag} cannot be used with --replay; see --extra-body")
    paths = {path for path, _ in recorded_conversations(Path(args.replay), ignore_eos=False)}
    route = next(route for route in get_args(Route) if PATHS[route] in paths)
    return [replace(Workload("replay", requests=None, concurrency=32, route=route), **given)]
