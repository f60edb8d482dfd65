"""What the operator is told while the models load, and as each becomes ready."""

import asyncio
import json
import shlex
import ssl
import time

from gateway import log
from gateway.api.core.context import AppState
from gateway.config.values import state_dir
from gateway.http.listener import Listener
from gateway.models.served_model import ServedModel
from gateway.telemetry.logs import show
from shared.capabilities import Capabilities
from shared.sampling import NEUTRAL

PROGRESS_SECONDS = 15
POLL_SECONDS = 0.5


async def announce(listener: Listener | None, app: AppState) -> None:
    started, served_models = time.monotonic(), app.models
    loading = {served.replicas.first_ready: served for served in served_models}
    models = ", ".join(served.config.engine.model for served in served_models)
    if listener:
        log.info("Listening on %s while loading %s", listener.uds or listener.url, models)
        _warn_of_access(listener, app)
    else:
        log.info("Loading %s", models)
    logged_at, example, is_ready = started, None, False
    while loading:
        done, _ = await asyncio.wait(
            loading, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        now, is_first = time.monotonic(), example is None
        for ready in [ready for ready in loading if ready in done]:
            served, logged_at = loading.pop(ready), now
            _log_loaded(served, ready.result(), now - started)
            example = example or (served.name, ready.result())
        if now - logged_at >= PROGRESS_SECONDS:
            logged_at = now
            for served in loading.values():
                if not (served.replicas.handles or served.replicas.failure):
                    log.info("No worker has joined for %s (%.0f s)", served.name, now - started)
        if example and listener and not is_ready:
            is_ready = all(_state(served) != "loading" for served in served_models)
            if is_ready or is_first:
                _show_example(listener, *example, app, is_ready)


def _log_loaded(served: ServedModel, engine: Capabilities, seconds: float) -> None:
    _warn_of_dropped_defaults(engine, served.disabled_options)
    log.info(
        "Loaded %s%s on the %s engine: %d tokens of context, %d sequences at a time",
        *(served.name, "" if served.replicas.has_been_on_standby else f" in {seconds:.0f} s"),
        *(engine.engine, engine.max_model_len, engine.max_num_seqs),
    )
    if "completion" in engine.tasks and "chat" not in engine.tasks:
        log.warning(
            "%s has no chat template, so it completes texts but cannot chat. To chat, serve a "
            "model that is tuned for it, often named Instruct, or pass --chat-template",
            served.name,
        )


def _state(served: ServedModel) -> str:
    if served.replicas.failure:
        return f"failed, as {served.replicas.failure}"
    if served.dispatcher.is_on_standby:
        return "loads when it is asked for"
    return "ready" if served.replicas.first_ready.done() else "loading"


def _warn_of_access(listener: Listener, app: AppState) -> None:
    tls, keyring, folder = app.config.tls, app.keyring, str(state_dir(app.config.general.state_dir))
    if not keyring.keys:
        log.warning(
            "Nobody can use this server, as its folder has had keys and has none now. "
            "Add one: headrace keys add NAME --admin --state-dir %s",
            shlex.quote(folder),
        )
    if tls.ssl_ca_certs and tls.ssl_cert_reqs == ssl.CERT_NONE:
        log.warning("No client's certificate is checked, as --ssl-cert-reqs is not set")
    needs_certificate = tls.ssl_cert_reqs == ssl.CERT_REQUIRED
    if keyring.is_open and not (listener.is_loopback or listener.uds or needs_certificate):
        log.warning("Anyone who can reach this port can use the server: set --api-key")
    elif keyring.is_open:
        log.info("Clients need no API key, as there is none in the config or in %s", folder)


def _show_example(
    listener: Listener, name: str, engine: Capabilities, app: AppState, is_ready: bool
) -> None:
    config = app.config
    url = listener.url + config.network.root_path
    has_page = not (config.general.disable_page or listener.uds)
    page = f", with a page at {url}/" if has_page else ""
    states = {served.name: _state(served) for served in app.models}
    is_whole = is_ready and not any(served.replicas.failure for served in app.models)
    news = f"{'Headrace' if is_whole else name} is ready at {url}/v1{page}"
    if len(states) > 1:
        news += "".join(f"\n  {name}: {state}" for name, state in states.items())
    if config.log.is_json:
        log.info("%s", news)
        return
    curl = _curl(url, name, engine)
    curl += f" --unix-socket {shlex.quote(str(listener.uds))}" if listener.uds else ""
    curl += "" if app.keyring.is_open else ' -H "Authorization: Bearer $API_KEY"'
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


def _warn_of_dropped_defaults(engine: Capabilities, disabled: frozenset[str]) -> None:
    for name, value in engine.sampling_defaults.items():
        if (name in disabled or name not in engine.options) and value != getattr(NEUTRAL, name):
            log.warning("The model's default %s=%s is not used: that option is off", name, value)
