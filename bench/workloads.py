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

    def bodies(self, model: str, seed: int) -> list[dict[str, Any]]:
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
    )
}
