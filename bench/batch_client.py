"""Runs a file through the Batch API, for the two benchmarks of batches."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import aiohttp

from bench.errors import BenchError

ROUTE = "/v1/chat/completions"
POLL_SECONDS = 0.1


def write_rows(path: Path, bodies: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            row = {"custom_id": f"row-{number}", "method": "POST", "url": ROUTE, "body": body}
            print(json.dumps(row), file=file)


class BatchClient(contextlib.AbstractAsyncContextManager["BatchClient"]):
    def __init__(self, url: str) -> None:
        self.phase = "idle"
        self.session = aiohttp.ClientSession(
            url, timeout=aiohttp.ClientTimeout(), raise_for_status=True
        )

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def run(self, requests: Path, results: Path) -> str:
        """From upload to download. Returns the id of the input."""
        self.phase = "upload"
        with requests.open("rb") as file:
            form = {"purpose": "batch", "file": file}
            file_id: str = (await self._call("POST", "/v1/files", data=form))["id"]
        batch = await self._follow(await self._create(file_id), lambda b: b["completed_at"])
        self.phase = "download"
        async with self.session.get(f"/v1/files/{batch['output_file_id']}/content") as response:
            with results.open("wb") as file:
                async for piece in response.content.iter_any():
                    file.write(piece)
        return file_id

    async def start_and_cancel(self, file_id: str) -> None:
        batch = await self._follow(await self._create(file_id), lambda b: b["in_progress_at"])
        batch = await self._call("POST", f"/v1/batches/{batch['id']}/cancel")
        await self._follow(batch, lambda b: b["cancelled_at"])

    async def _create(self, file_id: str) -> Any:
        body = {"input_file_id": file_id, "endpoint": ROUTE, "completion_window": "24h"}
        return await self._call("POST", "/v1/batches", json=body)

    async def _follow(self, batch: Any, is_done: Callable[[Any], object]) -> Any:
        while not is_done(batch):
            if batch["errors"]:
                raise BenchError(f"the run is void: {batch['errors']['data'][0]}")
            self.phase = batch["status"]
            await asyncio.sleep(POLL_SECONDS)
            batch = await self._call("GET", f"/v1/batches/{batch['id']}")
        return batch

    async def _call(self, method: str, path: str, **options: Any) -> Any:
        async with self.session.request(method, path, **options) as response:
            return await response.json()
