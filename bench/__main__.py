"""`load` drives a running server. The other commands start their own, on loopback."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from bench.batch_scale import measure_batch_scale
from bench.batch_speed import measure_batch_speed
from bench.chaos import FORGETFUL, run_chaos
from bench.compare import Setup, compare
from bench.failover import measure_failover
from bench.fairness import measure_fairness
from bench.load import run_load
from bench.mixed import SCENARIOS, measure_mixed
from bench.one_layer import write_one_layer_model
from bench.overload import measure_overload
from bench.queue_cost import measure_queue_cost
from bench.routing import measure_routing
from bench.servers import CPU_ENVIRONMENT, ROOT, SIMULATED, ServerError
from bench.workloads import CHATS, WORKLOADS, Workload

CPU_VLLM = ROOT / ".venv-vllm"
ENGINE_FLAGS = ["--max-num-seqs", "256", "--max-model-len", "2048"]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> int:
    args = _parser().parse_args()
    try:
        return int(args.run(args))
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
    workloads, flags = _workloads(args), ENGINE_FLAGS
    if embeds := any(workload.inputs for workload in workloads):
        if not all(workload.inputs for workload in workloads):
            raise ServerError("chats and embeddings need different models: compare them in turn")
        # vLLM would take float16, which a CPU only emulates.
        flags = ["--max-num-seqs", "256", *([] if args.venv else ["--dtype", "float32"])]
    with _model_or_one_layer(args, embeds) as model:
        print(compare(_setup(args, model, flags), workloads, args.rounds))
    return 0


def _batch_speed(args: argparse.Namespace) -> int:
    workload = Workload("batch", 2 * args.slots, args.rows, args.max_tokens, stream=False)
    with _model_or_one_layer(args) as model:
        setup = _setup(args, model, ["--max-model-len", "2048", "--max-num-seqs", str(args.slots)])
        print(measure_batch_speed(setup, workload, args.rounds))
    return 0


def _batch_scale(args: argparse.Namespace) -> int:
    print(measure_batch_scale(args.rows))
    return 0


def _mixed(args: argparse.Namespace) -> int:
    scenarios = [SCENARIOS[name] for name in args.scenario or SCENARIOS]
    print(measure_mixed(_setup(args, args.model, []), scenarios, args.rounds))
    return 0


def _fairness(args: argparse.Namespace) -> int:
    print(measure_fairness(samples=10))
    return 0


def _overload(args: argparse.Namespace) -> int:
    report = measure_overload(args.seconds)
    print(report, measure_queue_cost(), sep="\n\n")
    return int(bool(report.problems))


def _routing(args: argparse.Namespace) -> int:
    print(measure_routing())
    return 0


def _chaos(args: argparse.Namespace) -> int:
    engine = FORGETFUL if args.break_resume else SIMULATED
    report = run_chaos(engine, args.requests, args.faults, args.seed)
    print(report)
    return int(bool(report.problems))


def _failover(args: argparse.Namespace) -> int:
    command = ["headrace", "serve", args.model, "--engine", args.engine, *args.engine_flags]
    bin_dir, environment = Path(sys.executable).parent, dict[str, str]()
    if args.venv:
        bin_dir = args.venv / "bin"
    elif args.engine == "vllm":
        bin_dir, environment = CPU_VLLM / "bin", CPU_ENVIRONMENT
        command.append("--enforce-eager")
    print(measure_failover(command, bin_dir, environment, args.streams, args.rounds))
    return 0


@contextlib.contextmanager
def _model_or_one_layer(args: argparse.Namespace, embeds: bool = False) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            write_one_layer_model(Path(folder), embeds)
        yield args.model or folder


def _setup(args: argparse.Namespace, model: str, flags: list[str]) -> Setup:
    on_cpu = args.venv is None
    return Setup(
        bin_dir=(args.venv or CPU_VLLM) / "bin",
        model=model,
        flags=[*flags, *(["--enforce-eager"] if on_cpu else []), *args.engine_flags],
        environment=CPU_ENVIRONMENT if on_cpu else {},
    )


def _workloads(args: argparse.Namespace) -> list[Workload]:
    sizes = ("concurrency", "requests", "max_tokens")
    changes = {name: value for name in sizes if (value := getattr(args, name))}
    return [replace(WORKLOADS[name], **changes) for name in args.workload or CHATS]


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--workload", action="append", choices=WORKLOADS, help="default: the chats")
    for flag in ("--concurrency", "--requests", "--max-tokens"):
        common.add_argument(flag, type=_positive, metavar="N", help="default: the workload's")

    with_peer = argparse.ArgumentParser(add_help=False)
    add: Any = with_peer.add_argument
    add("--venv", type=Path, help="an environment with both (default: the tests' CPU build)")
    add("--rounds", type=_positive, default=3, help="default: %(default)s")
    add("engine_flags", nargs="*", metavar="-- FLAG", help="further vLLM flags, for both servers")

    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(run: Callable[[argparse.Namespace], int], summary: str, **options: Any) -> Any:
        name = run.__name__.strip("_").replace("_", "-")
        subparser = commands.add_parser(name, help=summary, **options)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command(_load, "load a running server", parents=[common])
    add("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--model", help="default: the first that the server lists")
    add("--seed", type=int, default=0)

    add = command(_compare, "run Headrace and `vllm serve` in turn", parents=[common, with_peer])
    add("--model", help="default: one random layer, so that the cost of serving shows")

    add = command(_mixed, "time chats beside bulk work, on both servers", parents=[with_peer])
    add("--model", default=SMALL_MODEL, help="default: %(default)s")
    add("--scenario", action="append", choices=SCENARIOS, help="default: each")

    add = command(_batch_speed, "time a batch against `vllm run-batch`", parents=[with_peer])
    add("--model", help="default: one random layer")
    for flag, default in (("--rows", 2048), ("--max-tokens", 64), ("--slots", 256)):
        add(flag, type=_positive, default=default, metavar="N", help="default: %(default)s")

    add = command(_batch_scale, "run very large batches on the simulated engine, beside chats")
    add("--rows", type=_positive, nargs="+", default=[10**5, 10**6], help="default: %(default)s")

    command(_fairness, "count what two keys get when one offers ten times the load")

    add = command(_overload, "offer ten times the capacity, and time the queue's own work")
    add("--seconds", type=_positive, default=60, help="default: %(default)s")

    command(_routing, "count cache hits with and without routing by prefix")

    add = command(_chaos, "check every token through kills, freezes, reloads and disconnects")
    add("--requests", type=_positive, default=10_000, help="default: %(default)s")
    add("--faults", type=_positive, default=100, help="default: %(default)s")
    add("--seed", type=int, default=0)
    add("--break-resume", action="store_true", help="resume wrongly, to see the check fail")

    add = command(_failover, "measure the pause of streams when one of two replicas is killed")
    add("--engine", default=SIMULATED, help="default: the simulated engine")
    add("--model", default=SMALL_MODEL, help="default: %(default)s")
    add("--venv", type=Path, help="default: this one, or for vllm the tests' CPU build")
    add("--streams", type=_positive, default=4, help="default: %(default)s")
    add("--rounds", type=_positive, default=5, help="default: %(default)s")
    add("engine_flags", nargs="*", metavar="-- FLAG", help="further flags for the server")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
