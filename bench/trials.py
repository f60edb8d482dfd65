"""The commands that each put one of Headrace's own claims to the test."""

import argparse
import math

from bench import values
from bench.batch_scale import measure_batch_scale
from bench.batch_speed import measure_batch_order, measure_batch_speed
from bench.batch_table import measure_batch_table
from bench.ceiling import CASES, measure_ceiling
from bench.chaos import FAULTS, FORGETFUL, run_chaos
from bench.compare.setup import SMALL_MODEL, add_setup_flags, chosen_setup
from bench.failover import measure_failover
from bench.fairness import measure_fairness
from bench.key_scale import measure_key_scale
from bench.load.flags import add_processes_flag
from bench.load.lengths import Lengths
from bench.load.workloads import Workload
from bench.mixed import SCENARIOS, measure_mixed
from bench.overload import measure_overload
from bench.queue_cost import measure_queue_cost
from bench.report.report import add_output_flags, publish
from bench.routing import measure_routing
from bench.servers import SIMULATED
from bench.swaps import measure_churn, measure_paused_batch, measure_quick_start, measure_turns
from bench.weight_update import measure_weight_update

CPU_BLOCK_TOKENS = 128

Parser = argparse.ArgumentParser
Args = argparse.Namespace


def add_ceiling(parser: Parser) -> None:
    """find the tokens, requests and open streams that one front can carry"""

    def run(args: Args) -> int:
        report = measure_ceiling(args.case or list(CASES), args.processes)
        publish(report, args)
        return int(any(m.run.has_errors for own in report.results.values() for m in own))

    parser.add_argument("--case", nargs="+", choices=CASES, help="default: each")
    add_processes_flag(parser)
    add_output_flags(parser)
    parser.set_defaults(run=run)


def add_mixed(parser: Parser) -> None:
    """time chats beside bulk work, on Headrace and `vllm serve`"""

    def run(args: Args) -> None:
        requests = {name: getattr(args, name) for name in args.scenario or SCENARIOS}
        with chosen_setup(args, []) as setup:
            print(measure_mixed(setup, requests, args.rounds))

    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, help="default: each")
    _add_counts(parser, prompts=200, answers=64)
    add_setup_flags(parser, SMALL_MODEL)
    parser.set_defaults(run=run)


def add_batch_speed(parser: Parser) -> None:
    """time a batch against `vllm run-batch`"""

    def run(args: Args) -> None:
        tokens, slots = Lengths(args.max_tokens), args.slots
        rows = Workload(
            "batch", args.rows, 2 * slots, stream=False, prefix_words=88, max_tokens=tokens
        )
        with chosen_setup(args, ["--max-model-len=2048", f"--max-num-seqs={slots}"]) as setup:
            print(measure_batch_speed(setup, rows, args.rounds))

    _add_counts(parser, rows=2048, max_tokens=64, slots=256)
    add_setup_flags(parser, model=None)
    parser.set_defaults(run=run)


def add_batch_order(parser: Parser) -> None:
    """time shuffled questions about long documents against `vllm run-batch`"""

    def run(args: Args) -> None:
        # Every word is one token, and a template, a question and an answer fit in one more block.
        blocks = math.ceil(args.words / CPU_BLOCK_TOKENS) + 1
        flags = [
            f"--block-size={CPU_BLOCK_TOKENS}",
            f"--max-model-len={blocks * CPU_BLOCK_TOKENS}",
            f"--num-gpu-blocks-override={blocks * args.cached_documents}",
        ]
        with chosen_setup(args, flags) as setup:
            sizes = args.documents, args.questions, args.words, args.max_tokens
            print(measure_batch_order(setup, *sizes, args.rounds))

    _add_counts(parser, documents=100, questions=10, words=8000, max_tokens=16, cached_documents=10)
    add_setup_flags(parser, model=None)
    parser.set_defaults(run=run)


def add_batch_table(parser: Parser) -> None:
    """time `headrace batch` on very large tables, and watch its memory"""
    sizes, kinds = [10**5, 10**6], ["csv", "jsonl", "parquet", "xlsx"]
    add = parser.add_argument
    add("--rows", type=values.count, nargs="+", default=sizes, help=f"default: {sizes}")
    add("--format", choices=kinds, nargs="+", default=kinds[:1], help="default: csv")
    parser.set_defaults(run=lambda args: print(measure_batch_table(args.format, args.rows)))


def add_batch_scale(parser: Parser) -> None:
    """run very large batches on the simulated engine, beside chats"""
    sizes = [10**5, 10**6]
    parser.add_argument(
        "--rows", type=values.count, nargs="+", default=sizes, help=f"default: {sizes}"
    )
    parser.set_defaults(run=lambda args: print(measure_batch_scale(args.rows)))


