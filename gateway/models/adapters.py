"""Loads and unloads adapters while the server runs.

A job says where its adapter's files are, so any worker can run it, and none needs to be told.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from gateway import log
from gateway.models.adapter_store import AdapterStore, StoredAdapter
from gateway.models.served_model import ServedModel
from gateway.storage.files import on_disk
from gateway.supervisor.client import SupervisorClient
from shared.errors import ErrorCode, RequestError, StartError, invalid
from shared.wire import AdapterTried, ForgetAdapter

MAX_ADAPTERS = 1000
MAX_WAITING_CHANGES = 256
POLL_SECONDS = 0.05
SWEEP_SECONDS = 1


class FrontReleasedError(Exception):
    """Only the front that serves may change the store."""


class AdapterManager:
    def __init__(
        self, models: list[ServedModel], folder: str | None, supervisor: SupervisorClient
    ) -> None:
        self.storing = asyncio.Lock()  # a front is not released while it is held
        self._models = models
        self._store = AdapterStore(Path(folder)) if folder else None
        self._supervisor = supervisor
        # With those of models that the config does not have just now.
        self._stored: dict[str, StoredAdapter] = {}
        self._loads = 0
        self._has_unused_copies = True

    async def read(self, refuses_clashes: bool = False) -> None:
        """Raises `StartError`."""
        if not (store := self._store):
            return
        try:
            self._apply(await on_disk(store.read))
        except RequestError as error:
            raise StartError(f"cannot read {store.path}. {error}") from None
        for name, adapter in self._stored.items():
            if refuses_clashes and self._is_taken(name) and self._model_of(adapter):
                raise StartError(
                    f"{name!r} names both a model or an adapter of the config, and an adapter in "
                    f"{store.path}: rename the first, or unload the second"
                )

    async def load(self, served: ServedModel, name: str, source: str, replaces: bool) -> None:
        """When it returns, every replica that serves has loaded it, and it is stored."""
        self._require_free(name, replaces)
        if self._loads >= MAX_WAITING_CHANGES:
            message = f"{MAX_WAITING_CHANGES} adapters are already being loaded. Try again later."
            raise RequestError(ErrorCode.QUEUE_FULL, message)
        self._loads += 1
        answers: list[AdapterTried] = []
        try:
            answers = await self._try_on_replicas(served, source)
            digest, folder = _agreed(answers)
            adapter = StoredAdapter(name, served.name, served.settings.model, source, digest)

            def change(store: AdapterStore) -> dict[str, StoredAdapter]:
                if not store.keep_copy(Path(folder), digest):
                    raise invalid("lora_path", "The adapter's files changed while they were read.")
                return self._stored | {name: adapter}

            await self._change(change, lambda: self._require_free(name, replaces))
        finally:
            self._loads -= 1
            for answer in answers:
                self._forget_if_unused(served, answer.digest)

    async def unload(self, name: str) -> None:
        def require_stored() -> None:
            if any(name in served.config.adapters for served in self._models):
                raise _of_the_config(name)
            if name not in self._stored:
                message = f"No adapter is named {name[:200]!r}."
                raise RequestError(ErrorCode.NOT_FOUND, message, "lora_name")

        await self._change(
            lambda _: {n: a for n, a in self._stored.items() if n != name}, require_stored
        )

    async def unload_those_of(self, model: str) -> None:
        if any(adapter.model == model for adapter in self._stored.values()):
            await self._change(
                lambda _: {n: a for n, a in self._stored.items() if a.model != model}
            )

    async def keep_sweeping(self) -> None:
        """A copy stays while a job of any front may still need it, after a worker's death."""
        while store := self._store:
            await asyncio.sleep(SWEEP_SECONDS)
            async with self.storing:
                if self._supervisor.is_released:
                    return
                if self._has_unused_copies and not self._supervisor.predecessors.draining:
                    kept = {adapter.digest for adapter in self._stored.values()}
                    in_use = {
                        d for served in self._models for d in served.dispatcher.adapter_digests()
                    }
                    self._has_unused_copies = not in_use <= kept
                    with contextlib.suppress(RequestError):
                        await on_disk(store.remove_copies, kept | in_use)

    async def _try_on_replicas(self, served: ServedModel, source: str) -> list[AdapterTried]:
        """A worker that is lost meanwhile gives no answer. An unloaded model is loaded first."""
        while not (
            workers := [h.worker for h in served.replicas.handles if h.worker and h.is_ready]
        ):
            if self._supervisor.is_released:
                raise FrontReleasedError
            if not served.replicas.is_awaited or served.dispatcher.is_closing:
                served.dispatcher.require_engine()
            served.ask_for_load(is_bulk=False)
            await asyncio.sleep(POLL_SECONDS)
        tries = asyncio.gather(*(worker.try_adapter(source) for worker in workers))
        while not tries.done():
            served.ask_for_load(is_bulk=False)
            await asyncio.wait([tries], timeout=POLL_SECONDS)
        return list(filter(None, tries.result()))

    async def _change(
        self,
        change: Callable[[AdapterStore], dict[str, StoredAdapter]],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        def write(store: AdapterStore) -> dict[str, StoredAdapter]:
            store.write((changed := change(store)).values())
            return changed

        async with self.storing:
            if self._supervisor.is_released:
                raise FrontReleasedError
            check()
            assert self._store
            self._has_unused_copies = True
            self._apply(await on_disk(write, self._store))

    def _apply(self, stored: dict[str, StoredAdapter]) -> None:
        assert self._store
        before, self._stored = self._stored, stored
        # Each is replaced whole, since the thread that checks keys also reads them.
        tables = {served: dict.fromkeys(served.config.adapters) for served in self._models}
        for name, adapter in stored.items():
            if (base := self._model_of(adapter)) and not self._is_taken(name):
                tables[base][name] = self._store.files_of(adapter)
            elif name not in before:
                log.warning(
                    "The adapter %r in %s is not served. It needs --enable-lora, on %s under the "
                    "name %r",
                    *(name, self._store.path, adapter.base, adapter.model),
                )
        for served, table in tables.items():
            served.adapters = table
        for adapter in set(before.values()) - set(stored.values()):
            if base := self._model_of(adapter):
                self._forget_if_unused(base, adapter.digest)

    def _forget_if_unused(self, served: ServedModel, digest: str) -> None:
        if digest and not any(
            files and files.digest == digest for files in served.adapters.values()
        ):
            for attachment in served.replicas.attachments.values():
                attachment.outbox.send(ForgetAdapter(digest))

    def _model_of(self, adapter: StoredAdapter) -> ServedModel | None:
        wanted = adapter.model, adapter.base
        same = (s for s in self._models if (s.name, s.settings.model) == wanted)
        return next((served for served in same if served.config.takes_adapters), None)

    def _is_taken(self, name: str) -> bool:
        return any(name in (*s.config.names, *s.config.adapters) for s in self._models)

    def _require_free(self, name: str, replaces: bool) -> None:
        if any(name in other.config.names for other in self._models):
            raise invalid("lora_name", f"{name!r} is the name of a model.")
        if self._is_taken(name):
            raise _of_the_config(name)
        if not replaces and any(name in other.adapters for other in self._models):
            message = f"The adapter {name!r} is already loaded. To replace it, set `load_inplace`."
            raise invalid("lora_name", message)
        if name not in self._stored and len(self._stored) >= MAX_ADAPTERS:
            message = f"A server can have {MAX_ADAPTERS:,} such adapters. Unload one first."
            raise RequestError(ErrorCode.CONFLICT, message)


def _agreed(answers: list[AdapterTried]) -> tuple[str, str]:
    if not answers:
        raise RequestError(ErrorCode.ENGINE_LOST, "The engine stopped as it loaded the adapter.")
    for answer in answers:
        if answer.refusal:
            raise RequestError.of(answer.refusal)
    if len({answer.digest for answer in answers}) > 1:
        raise invalid("lora_path", "The replicas have different files at `lora_path`.")
    return answers[0].digest, answers[0].folder


def _of_the_config(name: str) -> RequestError:
    message = f"The adapter {name!r} comes from --lora-modules, and can be changed only there."
    return RequestError(ErrorCode.CONFLICT, message, "lora_name")
