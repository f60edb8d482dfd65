"""What the ledger counts, and OpenAI's routes that report it."""

import time

import openai
import pytest

from tests.support.asking import CHAT, COMPLETIONS, HELLO, ask_streamed, ask_whole, refusal
from tests.support.batches import Batches, row
from tests.support.dialects import MESSAGES, RESPONSES, message, respond
from tests.support.readings import reading
from tests.support.reloading import bearer
from tests.support.server import wait_for
from tests.support.usage import add_key, become_admin, complete, requests_by, sum_of, used

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}
REPORT = "/v1/organization/usage/completions"


@pytest.fixture
def server(launch):
    return launch("echo")


def test_each_route_counts_what_its_client_is_told(server):
    options = {"prompt": ["abc", "defgh"], "n": 3, "max_tokens": 9, "stop": "g"}
    told = [ask_whole(server, **options).payloads[0]["usage"]]
    assert ask_streamed(server, **options).usage["total_tokens"] == told[0]["total_tokens"]
    assert used(server) == sum_of(told * 2) == (2, 16, 0, 78)
    respond(server, input="abcd", max_output_tokens=5)  # whole, and streamed
    message(server, "abcd", 5)
    server.http.post("/generate", json={"prompt_token_ids": [5] * 4, "max_tokens": 5})
    server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 5, "service_tier": "flex"})
    server.http.post("/tokenize", json={"prompt": "abc"}).raise_for_status()
    assert used(server) == (8, 16 + 25, 0, 78 + 30)
    assert requests_by(server, "service_tier") == {"default": 7, "flex": 1}
    assert reading(server, "vllm:request_max_num_generation_tokens_sum") == 2 * (9 + 4) + 30


def test_refusals_and_failures_count_nothing(launch):
    server = launch("echo", "--max-prompt-tokens", "20")
    refusal(server, prompt=["abc", "a" * 21])
    refusal(server, 404, prompt="abc", model="other")
    refusal(server, prompt="abc", temperature=-1)
    for body in ({"prompt": "never scheduled", "queue_timeout": 0.05}, {"prompt": "fault in add"}):
        for headers in ({}, {"idempotency-key": body["prompt"]}):
            assert server.http.post(COMPLETIONS, json=body, headers=headers).status_code >= 429
    assert used(server) == (0, 0, 0, 0)


def test_a_retry_is_not_counted_again(server):
    for stream in (False, True) * 2:
        body = {"prompt": "abc", "max_tokens": 7, "stream": stream}
        server.http.post(COMPLETIONS, json=body, headers={"idempotency-key": str(stream)})
    assert used(server) == (2, 6, 0, 14)


def test_a_cancelled_request_counts_what_was_made_for_it(server):
    background = {"input": "abc", "max_output_tokens": 900_000, "background": True}
    response = server.http.post(RESPONSES, json=background).json()
    with server.stream(COMPLETIONS, ENDLESS), server.send_raw(COMPLETIONS, ENDLESS):
        wait_for(lambda: reading(server, "vllm:time_to_first_token_seconds_count") == 3)
        wait_for(lambda: used(server)[0] == 2)  # streams count as they go
    server.http.post(f"{RESPONSES}/{response['id']}/cancel")
    wait_for(lambda: not reading(server, "headrace_key_open_requests"))
    assert used(server) == (3, 9, 0, reading(server, "vllm:generation_tokens_total"))


def test_a_batch_counts_its_usage_and_a_model_has_one_name(launch):
    server = launch("echo", "--served-model-name", "first", "second")
    batch = Batches(server).run([row(1), row(2, model="second"), row(3, temperature=-1)])
    chat = {"model": "second", "messages": HELLO, "max_tokens": 1}
    server.http.post(MESSAGES, json=chat).raise_for_status()
    assert used(server, batch=True) == (2, batch.usage.input_tokens, 0, batch.usage.output_tokens)
    assert requests_by(server, "model") == {"first": 3}
    assert requests_by(server, "batch") == {True: 2, False: 1}
    assert reading(server, "headrace_batch_rows_failed_total") == 1


def test_openais_client_reads_it_and_a_key_sees_only_itself(server):
    admin = become_admin(server)
    secrets = {name: add_key(server, name) for name in ("a", "b, c")}
    for name in ("a", "b, c", "b, c"):
        complete(server, secrets[name])

    def report(secret, **query):
        with openai.OpenAI(base_url=f"{server.url}/v1", admin_api_key=secret, api_key="") as client:
            page = client.admin.organization.usage.completions(
                start_time=time.time() - 3600, group_by=["api_key_id", "model"], **query
            )
        type(page).model_validate(page.to_dict())
        return {(r.api_key_id, r.model, r.output_tokens) for b in page.data for r in b.results}

    assert report(admin) == {("a", "echo", 7), ("b, c", "echo", 14)}
    assert report(admin, api_key_ids=["b, c"], bucket_width="1h") == {("b, c", "echo", 14)}
    assert report(secrets["a"]) == {("a", "echo", 7)}
    assert report(secrets["a"], api_key_ids=["b, c"]) == report(admin, models=["' OR 1"]) == set()
    assert used(server, kind="embeddings", headers=bearer(admin)) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("", "start_time"),
        ("start_time=yesterday", "start_time"),
        ("start_time=9&end_time=9", "end_time"),
        ("start_time=9&bucket_width=1m", "bucket_width"),
        ("start_time=9&limit=32", "limit"),
        ("start_time=9&group_by=team", "group_by"),
        ("start_time=9&page=x", "page"),
        ("start_time=9&project_ids[]=x", "project_ids"),
    ],
)
def test_a_wrong_parameter_is_named(echo, query, param):
    reply = echo.http.get(f"{REPORT}?{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
