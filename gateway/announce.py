"""What the operator is told while the models load, and as each becomes ready."""

import asyncio
import json
import logging
import shlex
import time

from gateway.api.options import warn_of_dropped_defaults
from gateway.api.service import Service
from gateway.settings import ServeSettings
from shared.capabilities import Capabilities

log = logging.getLogger("headrace")

PROGRESS_SECONDS = 15


async def announce(url: str | None, services: list[Service], settings: ServeSettings) -> None:
    started = time.monotonic()
    loading = {service.pool.first_ready: service for service in services}
    models = ", ".join(service.pool.settings.engine.model for service in services)
    log.info("%s %s", f"Listening on {url} while loading" if url else "Loading", models)
    while loading:
        is_first = len(loading) == len(services)
        done, _ = await asyncio.wait(
            loading, timeout=PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        seconds = time.monotonic() - started
        if not done:
            if names := [service.name for service in loading.values() if not service.pool.failure]:
                log.info("Still loading %s (%.0f s)", ", ".join(names), seconds)
            continue
        service = loading.pop(ready := done.pop())
        engine = ready.result()
        warn_of_dropped_defaults(engine, service.settings.disabled_options)
        log.info(
            "Loaded %s in %.0f s on the %s engine: %d tokens of context, %d sequences at a time",
            *(service.name, seconds, engine.engine, engine.max_model_len, engine.max_num_seqs),
        )
        if is_first and url:
            key = ' -H "Authorization: Bearer $API_KEY"' if settings.keys else ""
            curl = _curl(url, service.name, engine) + key
            page = f", with a page at {url}/" if settings.has_page else ""
            print(f"\nHeadrace is ready at {url}/v1{page}\n\n  {curl}\n", flush=True)


def _curl(url: str, name: str, engine: Capabilities) -> str:
    body: dict[str, object] = {"model": name}
    if "score" in engine.tasks:
        path = "/rerank"
        body |= {"query": "What do bees make?", "documents": ["Cows give milk.", "Honey."]}
    elif engine.pooler:
        path = "/v1/embeddings" if "embed" in engine.tasks else "/classify"
        body["input"] = "Hello"
    elif "chat" in engine.tasks:
        path = "/v1/chat/completions"
        body |= {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    else:
        path = "/v1/completions"
        body |= {"prompt": "Hello", "max_tokens": 32}
    words = ["curl", url + path, "-H", "Content-Type: application/json"]
    return shlex.join([*words, "-d", json.dumps(body)])
