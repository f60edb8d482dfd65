"""Measures models that come and go: their turns, their quick starts, and what they leave behind."""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import psutil
import uvloop

from bench.chaos import Footprint
from bench.compare.servers import HEADRACE
from bench.compare.setup import Setup
from bench.errors import BenchError
from bench.report.report import Table
from bench.servers import ServerProcess, running_simulated
from bench.simulated import answer_to

CLIENTS_PER_MODEL = 32
ANSWER_TOKENS = 100
_NO_PROXY: dict[str, Any] = {"timeout": None, "trust_env": False}


def measure_turns(seconds: int, load_seconds: int) -> Table:
    """Three models that fit one at a time, against one of them with the server to itself."""
    flags = ["--max-loaded-models", "1", "--load-seconds", str(load_seconds)]
    names, rows, alone = ["a", "b", "c"], [], 0.0
    with running_simulated([*flags, "--served-model-name", "a"]) as server:
        for name in names[1:]:
            _call(server, "POST", "/admin/models", {"model": name})
        _call(server, "POST", "/admin/models/a/load")
        for label, models, tier in (
            ("One model", names[:1], "default"),
            ("Three, interactive", names, "default"),
            ("Three, bulk", names, "flex"),
        ):
            tokens, longest = uvloop.run(_keep_busy(server, models, tier, seconds))
            alone = alone or sum(tokens)
            rows.append(
                {
                    "Work": label,
                    "Tokens/s": f"{sum(tokens) / seconds:,.0f}",
                    "Of one model's": f"{sum(tokens) / alone:.0%}",
                    "Shares": ", ".join(f"{own / sum(tokens):.0%}" for own in tokens),
                    "Longest request": f"{longest:.1f} s",
                }
            )
    return Table(f"{CLIENTS_PER_MODEL} clients for each model", rows)


async def _keep_busy(
    server: ServerProcess, models: list[str], tier: str, seconds: int
) -> tuple[list[int], float]:
    """The tokens of each model's answers that ended in time. Each answer must be right."""
    tokens, longest, end = dict.fromkeys(models, 0), 0.0, time.monotonic() + seconds

    async def client(model: str, prompt: str) -> None:
        nonlocal longest
        body = {"model": model, "prompt": prompt, "max_tokens": ANSWER_TOKENS, "service_tier": tier}
        expected = answer_to(prompt, ANSWER_TOKENS)
        while (started := time.monotonic()) < end:
            async with session.post("/v1/completions", json=body) as reply:
                if (await reply.json())["choices"][0]["text"] != expected:
                    raise BenchError(f"{model} gave a wrong answer")
            longest = max(longest, time.monotonic() - started)
            tokens[model] += ANSWER_TOKENS * (time.monotonic() < end)

    async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
        await asyncio.gather(*(client(m, str(n)) for m in models for n in range(CLIENTS_PER_MODEL)))
    return list(tokens.values()), longest


def measure_churn(count: int) -> Table:
    def unload_and_load() -> None:
        _call(server, "POST", "/admin/models/simulated/unload")
        _one_token(server)

    def add_and_remove() -> None:
        _call(server, "POST", "/admin/models", {"model": "added"})
        _one_token(server, "added")
        _call(server, "DELETE", "/admin/models/added")

    rows = []
    with running_simulated([]) as server:
        for label, cycle in (("Unload, load", unload_and_load), ("Add, remove", add_and_remove)):
            cycle()
            before = Footprint.at_rest(server, replicas=1)
            for _ in range(count):
                cycle()
            after = Footprint.at_rest(server, replicas=1)
            rows.append({"Cycle": label, "Before": str(before), "After": str(after)})
    return Table(f"Supervisor and front, round {count} cycles", rows, 3)


