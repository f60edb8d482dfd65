"""The requests that a run sends."""

import random
from dataclasses import dataclass
from typing import Any

# With a chat template round it, about 130 tokens.
_PASSAGE = (
    "A mill stood where the river left the hills, and a long channel carried water from the weir "
    "to its wheel. Every morning the miller walked the bank, cleared the leaves from the grating "
    "and opened the gate a little wider than the day before. In a dry summer the stones turned "
    "slowly, and the farmers waited in the yard with their carts and their sacks of grain. "
    "Continue this story, and work in the number"
)
WORDS = sorted({word.strip(".,").lower() for word in _PASSAGE.split()})


@dataclass(frozen=True)
class Workload:
    name: str
    concurrency: int
    requests: int
    max_tokens: int
    stream: bool
    inputs: int = 0  # to embed in each request, in place of a chat
    words: int = 0  # in each of those, on average

    @property
    def path(self) -> str:
        return "/v1/embeddings" if self.inputs else "/v1/chat/completions"

    def bodies(self, model: str, seed: int) -> list[dict[str, Any]]:
        return self._embeddings(model, seed) if self.inputs else self._chats(model, seed)

    def _embeddings(self, model: str, seed: int) -> list[dict[str, Any]]:
        """In base64, as OpenAI's client asks for them."""
        draw = random.Random(seed)

        def text() -> str:
            length = draw.randint(self.words // 2, self.words * 3 // 2)
            return " ".join(draw.choices(WORDS, k=length))

        inputs = ([text() for _ in range(self.inputs)] for _ in range(self.requests))
        return [{"model": model, "input": texts, "encoding_format": "base64"} for texts in inputs]

    def _chats(self, model: str, seed: int) -> list[dict[str, Any]]:
        """Greedy chats of a fixed answer length, whose prompts differ only at the end."""
        numbers = random.Random(seed).sample(range(10**6, 10**7), self.requests)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return [
            {
                "model": model,
                "messages": [{"role": "user", "content": f"{_PASSAGE} {number}."}],
                "max_tokens": self.max_tokens,
                "temperature": 0,
                "ignore_eos": True,
                **(streaming if self.stream else {}),
            }
            for number in numbers
        ]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("stream", concurrency=128, requests=384, max_tokens=256, stream=True),
        Workload("short", concurrency=256, requests=6144, max_tokens=1, stream=False),
        Workload("passages", 16, requests=768, max_tokens=0, stream=False, inputs=32, words=60),
        Workload("queries", 128, requests=6144, max_tokens=0, stream=False, inputs=1, words=8),
    )
}
CHATS = ("stream", "short")
