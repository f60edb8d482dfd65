"""The Batch API, as OpenAI's client uses it."""

import openai
import pytest
from openai.types import Batch, FileObject
from openai.types.chat import ChatCompletion

from bench.servers import SIMULATED
from tests.support.asking import CHAT, HELLO, ask_whole
from tests.support.batches import Batches, assert_each_is_answered_once, jsonl, row, text_of
from tests.support.readings import reading
from tests.support.server import Server, wait_for
from tests.support.smollm import MODEL

QUICK = ("--step-seconds", "0.001")
ENDLESS = 30_000


@pytest.fixture(scope="module")
def simulated():
    with Server("sim", *QUICK, "--max-num-seqs", "8", engine=SIMULATED) as server:
        yield server.wait_until_ready()


@pytest.fixture
def api(simulated):
    return Batches(simulated)


def test_a_real_engine_answers_rows_as_it_answers_live_requests(server):
    api = Batches(server)
    bodies = {
        topic: {"model": MODEL, "messages": [{"role": "user", "content": f"Describe {topic}."}]}
        | {"max_tokens": 8, "temperature": 0}
        for topic in ("a river", "a mill", "a café")
    }
    bodies["a river"] |= {"n": 2, "temperature": 1, "seed": 1}
    bodies["a mill"] |= {"structured_outputs": {"choice": ["old", "new"]}}
    rows = [{"custom_id": n, "method": "POST", "url": CHAT, "body": b} for n, b in bodies.items()]
    file = api.upload([*rows, row("too long", prompt=[5] * 9000)])
    created = api.create(file.id, CHAT, metadata={"team": "ré"})
    assert (created.status, created.request_counts.total) == ("validating", 4)

    batch = api.end(created)
    FileObject.model_validate(file.to_dict())
    Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.metadata) == ("completed", {"team": "ré"})
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at == batch.created_at + 86_400
    replies = {
        line["custom_id"]: ChatCompletion.model_validate(line["response"]["body"])
        for line in api.lines(batch.output_file_id)
    }
    for name, body in bodies.items():
        texts = [choice.message.content for choice in replies[name].choices]
        assert texts == [choice.text for choice in ask_whole(server, **body).choices]
        assert replies[name].service_tier == "flex"
    assert batch.usage.input_tokens == sum(r.usage.prompt_tokens for r in replies.values())
    assert batch.usage.output_tokens == sum(r.usage.completion_tokens for r in replies.values())
    [failed] = api.lines(batch.error_file_id)
    assert failed["response"]["status_code"] == 400
    assert failed["error"]["code"] == "context_length_exceeded"


def test_a_row_that_is_refused_fails_alone(api):
    refused = {
        "invalid_request": row("stream", stream=True),
        "model_not_found": row("model", model="other"),
        "route_not_found": row("url", url="/admin/restart"),
        "unsupported_option": row("deadline", queue_timeout=1),
    }
    good = [row(number) for number in range(3)]
    batch = api.run([good[0], *refused.values(), *good[1:]])
    assert_each_is_answered_once(good, api.lines(batch.output_file_id))
    errors = {e["error"]["code"]: e["custom_id"] for e in api.lines(batch.error_file_id)}
    assert errors == {code: one["custom_id"] for code, one in refused.items()}


def test_a_bad_line_fails_the_batch_before_any_work(api, simulated):
    before = reading(simulated, "vllm:prompt_tokens_total")
    batch = api.run(jsonl([row(1), row(2)]) + b'\n{"custom_id": \n' + jsonl([row(1)]))
    assert (batch.status, batch.output_file_id, bool(batch.failed_at)) == ("failed", None, True)
    problems = [(error.line, error.code) for error in batch.errors.data]
    assert problems == [(4, "invalid_json_line"), (5, "duplicate_custom_id")]
    assert reading(simulated, "vllm:prompt_tokens_total") == before


def test_results_can_be_followed_and_outlast_a_cancel(api, simulated):
    quick, slow = [row(n) for n in range(5)], [row(n, ENDLESS) for n in range(5, 700)]
    batch = api.completed(api.start(quick + slow), 5)
    assert batch.status == "in_progress"
    assert_each_is_answered_once(quick, so_far := api.lines(batch.output_file_id))
    for file_id in (batch.input_file_id, batch.output_file_id):
        with pytest.raises(openai.ConflictError, match=f"using this file: {batch.id}"):
            api.sdk.files.delete(file_id)

    assert api.sdk.batches.cancel(batch.id).status == "cancelling"
    batch = api.end(batch)
    assert (batch.status, api.sdk.batches.cancel(batch.id).status) == ("cancelled", "cancelled")
    assert api.lines(batch.output_file_id) == so_far
    errors = [(e["custom_id"], e["error"]["code"]) for e in api.lines(batch.error_file_id)]
    assert errors == [(one["custom_id"], "batch_cancelled") for one in slow]
    wait_for(lambda: reading(simulated, "vllm:num_requests_running") == 0)


def test_rows_that_outlast_the_window_expire(api):
    batch = api.run([row("quick"), row("slow", ENDLESS)], completion_window="4s")
    assert (batch.status, batch.expired_at >= batch.expires_at) == ("expired", True)
    assert [line["custom_id"] for line in api.lines(batch.output_file_id)] == ["quick"]
    assert [e["error"]["code"] for e in api.lines(batch.error_file_id)] == ["batch_expired"]
    with pytest.raises(openai.ConflictError, match="is expired"):
        api.sdk.batches.cancel(batch.id)


