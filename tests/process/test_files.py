"""The Files API, its limits, and a disk that fills."""

import resource
from urllib.parse import unquote

import openai
import psutil
import pytest

from bench.servers import SIMULATED
from tests.support.batches import Batches, assert_each_is_answered_once, jsonl, row
from tests.support.server import Server, wait_for

FORM = {"content-type": "multipart/form-data; boundary=B"}
FILE_PART = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
PURPOSE_PART = b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    limits = ("--max-file-bytes", "4M", "--max-batch-rows", "3")
    with Server("sim", "--state-dir", str(state), *limits, engine=SIMULATED) as server:
        server.shelf = state / "batches" / "files"
        yield server.wait_until_ready()
        assert "Traceback" not in server.log


@pytest.fixture
def api(shared):
    api = Batches(shared)
    yield api
    for file in api.sdk.files.list(limit=2):  # a page's cursor is deleted before it is used
        assert api.sdk.files.delete(file.id).deleted
    assert not list(shared.shelf.iterdir())


def test_a_file_comes_back_as_it_went_in(api, shared):
    content = bytes(range(256)) * 12_000 + b"\r\n--"
    file = api.upload(content)
    assert (file.bytes, file.expires_at - file.created_at) == (len(content), 30 * 86_400)
    assert api.sdk.files.retrieve(file.id) == file == api.sdk.files.wait_for_processing(file.id)
    assert api.sdk.files.content(file.id).content == content
    for start, status in ((0, 206), (len(content) - 3, 206), (len(content), 416)):
        part = shared.http.get(f"/v1/files/{file.id}/content", headers={"range": f"bytes={start}-"})
        assert (part.status_code, part.content) == (status, content[start:])
    api.sdk.files.delete(file.id)
    with pytest.raises(openai.NotFoundError):
        api.sdk.files.content(file.id)


@pytest.mark.parametrize(
    "name", ["données 数据.jsonl", "../../store.sqlite", "<b>'; DROP TABLE files; --$(id)"]
)
def test_a_name_is_only_text(api, shared, name):
    file = api.upload(b"x", name)
    assert api.sdk.files.list().data[0].filename == name
    assert [path.name for path in shared.shelf.iterdir()] == [file.id]
    disposition = api.sdk.files.content(file.id).response.headers["content-disposition"]
    assert unquote(disposition) == f"attachment; filename*=UTF-8''{name}"
    assert not set(disposition.partition("''")[2]) & set("<'; /")


def test_a_name_that_is_sent_only_in_the_escaped_form(api, shared):
    part = FILE_PART.replace(b'filename="a"', b"filename*=utf-8''caf%C3%A9.jsonl")
    response = shared.http.post(
        "/v1/files", content=PURPOSE_PART + part + b"x\r\n--B--", headers=FORM
    )
    assert response.json()["filename"] == "café.jsonl"


def test_files_are_listed_by_age_and_purpose(api):
    ids = [api.upload([row(1)]).id for _ in range(3)]
    output = api.end(api.create(ids[0])).output_file_id
    assert [file.id for file in api.sdk.files.list(limit=1, order="asc")] == [*ids, output]
    assert [file.id for file in api.sdk.files.list(limit=2, purpose="batch")] == ids[::-1]
    with pytest.raises(openai.BadRequestError, match="results, not requests"):
        api.create(output)


