"""Asks with an `Idempotency-Key`."""

import itertools
import json

from tests.support.asking import COMPLETIONS

LONG = {"prompt": "a雪", "max_tokens": 1000}
TEXT = "a雪" * 250


def events(server, key, body, last=None, count=None):
    """Pairs of an id and its data. With `count`, the connection is then dropped."""
    headers = {"Idempotency-Key": key} | ({"Last-Event-ID": last} if last else {})
    body = {**body, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        values = (line.partition(": ")[2] for line in response.iter_lines() if line)
        return list(itertools.islice(zip(values, values, strict=True), count))


def text_of(pairs):
    assert pairs[-1][1] == "[DONE]"
    return "".join(json.loads(data)["choices"][0]["text"] for _, data in pairs[:-1])
