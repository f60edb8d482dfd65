"""Asks /generate."""

import contextlib
import json

ABC = list(b"abc")
ENDLESS_IDS = {"prompt_token_ids": ABC, "max_tokens": 900_000}


def generate(server, headers=None, **body):
    response = server.http.post("/generate", json=body, headers=headers)
    assert response.status_code == 200
    return response.json()


@contextlib.contextmanager
def streaming(server, headers=None, **body):
    def frames(pieces):
        rest = b""
        for piece in pieces:
            *whole, rest = (rest + piece).split(b"\0")
            yield from map(json.loads, whole)
        assert rest == b""

    body = {**body, "stream": True}
    with server.http.stream("POST", "/generate", json=body, headers=headers) as response:
        assert response.status_code == 200
        yield frames(response.iter_bytes())


def all_frames(server, **body):
    with streaming(server, **body) as frames:
        return list(frames)


def held(server, headers=None):
    counts = server.http.get("/status", headers=headers).json()["models"][0]["interactive"]
    return counts["started"] + counts["waiting"]
