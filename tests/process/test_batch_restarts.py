"""Every row has exactly one result, whenever the server is killed."""

import contextlib
import itertools
import random
import sqlite3
import time

import openai
import psutil
import pytest

from bench.servers import SIMULATED
from tests.support.batches import ENDED, Batches, assert_each_is_answered_once, row
from tests.support.readings import reading
from tests.support.reloading import in_front
from tests.support.server import Server, wait_for

QUICK = ("--step-seconds", "0.001", "--prefill-tokens-per-second", "1e9")


@pytest.fixture
def serve(tmp_path):
    def start(*flags, model="sim", **options):
        state = ("--state-dir", str(tmp_path))
        return Server(model, *QUICK, *state, *flags, engine=SIMULATED, **options)

    return start


def kill_all(server):
    supervisor = psutil.Process(server.process.pid)
    for process in (supervisor, *supervisor.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    server.process.wait()


def carry_on(api, rows):
    """As a client that has lost its place, and that starts nothing twice."""
    if batches := api.sdk.batches.list().data:
        return batches[0]
    files = api.sdk.files.list().data
    return api.create(files[0].id if files else api.upload(rows).id)


def check_the_end(api, batch, rows, seen, shelf):
    output, errors = api.lines(batch.output_file_id), api.lines(batch.error_file_id)
    assert sorted(r["custom_id"] for r in output + errors) == sorted(r["custom_id"] for r in rows)
    answered = {line["custom_id"] for line in output}
    assert_each_is_answered_once([one for one in rows if one["custom_id"] in answered], output)
    assert output[: len(seen)] == seen  # a second run of a row would have a later `created`
    counts = batch.request_counts
    assert (counts.completed, counts.failed) == (len(output), len(errors))
    tokens = sum(line["response"]["body"]["usage"]["total_tokens"] for line in output)
    assert batch.usage.total_tokens == tokens
    on_disk = {path.name: path.stat().st_size for path in shelf.iterdir()}
    assert on_disk == {file.id: file.bytes for file in api.sdk.files.list()}
    return errors


def test_kills_at_seeded_moments(serve, tmp_path):
    chance = random.Random(0)
    rows = [row(n, chance.choice([1, 5, 40]), stream=n % 97 == 0) for n in range(12_000)]
    seen, statuses = [], set()
    for seconds in [0, *(chance.uniform(0, 0.7) for _ in range(8))]:
        with serve() as server:
            api = Batches(server.wait_until_ready())
            batch = carry_on(api, rows)
            if seconds:
                time.sleep(seconds)
                batch = api.sdk.batches.retrieve(batch.id)
                earlier, seen = seen, api.lines(batch.output_file_id)
                assert seen[: len(earlier)] == earlier
            statuses.add(batch.status)
            kill_all(server)
    assert statuses >= {"validating", "in_progress"}
    with serve() as server:
        api = Batches(server.wait_until_ready())
        batch = api.end(batch)
        errors = check_the_end(api, batch, rows, seen, tmp_path / "batches/files")
        assert {int(line["custom_id"]) for line in errors} == set(range(0, 12_000, 97))
        assert reading(server, "vllm:request_success_total") <= len(rows) - len(seen)


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_a_kill_at_each_step_of_each_change_to_the_store(ending, tmp_path):
    shared = "The first and the third row share this, so they have an order file. " * 5
    rows = [row("good", prompt=shared), row("bad", stream=True), row("too", -1, prompt=shared)]
    rows += [row("slow", 30_000)] * (ending == "cancelled")

    def drive(api):
        batch = carry_on(api, rows)
        if ending == "cancelled" and batch.status not in ENDED:
            api.sdk.batches.cancel(api.completed(batch, 1).id)
        return api.end(batch)

    moments = []
    for moment in itertools.count(1):
        state, note = tmp_path / str(moment), tmp_path / f"moment {moment}"
        flags = ("sim", *QUICK, "--state-dir", str(state))
        dying = f"from tests.support.dying import die_at; die_at({moment}, {str(note)!r})"
        with Server(*flags, engine=SIMULATED, **in_front(dying, tmp_path)) as server:
            with contextlib.suppress(openai.APIConnectionError):
                drive(Batches(server.wait_until_ready()))
                break
            moments.append(note.read_text())
        with Server(*flags, engine=SIMULATED) as server:
            api = Batches(server.wait_until_listening())
            batch = drive(api)
            assert (batch.status, batch.request_counts.completed) == (ending, 1), moments
            check_the_end(api, batch, rows, [], state / "batches/files")
    assert len(moments) == moment - 1
    assert moments.count("after advance") >= 3
    assert {"in a write", "before add_file", "after _put_batch", "after add_results"} <= {*moments}


def test_shuffled_questions_read_each_document_once_on_one_replica_and_through_kills(
    serve, tmp_path
):
    chance = random.Random(0)
    documents = ["".join(chance.choices("abcdefgh ", k=2000)) for _ in range(60)]
    rows = [row(f"{d} {q}", prompt=f"{documents[d]} {q}?") for d in range(60) for q in range(10)]
    chance.shuffle(rows)
    flags = ("--replicas", "2", "--cache-tokens", "12000", "--prefill-tokens-per-second", "3e4")
    with serve(*flags) as server:
        api = Batches(server.wait_until_ready())
        whole = api.run(rows)
        computed = whole.usage.input_tokens - whole.usage.input_tokens_details.cached_tokens
        assert computed < 1.2 * 60 * 2000
        for file_id in (whole.input_file_id, whole.output_file_id):
            api.sdk.files.delete(file_id)
        batch = api.completed(api.start(rows), 1)
        kill_all(server)
    with serve(*flags) as server:
        api = Batches(server.wait_until_ready())
        seen = api.lines(api.completed(batch, 200).output_file_id)
        assert len(seen) < len(rows)
        kill_all(server)
    with serve(*flags) as server:
        api = Batches(server.wait_until_ready())
        assert not check_the_end(api, api.end(batch), rows, seen, tmp_path / "batches/files")
        cancelled = api.end(api.sdk.batches.cancel(api.completed(api.start(rows), 1).id))
        assert check_the_end(api, cancelled, rows, [], tmp_path / "batches/files")


def test_sigterm_fails_no_row_and_repeats_none_that_ended(serve):
    rows = [row(number, 2) for number in range(8000)]
    with serve() as server:
        api = Batches(server.wait_until_ready())
        batch = api.completed(api.start(rows), 1)
        time.sleep(0.1)  # so that many rows have ended since the last commit
        ended = reading(server, "vllm:request_success_total")
    with serve() as server:
        api = Batches(server.wait_until_ready())
        assert_each_is_answered_once(rows, api.lines(api.end(batch).output_file_id))
        assert 0 < reading(server, "vllm:request_success_total") <= len(rows) - ended


def test_rows_that_name_no_model_keep_theirs_when_another_comes_first(serve):
    with serve("--served-model-name", "a", "b") as server:
        batch = Batches(server.wait_until_listening()).start([row(1, 1000)])
        kill_all(server)
    with serve("--served-model-name", "b", "a") as server:
        api = Batches(server.wait_until_listening())
        assert api.lines(api.end(batch).output_file_id)[0]["response"]["body"]["model"] == "a"


def test_a_batch_waits_for_a_server_with_its_model_and_its_key(serve):
    rows = [row(number, 1000, model="sim") for number in range(3)]
    with serve("--api-key", "one", "two") as server:
        batch = Batches(server.wait_until_listening(), "one").start(rows)
        kill_all(server)
    with serve("--api-key", "one", model="other") as server:
        waiting = Batches(server.wait_until_ready(), "one").until(batch, lambda now: now.errors)
        assert "its models: sim" in waiting.errors.data[0].message
    with serve("--api-key", "two", "one") as server:
        assert not Batches(server.wait_until_ready(), "two").sdk.batches.list().data
        api = Batches(server, "one")
        assert_each_is_answered_once(rows, api.lines(api.end(batch).output_file_id))


@pytest.mark.parametrize("file", ["input_file_id", "output_file_id"])
def test_a_file_that_was_cut_short_on_disk_fails_its_batch(serve, tmp_path, file):
    with serve() as server:
        api = Batches(server.wait_until_ready())
        batch = api.completed(api.start([row(1), row(2, 3000)]), 1)
    (tmp_path / "batches/files" / getattr(batch, file)).write_bytes(b"{")
    with serve() as server:
        batch = Batches(server.wait_until_listening()).end(batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_damaged")


def test_only_a_server_that_uses_batches_holds_the_folder(serve):
    with serve() as first, serve() as second:
        first.wait_until_ready()
        Batches(second.wait_until_ready()).run([row(1)])
        with pytest.raises(openai.InternalServerError, match=r"503.*Another server holds"):
            Batches(first).sdk.files.list()
        with serve() as third:
            assert "Use another --state-dir" in third.fatal_error()
        second.process.terminate()
        assert second.process.wait(20) == 0
        with serve() as fourth:  # it finds no work in the store, and lets it go
            fourth.wait_until_ready()
            assert len(Batches(first).sdk.batches.list().data) == 1


def test_a_server_that_chose_no_folder_starts_beside_one_that_holds_it(tmp_path):
    def start():
        return Server("echo", state_dir=None, env={"XDG_STATE_HOME": str(tmp_path)})

    with start() as holder:
        Batches(holder.wait_until_listening()).upload(b"x")
        with start() as other:
            assert other.wait_until_ready().http.get("/health").status_code == 200
            other.wait_for_log("No files or batches can be served")


def test_a_newer_format_is_refused_untouched(serve, tmp_path):
    with serve() as server:
        Batches(server.wait_until_listening()).upload(b"x")
        wait_for(lambda: server.workers)
        with contextlib.closing(sqlite3.connect(tmp_path / "batches/store.sqlite")) as database:
            database.execute("PRAGMA user_version = 99")
        kill_all(server)
    (tmp_path / "batches/files/file-of-a-new-kind").write_text("x")
    stored = [*tmp_path.glob("batches/files/*"), *tmp_path.glob("batches/*.sqlite")]
    stored += tmp_path.glob("batches/*-wal")
    before = [path.read_bytes() for path in stored]
    with serve() as server:
        assert "format 99, and this Headrace reads up to 2" in server.fatal_error()
    assert [path.read_bytes() for path in stored] == before
