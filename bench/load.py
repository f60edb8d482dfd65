"""A closed-loop load generator for any OpenAI-compatible server."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import aiohttp
import msgspec

from bench.workloads import Workload

SILENCE_LIMIT_SECONDS = 300


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None


class _Payload(msgspec.Struct):
    data: list[msgspec.Raw] = []
    usage: _Usage | None = None


class _BadReplyError(Exception):
    pass


@dataclass
class Result:
    """Tokens are counted from `usage`, because one event may carry several."""

    seconds: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    vectors: int = 0
    latencies: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def requests_per_second(self) -> float:
        return len(self.latencies) / self.seconds

    def __str__(self) -> str:
        errors = f"errors: {dict(self.errors)}" if self.errors else "no errors"
        if not self.latencies:
            return f"no request succeeded; {errors}"
        made, unit = (
            (self.vectors, "vectors") if self.vectors else (self.completion_tokens, "tokens")
        )
        return (
            f"{len(self.latencies)} requests of {self.prompt_tokens // len(self.latencies)} prompt "
            f"tokens in {self.seconds:.1f} s: {self.requests_per_second:,.1f} requests/s, "
            f"{made / self.seconds:,.0f} {unit}/s, median "
            f"{statistics.median(self.latencies):.2f} s each, {errors}"
        )


async def run_load(url: str, workload: Workload, model: str | None, seed: int) -> Result:
    """`url` is the server's root. Without `model`, the first that it lists is used."""
    url = url.rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=SILENCE_LIMIT_SECONDS),
        headers={"content-type": "application/json"},
    ) as session:
        if model is None:
            async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
                model = (await response.json())["data"][0]["id"]
        bodies = iter([msgspec.json.encode(body) for body in workload.bodies(model, seed)])
        result = Result()
        started = time.perf_counter()
        await asyncio.gather(
            *(
                _client(session, url + workload.path, bodies, workload.stream, result)
                for _ in range(workload.concurrency)
            )
        )
        result.seconds = time.perf_counter() - started
        return result


async def _client(
    session: aiohttp.ClientSession, url: str, bodies: Iterator[bytes], stream: bool, result: Result
) -> None:
    for body in bodies:
        sent = time.perf_counter()
        try:
            async with session.post(url, data=body) as response:
                usage, vectors = _counts_of(response.status, await response.read(), stream)
        except _BadReplyError as error:
            result.errors[str(error)] += 1
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            result.errors[type(error).__name__] += 1
        else:
            result.latencies.append(time.perf_counter() - sent)
            result.prompt_tokens += usage.prompt_tokens
            result.completion_tokens += usage.completion_tokens or 0
            result.vectors += vectors


def _counts_of(status: int, reply: bytes, stream: bool) -> tuple[_Usage, int]:
    if status != 200:
        raise _BadReplyError(f"HTTP {status}")
    if stream:
        events = [line[5:].strip() for line in reply.splitlines() if line.startswith(b"data:")]
        if len(events) < 2 or events[-1] != b"[DONE]":
            raise _BadReplyError("stream cut off")
        reply = events[-2]
    payload = msgspec.json.decode(reply, type=_Payload)
    if payload.usage is None or (payload.usage.completion_tokens is None and not payload.data):
        raise _BadReplyError("no usage")
    return payload.usage, len(payload.data)
