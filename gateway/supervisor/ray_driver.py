"""Runs each replica as a Ray task that never ends, and that Ray runs again if its node goes.

It reads a `RayLaunchSpec` from standard input, and writes each `LaunchFailure`. When the input
closes it exits, and Ray ends its tasks.
"""

import ipaddress
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn
from urllib.parse import urlsplit

import msgspec
import ray

from gateway.supervisor.ray_placement import RETRY_SECONDS, LaunchFailure, RayLaunchSpec
from gateway.supervisor.ray_task import serve

MAX_REASON_LENGTH = 2000


def main() -> None:
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=RayLaunchSpec)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    failures = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Ray prints the workers' logs

    def report(replica: int | None, reason: str) -> None:
        line = " ".join(reason.split())[-MAX_REASON_LENGTH:]
        failures.write(msgspec.json.encode(LaunchFailure(replica, line)) + b"\n")

    try:
        ray.init(spec.address, logging_level=logging.WARNING)
        _place(msgspec.structs.replace(spec, front=_reachable(spec.front)), report)
    except Exception as error:
        report(None, f"cannot use Ray at {spec.address}: {error}")
        os._exit(1)


def _place(spec: RayLaunchSpec, report: Callable[[int, str], None]) -> NoReturn:
    resources = spec.resources
    if resources is None:
        resources = {"GPU": 1} if ray.cluster_resources().get("GPU") else {}
    task = ray.remote(serve).options(
        name=f"headrace worker {spec.name}",
        num_cpus=resources.pop("CPU", 1),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        max_retries=-1,
        scheduling_strategy="SPREAD",
    )
    running = {task.remote(spec): replica for replica in range(spec.replicas)}
    while True:
        [ended], _ = ray.wait(list(running))
        replica = running.pop(ended)
        try:
            report(replica, ray.get(ended))
        except ray.exceptions.RayError as error:
            report(replica, str(error))
        time.sleep(RETRY_SECONDS)
        running[task.remote(spec)] = replica


def _reachable(address: str) -> str:
    parts = urlsplit(address)
    if ipaddress.ip_address(parts.hostname or "").is_unspecified:
        return f"tcp://{ray.util.get_node_ip_address()}:{parts.port}"
    return address


def _exit_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