def test_a_small_batch_does_not_wait_for_a_large_one_with_longer_rows(api):
    large = api.completed(api.start([row(n, 300) for n in range(2000)]), 1)
    assert api.run([row(n, 10) for n in range(100)]).request_counts.completed == 100
    assert api.sdk.batches.cancel(large.id).request_counts.completed < 200
    api.end(large)


def test_batches_are_listed_newest_first_in_pages(api):
    file = api.upload([row(1)])
    ids = [api.end(api.create(file.id)).id for _ in range(5)]
    page = api.sdk.batches.list(limit=2)
    assert (len(page.data), page.has_more) == (2, True)
    assert [batch.id for batch in page][:5] == ids[::-1]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        ({"completion_window": "soon"}, "completion_window"),
        ({"completion_window": "366d"}, "completion_window"),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 0}}, "output_expires_after"),
    ],
)
def test_a_bad_creation_names_its_field(api, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.start([row(1)], **options)
    assert refusal.value.param == param


def test_rows_wait_for_a_model_that_loads_and_for_one_that_dies(launch, tmp_path):
    server = launch("echo", "--gate", str(tmp_path / "gate"), "--resume-timeout", "0")
    api = Batches(server.wait_until_listening())
    batch = api.start([row("a", 5), row("b", 7), row("c", 2000)])
    api.until(batch, lambda now: now.status == "in_progress")
    (tmp_path / "gate").touch()
    api.completed(batch, 2)
    server.worker.kill()
    batch = api.end(batch)
    texts = {line["custom_id"]: text_of(line) for line in api.lines(batch.output_file_id)}
    assert texts == {"a": "row a", "b": "row bro", "c": "row c" * 400}


def test_a_row_refused_for_load_runs_later_unless_it_can_never_fit(launch):
    flags = ("--max-num-seqs", "4", "--max-num-queued-reqs", "0")
    server = launch("sim", *QUICK, *flags, engine=SIMULATED).wait_until_ready()
    api, rows = Batches(server), [row(number) for number in range(30)]
    batch = api.run([row("wide", n=5), *rows])
    assert_each_is_answered_once(rows, api.lines(batch.output_file_id))
    assert reading(server, "vllm:admission_rejections_total") > 0
    [wide] = api.lines(batch.error_file_id)
    assert "5 sequences, and the queue holds 4" in wide["error"]["message"]


def test_a_key_has_its_own_batches_and_they_leave_it_room_to_chat(launch, tmp_path):
    (config := tmp_path / "a.toml").write_text(
        'keys = [{ name = "a", key = "a", max-concurrent-requests = 4 },\n'
        '        { name = "b", key = "b" }, { name = "c", key = "c", admin = true }]'
    )
    server = launch("sim", *QUICK, "--config", str(config), engine=SIMULATED).wait_until_ready()
    own, other = Batches(server, "a"), Batches(server, "b")
    batch = own.completed(own.start([row(0), *(row(n, ENDLESS) for n in range(1, 9))]), 1)
    assert own.sdk.chat.completions.create(model="sim", messages=HELLO, max_tokens=1).choices

    for api in (other, Batches(server, "c")):
        files, batches = api.sdk.files, api.sdk.batches
        assert (files.list().data, batches.list().data) == ([], [])
        attempts = [(batches.retrieve, batch.id)]
        for file_id in (batch.input_file_id, batch.output_file_id):
            attempts += [(call, file_id) for call in (files.retrieve, files.content, api.create)]
        if api is other:
            attempts += [(batches.cancel, batch.id), (files.delete, batch.input_file_id)]
        for call, object_id in attempts:
            with pytest.raises(openai.NotFoundError):
                call(object_id)
    assert batches.cancel(batch.id).status in ("cancelling", "cancelled")


def limited(launch, tmp_path, limit):
    (config := tmp_path / "a.toml").write_text(f'keys = [{{ name = "a", key = "a", {limit} }}]')
    server = launch("sim", *QUICK, "--config", str(config), engine=SIMULATED)
    return Batches(server.wait_until_ready(), "a")


def test_batches_take_turns_at_a_keys_only_place(launch, tmp_path):
    api = limited(launch, tmp_path, "max-concurrent-requests = 1")
    first = api.completed(api.start([row(n, 20) for n in range(3000)]), 1)
    api.run([row(n, 20) for n in range(20)])
    assert api.sdk.batches.retrieve(first.id).request_counts.completed < 200


def test_a_batch_does_not_run_its_key_out_of_tokens(launch, tmp_path):
    api = limited(launch, tmp_path, "tokens-per-minute = 6000")
    api.completed(api.start([row(n, 300) for n in range(200)]), 8)
    reply = api.sdk.chat.completions.with_raw_response.create(
        model="sim", messages=HELLO, max_tokens=1
    )
    assert int(reply.headers["x-ratelimit-remaining-tokens"]) > 2000


def test_a_batch_says_when_its_model_is_down(launch, tmp_path):
    (broken := tmp_path / "broken").touch()
    (config := tmp_path / "a.toml").write_text(
        f'models = [{{ model = "up" }}, {{ model = "down", fail-if = "{broken}" }}]'
    )
    server = launch("--config", str(config)).wait_until_ready()
    api = Batches(server)
    batch = api.until(api.start([row("a", model="down")]), lambda now: now.errors)
    assert batch.errors.data[0].code == "engine_lost"
    broken.unlink()
    assert server.http.post("/admin/restart?model=down").status_code == 200
    assert api.end(batch).request_counts.completed == 1
