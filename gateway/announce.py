"""What the operator is told while the model loads, and once it is ready."""

import asyncio
import json
import logging
import shlex
import time

from shared.capabilities import Capabilities

log = logging.getLogger("headrace")

PROGRESS_SECONDS = 15


class Announcer:
    def __init__(self, url: str, model: str, served_name: str) -> None:
        self._url = url
        self._served_name = served_name
        self._started = time.monotonic()
        log.info("Listening on %s while %s loads", url, model)
        self._schedule_progress()

    def ready(self, engine: Capabilities) -> None:
        self._timer.cancel()
        log.info(
            "Loaded in %.0f s on the %s engine: %d tokens of context, %d sequences at a time",
            time.monotonic() - self._started,
            engine.engine,
            engine.max_model_len,
            engine.max_num_seqs,
        )
        print(f"\nHeadrace is ready at {self._url}/v1\n\n  {self._curl(engine)}\n", flush=True)

    def _schedule_progress(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._progress)

    def _progress(self) -> None:
        log.info("Still loading (%.0f s)", time.monotonic() - self._started)
        self._schedule_progress()

    def _curl(self, engine: Capabilities) -> str:
        body: dict[str, object] = {"model": self._served_name}
        if "chat" in engine.tasks:
            path = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": "Hello"}]
        else:
            path = "/v1/completions"
            body["prompt"] = "Hello"
        words = ["curl", self._url + path, "-H", "Content-Type: application/json"]
        return shlex.join([*words, "-d", json.dumps(body | {"max_tokens": 32})])