def test_files_expire_but_not_while_a_batch_reads_them(api):
    brief = {"anchor": "created_at", "seconds": 4}
    file = api.upload([row(1, 600)], expires_after=brief)
    batch = api.end(api.create(file.id, output_expires_after=brief))
    assert (batch.status, batch.completed_at > file.expires_at) == ("completed", True)
    wait_for(lambda: not api.sdk.files.list().data)
    assert api.sdk.batches.retrieve(batch.id) == batch


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (FILE_PART + b"x\r\n--B--", 400, "`purpose` must be"),
        (PURPOSE_PART + b"--B--", 400, "has no file"),
        (PURPOSE_PART + FILE_PART + b"x" * 2**21, 400, "cut off"),
        (PURPOSE_PART + FILE_PART + b"x\r\n" + FILE_PART + b"y\r\n--B--", 400, "only one"),
        (FILE_PART.replace(b'; filename="a"', b"") + b"in.jsonl\r\n--B--", 400, "file=@FILE"),
        (b"--B\r\nno header\r\n", 400, "malformed"),
        (PURPOSE_PART + b"x" * 2**17, 413, "Beside `file`"),
        (PURPOSE_PART + FILE_PART + b"x" * (2**22 + 1) + b"\r\n--B--", 413, "--max-file-bytes"),
    ],
    ids=range(8),
)
def test_a_bad_form_is_refused_with_its_cause_and_leaves_nothing(api, shared, body, status, cause):
    response = shared.http.post("/v1/files", content=iter([body]), headers=FORM)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert not list(shared.shelf.iterdir())


def test_a_client_that_leaves_in_mid_upload_leaves_nothing(api, shared):
    api.sdk.files.list()
    with shared.connect() as connection:
        head = b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000000\r\n"
        head += b"Content-Type: multipart/form-data; boundary=B\r\n\r\n"
        connection.sendall(head + FILE_PART + b"x" * 2**21)
        wait_for(lambda: list(shared.shelf.iterdir()))
    wait_for(lambda: not list(shared.shelf.iterdir()))


def test_too_many_rows_fail_with_the_limit(api):
    [error] = api.run([row(number) for number in range(4)]).errors.data
    assert (error.code, error.line) == ("too_many_rows", 4)


def test_at_the_storage_limit_a_batch_waits_for_room_and_can_be_cancelled(launch):
    flags = ("--step-seconds", "0.001", "--max-storage-bytes", "1M")
    api = Batches(launch("sim", *flags, engine=SIMULATED).wait_until_ready())
    ballast, rows = api.upload(b"x" * 800_000), [row(number) for number in range(1000)]
    with pytest.raises(openai.InternalServerError, match=r"507.*--max-storage-bytes"):
        api.upload(b"x" * 300_000)
    batch = api.until(api.start(rows), lambda now: now.errors)
    assert (batch.status, batch.errors.data[0].code) == ("in_progress", "storage_full")
    api.sdk.files.delete(ballast.id)
    batch = api.end(batch)
    assert batch.errors is None
    assert_each_is_answered_once(rows, api.lines(batch.output_file_id))

    second = api.until(api.create(batch.input_file_id), lambda now: now.errors)
    second = api.end(api.sdk.batches.cancel(second.id))
    left = 1000 - len(api.lines(second.output_file_id))
    assert second.status == "cancelled"
    assert f"{left} rows are in neither result file" in second.errors.data[0].message


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
def test_a_disk_that_refuses_writes_loses_nothing(launch):
    server = launch("sim", "--step-seconds", "0.001", engine=SIMULATED).wait_until_ready()
    api, front = Batches(server), server.front
    rows = [row(number) for number in range(5000)]
    file = api.upload(rows)
    # The kernel then cuts a write short and fails the next, as on a full disk.
    _, hard = front.rlimit(resource.RLIMIT_FSIZE)
    front.rlimit(resource.RLIMIT_FSIZE, (1_500_000, hard))
    with pytest.raises(openai.InternalServerError, match=r"507.*disk is full"):
        api.upload(b"x" * 2_000_000)
    batch = api.until(api.create(file.id), lambda now: now.errors)
    assert len(api.lines(batch.output_file_id)) == batch.request_counts.completed < 5000
    assert api.sdk.files.content(file.id).content == jsonl(rows)
    front.rlimit(resource.RLIMIT_FSIZE, (hard, hard))
    assert_each_is_answered_once(rows, api.lines(api.end(batch).output_file_id))
