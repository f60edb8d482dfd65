"""What a run sends, and when."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bench.load.lengths import Lengths

Route = Literal["chat", "completion", "embedding"]


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int | None  # conversations, if they have several turns; None for all of a file
    concurrency: int | None = None  # with `rate`, a cap
    rate: float | None = None  # arrivals a second, in an open loop
    burstiness: float = 1  # the gaps' deviation over their mean: 0 is steady, 1 is Poisson
    route: Route = "chat"
    stream: bool = True
    prompt_words: Lengths = field(default=Lengths(8))
    prefix_words: int = 0
    prefixes: int = 1  # with 0, each conversation has its own
    history: int = 0  # tool calls, whose results hold the prefix
    max_tokens: Lengths = field(default=Lengths(64))
    ignore_eos: bool = True
    turns: int | None = None  # one, or all that a file has
    think_seconds: float = 0
    inputs: int = 1  # to embed in each request
    replay: str | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)
    chats_beside: float = 0  # a second; this workload is then sent as bulk work

    def __str__(self) -> str:
        count = "All the" if self.requests is None else f"{self.requests:,}"
        kind = f"conversations of {self.turns} turns" if (self.turns or 1) > 1 else "requests"
        pace = [f"{self.concurrency:,} at a time"] if self.concurrency else []
        if self.rate:
            pace = [f"{self.rate:g} a second with burstiness {self.burstiness:g}", *pace]
        texts = f"Prompts have {self.prompt_words} words"
        if self.prefix_words:
            texts += f" after a {'shared ' * bool(self.prefixes)}prefix of {self.prefix_words:,}"
        if self.route == "embedding":
            texts += f", and a request embeds {self.inputs}"
        else:
            texts += f", and answers {'up to ' * (not self.ignore_eos)}{self.max_tokens} tokens"
        parts = [
            ", ".join([f"{count} {kind}", *["streamed"] * self.stream, *pace]),
            f"They are replayed from {self.replay}" if self.replay else f"{texts} ({self.route})",
            f"They also set {', '.join(self.extra_body)}" * bool(self.extra_body),
            f"They are bulk work, beside {self.chats_beside:g} chats a second"
            * bool(self.chats_beside),
        ]
        return ". ".join(filter(None, parts)) + "."

    @property
    def unit(self) -> Literal["token", "vector", "request"]:
        """What its speed is measured in."""
        if self.route == "embedding":
            return "vector"
        return "request" if self.max_tokens == Lengths(1) else "token"

    @property
    def longest_context(self) -> float:
        """About its tokens at the last turn."""
        turn = self.prompt_words.middle + self.max_tokens.middle + 20
        return self.prefix_words + 40 * self.history + (self.turns or 1) * turn

    def as_warm_up(self, requests: int) -> "Workload":
        """Under another name it has other prompts, so it leaves no answer in a cache."""
        concurrency = self.concurrency or requests
        changes: Any = {"requests": requests, "concurrency": concurrency, "rate": None}
        if not self.prefixes:
            changes |= {"prefix_words": 0, "turns": min(2, self.turns or 1)}
        if self.replay:
            changes |= {"replay": None, "turns": None}
        return replace(self.without_chats(), name=f"{self.name} warm-up", **changes)

    def without_chats(self) -> "Workload":
        """Bulk work stays bulk, as an interactive request would hold back what follows it."""
        tier = {"service_tier": "flex"} if self.chats_beside else {}
        return replace(self, chats_beside=0, extra_body=tier | self.extra_body)


# With a chat template round them, these are about 126 tokens that differ only at the end.
_STREAM = Workload("stream", 384, 128, prefix_words=88, max_tokens=Lengths(256))
_CHATS = replace(_STREAM, name="chats", requests=64, concurrency=32, max_tokens=Lengths(64))
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOLS = [
    {"type": "function", "function": {"name": f"read_{n}", "parameters": _PARAMETERS}}
    for n in range(20)
]
_EMBED = Workload("", 0, route="embedding", stream=False)

WORKLOADS = {
    workload.name: workload
    for workload in (
        _STREAM,
        replace(
            _STREAM, name="short", requests=6144, concurrency=256, max_tokens=Lengths(1),
            stream=False,
        ),
        _CHATS,
        replace(_CHATS, name="one-chat", requests=16, concurrency=1, max_tokens=Lengths(16)),
        Workload(
            "varied", 256, 32, prompt_words=Lengths(300, 0, 300), max_tokens=Lengths(150, 0, 120)
        ),
        Workload("turns", 64, 16, prefix_words=200, prefixes=4, prompt_words=Lengths(30), turns=4),
        replace(_STREAM, name="tools", requests=128, concurrency=64, extra_body={"tools": _TOOLS}),
        replace(
            _STREAM, name="logprobs", requests=64, concurrency=64,
            extra_body={"logprobs": True, "top_logprobs": 5},
        ),
        Workload(
            "agents", 384, 16, prefix_words=5000, history=40, max_tokens=Lengths(8),
            extra_body={"tools": _TOOLS},
        ),
        Workload(
            "sessions", 12, 12, prefix_words=16_000, prefixes=0, prompt_words=Lengths(30),
            max_tokens=Lengths(16), turns=8, think_seconds=0.2,
        ),
        Workload(
            "mixed", 200, 200, stream=False, prompt_words=Lengths(400), max_tokens=Lengths(16),
            chats_beside=0.25,
        ),
        replace(
            _EMBED, name="passages", requests=768, concurrency=16, inputs=32,
            prompt_words=Lengths(60, 30),
        ),
        replace(_EMBED, name="queries", requests=6144, concurrency=128, prompt_words=Lengths(8, 4)),
    )
}  # fmt: skip

_BULK_SECONDS = 4 * 3600
_MOST_CHATS_BESIDE = 100_000


def chats_beside(bulk: Workload) -> Workload:
    """More than will be needed: they stop when the bulk work ends."""
    return Workload(
        "chats beside",
        min(math.ceil(bulk.chats_beside * _BULK_SECONDS), _MOST_CHATS_BESIDE),
        rate=bulk.chats_beside,
        burstiness=bulk.burstiness,
        prompt_words=Lengths(10),
        max_tokens=Lengths(16),
        ignore_eos=bulk.ignore_eos,
    )
