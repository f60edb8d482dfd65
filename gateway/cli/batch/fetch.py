"""Has a server run the input, or finds the batch in which it already does, and gets the results."""

import sys
from pathlib import Path

from gateway.cli.batch.client import ApiClient, NotFoundError, RemoteBatch
from gateway.cli.batch.progress import cannot_run, follow
from gateway.cli.batch.workspace import Workspace
from gateway.storage.schema import Problem, Status
from shared.errors import StartError


async def fetch_results(
    requests: Path | None, endpoint: str, workspace: Workspace, client: ApiClient
) -> RemoteBatch:
    """There are no `requests` if an earlier run has uploaded them."""
    start_again = f"remove {workspace.folder} to start again"
    async with client.http:
        state = workspace.state
        if requests:
            state.file_id = await client.upload(requests)
            workspace.save()
        assert state.file_id
        try:
            batch = await follow(
                client, await _find_or_start(client, state.file_id, endpoint, workspace.is_new)
            )
            if batch.status != Status.FAILED and batch.result_file_ids:
                with workspace.results.open("wb") as file:
                    for file_id in batch.result_file_ids:
                        await client.download(file_id, file)
                return batch
        except NotFoundError as error:
            raise StartError(f"{error} Give the run's own --api-key, or {start_again}.") from None
        problems = batch.errors.data if batch.errors else [Problem("", f"It is {batch.status}.")]
        if kept := ", ".join(batch.result_file_ids):
            problems.append(
                Problem("", f"The results so far are in {kept}. Save them, and {start_again}.")
            )
        else:
            workspace.abandon()
            await client.delete(batch.input_file_id)
        raise cannot_run(workspace.input, problems)


async def delete_files(client: ApiClient, batch: RemoteBatch) -> None:
    async with client.http:
        for file_id in (batch.input_file_id, *batch.result_file_ids):
            await client.delete(file_id)


async def _find_or_start(
    client: ApiClient, file_id: str, endpoint: str, is_new: bool
) -> RemoteBatch:
    if not is_new and (batch := await client.batch_of(file_id)):
        print(f"Carrying on with {batch.id}", file=sys.stderr)
        return batch
    batch = await client.create(file_id, endpoint)
    print(f"Started {batch.id}", file=sys.stderr)
    return batch