def add_key_scale(parser: Parser) -> None:
    """time key checks, usage reports and streams on a server with thousands of keys"""
    _add_counts(parser, keys=10_000, days=365)
    parser.set_defaults(
        run=lambda args: print(*measure_key_scale(args.keys, args.days), sep="\n\n")
    )


def add_fairness(parser: Parser) -> None:
    """count what two keys get when one offers ten times the load"""
    parser.set_defaults(run=lambda _: print(measure_fairness(samples=10)))


def add_overload(parser: Parser) -> None:
    """offer ten times the capacity, and time the queue's own work"""

    def run(args: Args) -> int:
        report = measure_overload(args.seconds)
        print(report, measure_queue_cost(), sep="\n\n")
        return int(bool(report.problems))

    _add_counts(parser, seconds=60)
    parser.set_defaults(run=run)


def add_routing(parser: Parser) -> None:
    """count cache hits with and without routing by prefix"""
    parser.set_defaults(run=lambda _: print(measure_routing()))


def add_chaos(parser: Parser) -> None:
    """check every token through kills, freezes, reloads and disconnects"""

    def run(args: Args) -> int:
        kinds = [kind.replace("-", " ") for kind in args.only]
        engine = FORGETFUL if args.break_resume else SIMULATED
        print(report := run_chaos(engine, args.requests, args.faults, args.seed, kinds))
        return int(bool(report.problems))

    _add_counts(parser, requests=10_000, faults=100)
    parser.add_argument("--seed", type=int, default=0)
    names = [kind.replace(" ", "-") for kind in FAULTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these faults")
    parser.add_argument("--break-resume", action="store_true", help="to see the check fail")
    parser.set_defaults(run=run)


def add_failover(parser: Parser) -> None:
    """measure the pause of streams when one of two replicas is killed"""

    def run(args: Args) -> None:
        with chosen_setup(args, [], args.engine) as setup:
            print(measure_failover(setup, args.streams, args.rounds))

    parser.add_argument("--engine", default=SIMULATED, help="default: the simulated engine")
    _add_counts(parser, streams=4)
    add_setup_flags(parser, SMALL_MODEL, rounds=5)
    parser.set_defaults(run=run)


def add_weight_update(parser: Parser) -> None:
    """time weight updates over gloo, and a worker's restart before and after one"""

    def run(args: Args) -> None:
        with chosen_setup(args, [], args.engine) as setup:
            print(measure_weight_update(setup, args.rounds))

    parser.add_argument("--engine", choices=["vllm", "portable"], default="vllm")
    add_setup_flags(parser, SMALL_MODEL)
    parser.set_defaults(run=run)


def add_turns(parser: Parser) -> None:
    """count what three busy models get when they fit one at a time"""
    _add_counts(parser, seconds=90, load_seconds=2)
    parser.set_defaults(run=lambda args: print(measure_turns(args.seconds, args.load_seconds)))


def add_churn(parser: Parser) -> None:
    """load, unload, add and remove a model many times, and see what is left"""
    _add_counts(parser, cycles=100)
    parser.set_defaults(run=lambda args: print(measure_churn(args.cycles)))


def add_quick_start(parser: Parser) -> None:
    """time a cold start, and a start with a spare worker"""

    def run(args: Args) -> None:
        with chosen_setup(args, [], args.engine) as setup:
            print(measure_quick_start(setup, args.rounds))

    parser.add_argument("--engine", choices=["vllm", "portable"], default="vllm")
    add_setup_flags(parser, SMALL_MODEL)
    parser.set_defaults(run=run)


def add_paused_batch(parser: Parser) -> None:
    """check a batch that is paused by chats for another model"""

    def run(args: Args) -> None:
        with chosen_setup(args, [], args.engine) as setup:
            print(measure_paused_batch(setup, args.bulk_model, args.rows, args.chat_gap))

    parser.add_argument("--engine", choices=["vllm", "portable"], default="vllm")
    parser.add_argument("--bulk-model", default=SMALL_MODEL.replace("135M", "360M"))
    _add_counts(parser, rows=8, chat_gap=10)
    add_setup_flags(parser, SMALL_MODEL)
    parser.set_defaults(run=run)


def _add_counts(parser: Parser, **defaults: int) -> None:
    for name, default in defaults.items():
        flag, told = f"--{name.replace('_', '-')}", f"default: {default}"
        parser.add_argument(flag, type=values.count, default=default, metavar="N", help=told)
