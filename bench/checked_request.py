"""One request to the simulated engine, seen through to its end and checked token by token."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import aiohttp

from bench.simulated import answer_to

HUNG_SECONDS = 120
# For this long, a client may still take a killed front's connection from its pool.
STALE_SECONDS = 1


class _LostError(Exception):
    pass


class _FrontLostError(_LostError):
    """What an old front says in place of breaking the connection, when the new one dies."""


class CheckedRequest:
    def __init__(self, number: int, seed: int, front_died_since: Callable[[float], bool]) -> None:
        self.was_sent_again = False  # it had no record, and its front was killed
        self._front_died_since = front_died_since
        chance = random.Random(f"{seed} {number}")
        self.tokens = 0
        self._key = f"{seed}-{number}" if chance.random() < 0.5 else None
        self._body: dict[str, Any] = {
            "prompt": f"{'Shared start. ' * chance.randrange(20)}Request {number}",
            "max_tokens": chance.choice([1, 10, 30, 100, 200]),
            "n": chance.choice([1, 1, 1, 3]),
            "stream": chance.random() < 0.7,
            "stream_options": {"include_usage": True},
        }
        self._connection: asyncio.Task[None] | None = None
        self._forget()

    @property
    def usage(self) -> Counter[str]:
        """As the client was told, under the ledger's names."""
        if not (usage := self._usage):
            return Counter()
        return Counter(
            num_model_requests=1,
            input_tokens=usage["prompt_tokens"],
            input_cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            output_tokens=usage["completion_tokens"],
        )

    def disconnect(self) -> None:
        if self._connection:
            self._connection.cancel()

    async def run(self, session: aiohttp.ClientSession) -> str | None:
        """What went wrong, if anything did. It tries again only where a fault cut it off."""
        try:
            async with asyncio.timeout(HUNG_SECONDS):
                while not await self._connect(session):
                    if not self._key:
                        self._forget()
        except TimeoutError:
            return "hung"
        except (_LostError, aiohttp.ClientError) as error:
            return f"lost ({error})"
        return self._check()

    def _forget(self) -> None:
        self._texts = [""] * self._body["n"]
        self._finishes = 0
        self._reply_ids: set[str] = set()
        self._usage: dict[str, Any] = {}
        self._last_event = ""
        self._has_ended = False

    async def _connect(self, session: aiohttp.ClientSession) -> bool:
        began = time.monotonic()
        self._connection = connection = asyncio.create_task(self._fetch(session))
        try:
            await asyncio.wait([connection])
        finally:
            connection.cancel()
        if connection.cancelled():
            return self._has_ended
        is_broken = isinstance(connection.exception(), aiohttp.ClientError | _FrontLostError)
        if is_broken and self._front_died_since(began - STALE_SECONDS):
            self.was_sent_again |= not (self._key or self._has_ended)
            return self._has_ended
        connection.result()
        return True

    async def _fetch(self, session: aiohttp.ClientSession) -> None:
        headers = {"idempotency-key": self._key} if self._key else {}
        if self._last_event:
            headers["last-event-id"] = self._last_event
        async with session.post("/v1/completions", json=self._body, headers=headers) as response:
            if not self._body["stream"] or response.status != 200:
                self._take(await response.json())
                self._has_ended = True
                return
            while event := await response.content.readuntil(b"\n\n"):
                fields = dict(line.split(": ", 1) for line in event.decode().splitlines() if line)
                if "data" not in fields:  # a comment, in a long pause
                    continue
                self._last_event = fields.get("id", "")
                if fields["data"] == "[DONE]":
                    self._has_ended = True
                else:
                    self._take(json.loads(fields["data"]))

    def _take(self, payload: dict[str, Any]) -> None:
        if "error" in payload:
            code = payload["error"]["code"]
            raise (_FrontLostError if code == "front_lost" else _LostError)(code)
        self._reply_ids.add(payload["id"])
        self._usage = payload["usage"] or self._usage
        for choice in payload["choices"]:
            self._texts[choice["index"]] += choice["text"]
            self._finishes += bool(choice["finish_reason"])

    def _check(self) -> str | None:
        length, n = self._body["max_tokens"], self._body["n"]
        self.tokens = sum(map(len, self._texts))  # a token is one letter
        if self.tokens > n * length or self._finishes > n or len(self._reply_ids) > 1:
            return "doubled"
        if self.tokens < n * length or self._finishes < n or not self._has_ended:
            return "lost (cut short)"
        if self._texts != [answer_to(self._body["prompt"], length)] * n:
            return "wrong tokens"
        counts = (self._usage["prompt_tokens"], self._usage["completion_tokens"])
        return None if counts == (len(self._body["prompt"]), self.tokens) else "wrong usage"
