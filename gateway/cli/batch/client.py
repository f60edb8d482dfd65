"""The calls that the command makes to a server."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import httpx
import msgspec

from gateway import log
from gateway.cli.loopback import is_on_this_machine
from gateway.storage.schema import Problem
from shared.errors import StartError

T = TypeVar("T")

# The longest that there is. Whoever runs the command decides how long to wait.
WINDOW = "365d"
REPLY_SECONDS = 300
OUTAGE_SECONDS = 600


class Counts(msgspec.Struct):
    total: int
    completed: int
    failed: int


class _InputDetails(msgspec.Struct):
    cached_tokens: int


class Usage(msgspec.Struct):
    input_tokens: int
    input_tokens_details: _InputDetails
    output_tokens: int


class _Problems(msgspec.Struct):
    data: list[Problem]


class RemoteBatch(msgspec.Struct):
    id: str
    status: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    request_counts: Counts
    usage: Usage
    errors: _Problems | None

    @property
    def result_file_ids(self) -> list[str]:
        return list(filter(None, (self.output_file_id, self.error_file_id)))


class _Batches(msgspec.Struct):
    data: list[RemoteBatch]
    has_more: bool


class _File(msgspec.Struct):
    id: str


class NotFoundError(StartError):
    pass


class _OutageError(StartError):
    pass


class ApiClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise StartError("an API key has only ASCII characters")
        try:
            self.http = httpx.AsyncClient(
                base_url=url,
                headers={"authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=REPLY_SECONDS,
                trust_env=not is_on_this_machine(url),
            )
        except httpx.InvalidURL as error:
            raise StartError(f"--url is not valid: {error}") from None

    async def upload(self, path: Path) -> str:
        # A refusal that comes while a large file is on its way is seen only as a broken pipe.
        await self._call(_Batches, "GET", "/v1/batches?limit=1")
        name = path.name.encode(errors="replace").decode()
        with path.open("rb") as file:
            form = {"data": {"purpose": "batch"}, "files": {"file": (name, file)}}
            try:
                return (await self._call(_File, "POST", "/v1/files", **form)).id
            except _OutageError as error:
                raise StartError(
                    f"the upload broke off, perhaps at the server's --max-file-bytes or "
                    f"--max-storage-bytes, or on a full disk ({error})"
                ) from None

    async def create(self, file_id: str, endpoint: str) -> RemoteBatch:
        body = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": WINDOW}
        return await self._call(RemoteBatch, "POST", "/v1/batches", json=body)

    async def batch_of(self, file_id: str) -> RemoteBatch | None:
        """Asking, rather than remembering, leaves no moment at which a crash starts a second."""
        params = {"limit": "100"}
        while True:
            page = await self._call(_Batches, "GET", "/v1/batches", params=params)
            found = next((batch for batch in page.data if batch.input_file_id == file_id), None)
            if found or not page.has_more:
                return found
            params["after"] = page.data[-1].id

    async def retrieve(self, batch_id: str) -> RemoteBatch:
        return await _patiently(lambda: self._call(RemoteBatch, "GET", f"/v1/batches/{batch_id}"))

    async def download(self, file_id: str, target: BinaryIO) -> None:
        """Adds to what `target` has."""
        start = target.tell()

        async def attempt() -> None:
            target.seek(start)
            async with self._request("GET", f"/v1/files/{file_id}/content") as response:
                async for piece in response.aiter_bytes():
                    target.write(piece)

        await _patiently(attempt)

    async def delete(self, file_id: str) -> None:
        with contextlib.suppress(StartError):  # it expires by itself
            await self._call(_File, "DELETE", f"/v1/files/{file_id}")

    async def _call(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        async with self._request(method, path, **options) as response:
            try:
                return msgspec.json.decode(await response.aread(), type=kind)
            except msgspec.DecodeError:
                raise StartError(f"{response.url} does not answer as a Headrace server") from None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        try:
            async with self.http.stream(method, path, **options) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                yield response
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise _OutageError(f"cannot reach {self.http.base_url}: {cause}") from None


def _refusal(response: httpx.Response) -> StartError:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = response.reason_phrase
    status = response.status_code
    kind = _OutageError if status in (502, 503, 504) else StartError
    return (NotFoundError if status == 404 else kind)(f"the server answered {status}: {message}")


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """A server that restarts carries on with the batch."""
    deadline = None
    while True:
        try:
            return await attempt()
        except _OutageError as error:
            if deadline is None:
                deadline = time.monotonic() + OUTAGE_SECONDS
                log.warning("Trying again for %d s, as %s", OUTAGE_SECONDS, error)
            elif time.monotonic() > deadline:
                raise
            await asyncio.sleep(1)
