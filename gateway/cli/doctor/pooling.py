"""The checks of a model that embeds, scores or classifies."""

import asyncio
import math
import signal

from gateway.cli.doctor.client import DoctorClient, signal_worker
from gateway.cli.doctor.report import CheckError

# Of the distance between two results, to the length of one or to 1. It allows for 16 bits.
TOLERANCE = 0.05

_TEXTS = ["Bees make honey.", "The river runs past the old mill, and on to the sea.", "Snow"]


async def check_pooling(client: DoctorClient) -> str:
    alone = [(await _results(client, [text]))[0] for text in _TEXTS]
    _compare(alone, await _results(client, _TEXTS), "in a batch")
    return "Each text gives the same result alone and in a batch."


async def check_pooling_resume(client: DoctorClient) -> str:
    expected = await _results(client, _TEXTS)
    signal_worker(signal.SIGSTOP)  # or the request would end before it could be interrupted
    asking = asyncio.create_task(_results(client, _TEXTS))
    await client.until_status(lambda now: asking.done() or any(now["interactive"].values()))
    signal_worker(signal.SIGKILL)
    _compare(expected, await asking, "after the kill")
    return "A request whose worker was killed got the same results."


async def _results(client: DoctorClient, texts: list[str]) -> list[list[float]]:
    if "score" in client.engine.tasks:
        reply = await client.post("/score", {"queries": "What do bees make?", "documents": texts})
        return [[item["score"]] for item in reply["data"]]
    is_embedder = "embed" in client.engine.tasks
    reply = await client.post("/v1/embeddings" if is_embedder else "/classify", {"input": texts})
    return [item["embedding" if is_embedder else "probs"] for item in reply["data"]]


def _compare(expected: list[list[float]], given: list[list[float]], when: str) -> None:
    for text, one, other in zip(_TEXTS, expected, given, strict=True):
        if (distance := math.dist(one, other) / max(1, math.hypot(*one))) > TOLERANCE:
            raise CheckError(f"The result for {text!r} is off by {distance:.2f} {when}.")
