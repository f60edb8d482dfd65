"""Measures what a weight update costs, and what it adds to a worker's restart."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import httpx

from bench.compare.servers import HEADRACE
from bench.compare.setup import Setup
from bench.servers import children_running
from gateway.supervisor.folders import socket_folders


def measure_weight_update(setup: Setup, rounds: int) -> str:
    # Imported here, so that the load generator alone starts quickly and stays small.
    from transformers import AutoModelForCausalLM

    from bench.trainer import TransferTrainer

    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype="auto")
    tensors, seconds = dict(model.named_parameters()), defaultdict[str, list[float]](list)

    def timed(name: str, call: Callable[[], httpx.Response]) -> None:
        began = time.monotonic()
        call().raise_for_status()
        seconds[name].append(time.monotonic() - began)

    with (
        HEADRACE.start(setup, "--enable-rl") as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http,
        tempfile.TemporaryDirectory() as folder,
    ):

        def time_restarts(name: str) -> None:
            for _ in range(rounds):
                trainer.call("v1/completions", prompt="a", max_tokens=1).raise_for_status()
                server.wait_until_whole(1, most_spares=1)
                server.wait_until_quiet()
                server.serving_workers[0].kill()
                timed(name, lambda: trainer.call("v1/completions", prompt="a", max_tokens=1))
            server.wait_until_quiet()

        trainer = TransferTrainer(http).join()
        time_restarts("From a kill to a token, before any update")
        model.save_pretrained(folder)
        for _ in range(rounds):
            timed(
                "From a folder", lambda: trainer.call("update_weights_from_disk", model_path=folder)
            )
            trainer.call("start_weight_update").raise_for_status()
            timed("Broadcast and copy", lambda: trainer.send(tensors))
            timed("Load", lambda: trainer.call("finish_weight_update"))
        time_restarts("From a kill to a token, after an update")
        [receiver] = children_running(server.root, "engine_worker.receiver")
        memory = receiver.memory_info().rss
        [copies] = Path(socket_folders()).glob(f"headrace-{server.root.pid}-*/weights")
        disk = sum(file.stat().st_size for file in copies.glob("*/*"))
    sizes = {"Model": sum(t.nbytes for t in tensors.values()), "Copies": disk, "Receiver": memory}
    return "\n".join(
        [f"{name}: {size / 2**20:,.0f} MiB" for name, size in sizes.items()]
        + [
            f"{name}: {statistics.median(own):.2f} s [{min(own):.2f}-{max(own):.2f}]"
            for name, own in seconds.items()
        ]
    )
