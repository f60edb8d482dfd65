"""Strikes a fault while many answers are under way."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.asking import ask_streamed, ask_whole
from tests.support.server import wait_for


class _Watched:
    """A server that counts a stream's events as they are read."""

    def __init__(self, server, together, all_begun, after):
        self._together, self._all_begun, self._after = together, all_begun, after
        self.http, self.events, self._server = server.http, 0, server

    @contextlib.contextmanager
    def stream(self, path, body):
        self._together.wait()  # or on a busy machine, the first could end before the last began
        with self._server.stream(path, body) as events:
            yield map(self._count, events)

    def _count(self, event):
        self.events += 1
        if self.events >= self._after:  # or it could keep the GIL from other readers for seconds
            self._all_begun.wait(0.02)
        return event


def questions(count, length=1000):
    return [{"prompt": f"{number:04}", "max_tokens": length} for number in range(count)]


def are_whole(answers, length=1000):
    return [a.only.text for a in answers] == [
        f"{number:04}" * (length // 4) for number in range(len(answers))
    ]


def ask_through(fault, server, streamed, whole=(), after=4):
    """The answers, in order. `fault` comes when every stream has had some events, and none all."""
    together, all_begun = threading.Barrier(len(streamed)), threading.Event()
    watched = [_Watched(server, together, all_begun, after) for _ in streamed]
    with ThreadPoolExecutor(len(streamed) + len(whole)) as threads:
        answers = [threads.submit(ask_whole, server, **options) for options in whole]
        streams = [
            threads.submit(ask_streamed, one, return_token_ids=True, **options)
            for one, options in zip(watched, streamed, strict=True)
        ]
        if fault:
            wait_for(
                lambda: any(s.done() for s in streams) or all(w.events >= after for w in watched)
            )
            assert not [answer.result() for answer in streams + answers if answer.done()]
        all_begun.set()
        if fault:
            fault()
        return [answer.result() for answer in streams + answers]
