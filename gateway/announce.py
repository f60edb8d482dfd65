"""What the operator is told while the models load, and as each becomes ready."""

import asyncio
import json
import logging
import shlex
import ssl
import time

from gateway.api.options import warn_of_dropped_defaults
from gateway.api.service import Service
from gateway.http.listener import Listener
from gateway.logs import show
from gateway.settings import ServeSettings
from shared.capabilities import Capabilities

log = logging.getLogger("headrace")

PROGRESS_SECONDS = 15


async def announce(
    listener: Listener | None, services: list[Service], settings: ServeSettings
) -> None:
    started = time.monotonic()
    loading = {service.pool.first_ready: service for service in services}
    models = ", ".join(service.pool.settings.engine.model for service in services)
    if listener:
        log.info("Listening on %s while loading %s", listener.uds or listener.url, models)
        _warn_if_open(listener, settings)
    else:
        log.info("Loading %s", models)
    while loading:
        is_first = len(loading) == len(services)
        done, _ = await asyncio.wait(
            loading, timeout=PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        seconds = time.monotonic() - started
        if not done:
            for service in loading.values():
                if not service.pool.failure:
                    state = "Still loading" if service.pool.seats else "No worker has joined for"
                    log.info("%s %s (%.0f s)", state, service.name, seconds)
            continue
        service = loading.pop(ready := done.pop())
        engine = ready.result()
        warn_of_dropped_defaults(engine, service.settings.disabled_options)
        log.info(
            "Loaded %s in %.0f s on the %s engine: %d tokens of context, %d sequences at a time",
            *(service.name, seconds, engine.engine, engine.max_model_len, engine.max_num_seqs),
        )
        if is_first and listener:
            _invite(listener, service.name, engine, settings)


def _warn_if_open(listener: Listener, settings: ServeSettings) -> None:
    tls = settings.tls
    if tls and tls.ca_certs and tls.client_certificates == ssl.CERT_NONE:
        log.warning("No client's certificate is checked, as --ssl-cert-reqs is not set")
    needs_certificate = tls and tls.client_certificates == ssl.CERT_REQUIRED
    if not (listener.is_loopback or listener.uds or settings.keys or needs_certificate):
        log.warning("Anyone who can reach this port can use the server: set --api-key")


def _invite(listener: Listener, name: str, engine: Capabilities, settings: ServeSettings) -> None:
    url = listener.url + settings.root_path
    page = f", with a page at {url}/" if settings.has_page and not listener.uds else ""
    news = f"Headrace is ready at {url}/v1{page}"
    if settings.log.is_json:
        log.info("%s", news)
        return
    curl = _curl(url, name, engine)
    curl += f" --unix-socket {shlex.quote(str(listener.uds))}" if listener.uds else ""
    curl += ' -H "Authorization: Bearer $API_KEY"' if settings.keys else ""
    show(f"\n{news}\n\n  {curl}\n")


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
