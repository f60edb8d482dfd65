"""A front is killed under a real engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from tests.support.asking import COMPLETIONS
from tests.support.reloading import kill_front, pids
from tests.support.retries import events
from tests.support.server import wait_for
from tests.support.smollm import MODEL

LENGTH = 300
SAMPLED = {"prompt": "a", "max_tokens": LENGTH, "temperature": 1.5, "ignore_eos": True}
SAMPLED["return_token_ids"] = True


def read_on(server, key, pairs):
    """As a client does that reconnects."""
    while not pairs or pairs[-1][1] != "[DONE]":
        headers = {"Idempotency-Key": key} | ({"Last-Event-ID": pairs[-1][0]} if pairs else {})
        try:
            with server.http.stream(
                "POST", COMPLETIONS, json={**SAMPLED, "stream": True}, headers=headers
            ) as reply:
                values = (
                    line.partition(": ")[2]
                    for line in reply.raise_for_status().iter_lines()
                    if line[:1].isalpha()
                )
                for pair in zip(values, values, strict=True):
                    pairs.append(pair)
        except httpx.TransportError:
            continue


def test_sixteen_unseeded_streams_each_equal_their_record(server):
    streams = {f"lost front {number}": [] for number in range(16)}
    _, replicas = pids(server)
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
        ThreadPoolExecutor(17) as threads,
    ):
        whole = threads.submit(
            client.chat.completions.create,
            model=MODEL,
            messages=[{"role": "user", "content": "a"}],
            max_tokens=LENGTH,
            extra_body={"ignore_eos": True},
        )
        readers = [threads.submit(read_on, server, *stream) for stream in streams.items()]
        wait_for(lambda: sum(map(len, streams.values())) > 100)
        kill_front(server)
        for reader in readers:
            reader.result()
        assert whole.result().usage.completion_tokens == LENGTH
    server.wait_for_log("Requests to take over from a front that has gone")
    answers = set()
    for key, pairs in streams.items():
        ids = [i for _, data in pairs[:-1] for i in json.loads(data)["choices"][0]["token_ids"]]
        assert (len(ids), pairs) == (LENGTH, events(server, key, SAMPLED))
        answers.add(tuple(ids))
    assert (len(answers), pids(server)[1]) == (16, replicas)
