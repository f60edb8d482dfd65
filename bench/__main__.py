"""`python -m bench load` drives a running server, and `python -m bench compare` starts its own."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp
import uvloop

from bench.compare import Setup, compare
from bench.load import run_load
from bench.one_layer import write_one_layer_model
from bench.servers import CPU_ENVIRONMENT, ServerError
from bench.workloads import WORKLOADS, Workload

CPU_VLLM = Path(__file__).parent.parent / ".venv-vllm"
ENGINE_FLAGS = ["--max-num-seqs", "256", "--max-model-len", "2048"]


def main() -> int:
    args = _parser().parse_args()
    try:
        return _load(args) if args.command == "load" else _compare(args)
    except (ServerError, aiohttp.ClientError) as error:
        print(f"bench: error: {error}", file=sys.stderr)
        return 1


def _load(args: argparse.Namespace) -> int:
    failed = False
    for workload in _workloads(args):
        result = uvloop.run(run_load(args.url, workload, args.model, args.seed))
        print(f"{workload.name}: {result}")
        failed |= bool(result.errors)
    return int(failed)


def _compare(args: argparse.Namespace) -> int:
    on_cpu = args.venv is None
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            write_one_layer_model(Path(folder))
        setup = Setup(
            bin_dir=(args.venv or CPU_VLLM) / "bin",
            model=args.model or folder,
            flags=[*ENGINE_FLAGS, *(["--enforce-eager"] if on_cpu else []), *args.engine_flags],
            environment=CPU_ENVIRONMENT if on_cpu else {},
        )
        print(compare(setup, _workloads(args), args.rounds))
    return 0


def _workloads(args: argparse.Namespace) -> list[Workload]:
    sizes = ("concurrency", "requests", "max_tokens")
    changes = {name: value for name in sizes if (value := getattr(args, name))}
    return [replace(WORKLOADS[name], **changes) for name in args.workload or WORKLOADS]


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--workload", action="append", choices=WORKLOADS, help="default: each")
    for flag in ("--concurrency", "--requests", "--max-tokens"):
        common.add_argument(flag, type=_positive, metavar="N", help="default: the workload's")

    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("load", parents=[common], help="load a running server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--model", help="default: the first that the server lists")
    add("--seed", type=int, default=0)

    summary = "run Headrace and `vllm serve` in turn, and print ratios"
    add = commands.add_parser("compare", parents=[common], help=summary).add_argument
    add("--model", help="default: one random layer, so that the cost of serving shows")
    add("--venv", type=Path, help="an environment with both (default: the tests' CPU build)")
    add("--rounds", type=_positive, default=3, help="default: %(default)s")
    add("engine_flags", nargs="*", metavar="-- FLAG", help="further vLLM flags, for both servers")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
