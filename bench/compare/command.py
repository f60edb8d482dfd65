"""The `compare` command."""

import argparse
import math
from dataclasses import replace

from bench.compare.contenders import bare_engine, server
from bench.compare.reports import compare_report
from bench.compare.rounds import run_rounds
from bench.compare.servers import HEADRACE, PEERS
from bench.compare.setup import add_setup_flags, chosen_setup
from bench.errors import BenchError
from bench.load.flags import add_workload_flags, chosen_workloads
from bench.report.report import add_output_flags, publish
from engine_worker.stepping.heap import MMAP_THRESHOLD, TRIM_THRESHOLD

DEFAULT_WORKLOADS = ["stream", "short"]
# Left alone, glibc gives back a step's tensors and faults them in again at the next. Headrace's
# worker prevents that by itself, and these do so for a peer.
STEADY_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD),
}


def add_compare(parser: argparse.ArgumentParser) -> None:
    """start Headrace and its peers, and load them in turn"""
    add = parser.add_argument
    add(
        "--peer",
        nargs="+",
        action="extend",
        choices=[*PEERS, "bare"],
        help="default: vllm. With transformers, Headrace runs its portable engine",
    )
    add("--together", action="store_true", help="start each only once, if they all fit in memory")
    add("--tune-peers", action="store_true", help="give the peers a heap like Headrace's own")
    add_setup_flags(parser, model=None)
    add_workload_flags(parser, " and ".join(DEFAULT_WORKLOADS))
    add_output_flags(parser)
    parser.set_defaults(run=_compare)


def _compare(args: argparse.Namespace) -> int:
    peers = list(dict.fromkeys(args.peer or ["vllm"]))
    engine = "portable" if "transformers" in peers else "vllm"
    if engine == "portable":
        if len(peers) > 1:
            raise BenchError("transformers has another engine than the rest: compare it alone")
        args.ignore_eos = False  # it refuses the field
    workloads = chosen_workloads(args, DEFAULT_WORKLOADS)
    if len(embeds := {workload.route == "embedding" for workload in workloads}) > 1:
        raise BenchError("chats and embeddings need different models: compare them in turn")
    flags = ["--max-num-seqs", "256"] if engine == "vllm" else []
    if embeds == {False}:
        longest = max(workload.longest_context for workload in workloads)
        flags += ["--max-model-len", str(2048 * math.ceil(1.1 * longest / 2048))]
        if engine == "vllm" and any("tools" in workload.extra_body for workload in workloads):
            flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    elif not args.venv:
        flags += ["--dtype", "float32"]  # vLLM would take float16, which a CPU only emulates
    known = {n: peer.for_embedders() if embeds == {True} else peer for n, peer in PEERS.items()}
    with chosen_setup(args, flags, engine, embeds == {True}) as chosen:
        heap = STEADY_HEAP if args.tune_peers else {}
        setup = replace(chosen, environment=chosen.environment | heap)
        contenders = [server(HEADRACE, chosen, args.processes)] + [
            server(known[n], setup, args.processes) if n in known else bare_engine(setup, workloads)
            for n in peers
        ]
        results = run_rounds(contenders, workloads, args.rounds, args.seed, args.together)
    publish(compare_report(results, args.model or "one random layer", chosen.flags), args)
    return int(bool(results.void))