def measure_quick_start(setup: Setup, rounds: int) -> Table:
    """Until a token. A first start, which is not counted, fills the caches on disk."""
    seconds: dict[str, list[float]] = {"Cold start": [], "After a kill": [], "After an unload": []}

    def time_after(name: str, fault: Callable[[], object]) -> None:
        server.wait_until_quiet()
        fault()
        started = time.monotonic()
        _one_token(server)
        seconds[name].append(time.monotonic() - started)

    with HEADRACE.start(setup, waits_for_spare=False):
        pass
    for _ in range(rounds):
        started = time.monotonic()
        with HEADRACE.start(setup, "--served-model-name", "m", waits_for_spare=False) as server:
            _one_token(server)
            seconds["Cold start"].append(time.monotonic() - started)
            time_after("After a kill", lambda: server.serving_workers[0].kill())
            time_after("After an unload", lambda: _call(server, "POST", "/admin/models/m/unload"))
            server.wait_until_quiet()
            [spare] = set(server.workers) - set(server.serving_workers)
            memory = psutil.Process(spare.pid).memory_full_info().uss
    cold = statistics.median(seconds["Cold start"])
    rows = [
        {
            "Until a token": name,
            "Time": f"{statistics.median(own):.1f} s ({min(own):.1f}-{max(own):.1f})",
            "Of a cold start": f"{statistics.median(own) / cold:.2f}",
        }
        for name, own in seconds.items()
    ]
    return Table(f"The spare has {memory / 2**20:,.0f} MiB of its own", rows)


def measure_paused_batch(setup: Setup, bulk_model: str, rows: int, chat_gap: int) -> str:
    """A batch runs twice on `bulk_model`: alone, and then while chats come for the other model."""
    flags = ["--max-loaded-models", "1", "--dtype", "float32", "--served-model-name", "chat"]
    with HEADRACE.start(setup, *flags) as server, tempfile.TemporaryDirectory() as folder:
        _call(server, "POST", "/admin/models", {"model": bulk_model, "served_model_name": "bulk"})
        (path := Path(folder, "rows.jsonl")).write_text("".join(map(_row, range(rows))))
        alone, quiet_seconds, _ = _run_batch(server, path, None)
        beside, busy_seconds, waits = _run_batch(server, path, chat_gap)
        metrics = httpx.get(f"{server.url}/metrics", **_NO_PROXY).text.splitlines()
    pauses = sum(
        float(m.split()[-1]) for m in metrics if m.startswith("vllm:num_preemptions_total")
    )
    if not (waits and pauses):
        raise BenchError("the run is void, as no chat paused a row")
    equal = sum(alone[name] == beside.get(name) for name in alone)
    return (
        f"{equal} of {rows} rows are equal. The batch took {quiet_seconds:.0f} s alone, and "
        f"{busy_seconds:.0f} s beside {len(waits)} chats, for which rows were paused {pauses:.0f} "
        f"times. Chats took {min(waits):.1f} to {max(waits):.1f} s."
    )


def _row(number: int) -> str:
    messages = [{"role": "user", "content": f"Tell a story about {number + 2} millers."}]
    body = {"model": "bulk", "messages": messages, "max_tokens": 100, "temperature": 0}
    return (
        json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}) + "\n"
    )


def _run_batch(
    server: ServerProcess, path: Path, chat_gap: int | None
) -> tuple[dict[str, str], float, list[float]]:
    """A chat is sent each time that the batch's model has been loaded for `chat_gap` seconds."""
    form: dict[str, Any] = {"files": {"file": path.read_bytes()}, "data": {"purpose": "batch"}}
    file = httpx.post(f"{server.url}/v1/files", **form, **_NO_PROXY).json()["id"]
    order = {"input_file_id": file, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    batch = _call(server, "POST", "/v1/batches", order)
    started = unloaded_at = time.monotonic()
    waits = []
    while batch["status"] not in ("completed", "failed"):
        time.sleep(0.2)
        if _call(server, "GET", "/admin/models")["data"][1]["state"] != "loaded":
            unloaded_at = time.monotonic()
        elif chat_gap and (sent := time.monotonic()) - unloaded_at >= chat_gap:
            chat = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}
            _call(server, "POST", "/v1/chat/completions", chat | {"max_tokens": 8})
            waits.append(time.monotonic() - sent)
        batch = _call(server, "GET", f"/v1/batches/{batch['id']}")
    output = httpx.get(f"{server.url}/v1/files/{batch['output_file_id']}/content", **_NO_PROXY)
    lines = map(json.loads, output.raise_for_status().text.splitlines())
    texts = {
        n["custom_id"]: n["response"]["body"]["choices"][0]["message"]["content"] for n in lines
    }
    return texts, time.monotonic() - started, waits


def _one_token(server: ServerProcess, model: str | None = None) -> None:
    _call(server, "POST", "/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 1})


def _call(server: ServerProcess, method: str, path: str, body: object = None) -> Any:
    reply = httpx.request(method, server.url + path, json=body, **_NO_PROXY)
    if not reply.is_success:
        raise BenchError(f"{method} {path} gave {reply.status_code}: {reply.text}")
    return reply.json()
