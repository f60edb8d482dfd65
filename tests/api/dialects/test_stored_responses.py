"""Responses after their request: continued, fetched, run in the background, and forgotten."""

import itertools
import time

import openai
import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.dialects import RESPONSES, openai_client
from tests.support.in_process import InProcessServer
from tests.support.server import wait_for

ENDLESS = 30_000
STORE_BYTES = 1_000_000


@pytest.fixture(scope="module")
def keyed():
    flags = ["--api-key", "ours", "theirs", "--max-idempotency-bytes", str(STORE_BYTES)]
    flags += ["--step-seconds", "0.002", "--prefill-tokens-per-second", "1e9"]
    with InProcessServer("m", *flags, engine=SIMULATED) as server:
        server.http.headers["authorization"] = "Bearer ours"
        yield server.wait_until_ready()


@pytest.fixture
def responses(keyed):
    with openai_client(keyed, "ours") as client:
        yield client.responses


def create(responses, text, tokens=5, **options):
    return responses.create(model="m", input=text, max_output_tokens=tokens, **options)


def running(server):
    return server.http.get("/status").json()["models"][0]["interactive"]["started"]


def is_gone(responses, response_id):
    try:
        responses.retrieve(response_id)
    except openai.NotFoundError as error:
        return response_id in error.message
    return False


def test_a_conversation_goes_on_without_old_instructions_or_old_responses(responses):
    first = create(responses, "one", instructions="old")
    second = create(responses, "two", previous_response_id=first.id)
    assert responses.retrieve(second.id) == second
    responses.delete(first.id)
    assert is_gone(responses, first.id)
    third = create(responses, "three", previous_response_id=second.id, instructions="new")
    prompt = f"new\none\n{first.output_text}\ntwo\n{second.output_text}\nthree"
    assert third.output_text == answer_to(prompt, 5)


def test_an_item_can_be_given_by_its_id(responses):
    first = create(responses, "one")
    items = [
        {"type": "item_reference", "id": first.output[0].id},
        {"role": "user", "content": "two"},
    ]
    assert create(responses, items).output_text == answer_to(f"{first.output_text}\ntwo", 5)


def test_a_key_sees_only_its_own(keyed, responses):
    ours = create(responses, "one")
    with openai_client(keyed, "theirs") as client:
        theirs = client.responses
        for attempt in (
            theirs.retrieve,
            theirs.cancel,
            theirs.delete,
            lambda id: create(theirs, "two", previous_response_id=id),
            lambda _: create(theirs, [{"type": "item_reference", "id": ours.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt(ours.id)
    assert responses.retrieve(ours.id) == ours


def test_nothing_is_kept_with_store_false(responses):
    assert is_gone(responses, create(responses, "one", store=False).id)


def test_the_least_recently_used_goes_first_and_an_unread_one_stays(responses):
    unread = create(responses, "unread", background=True)
    old, used = create(responses, "old"), create(responses, "used")
    for _ in range(STORE_BYTES // 30_000 + 1):
        create(responses, "x" * 30_000, tokens=1)
        responses.retrieve(used.id)
    assert is_gone(responses, old.id)
    with pytest.raises(openai.NotFoundError) as refusal:
        create(responses, "more", previous_response_id=old.id)
    assert refusal.value.param == "previous_response_id"
    assert responses.retrieve(unread.id).output_text == answer_to("unread", 5)


def test_a_store_full_of_unread_responses_refuses_more(launch):
    server = launch("echo", "--max-idempotency-bytes", "100000").wait_until_ready()
    body = {"input": "x" * 60_000, "max_output_tokens": 1}
    first, second = (server.http.post(RESPONSES, json={**body, "background": True}) for _ in "12")
    assert (first.status_code, second.status_code) == (200, 429)
    assert "`store: false`" in second.json()["error"]["message"]
    assert server.http.post(RESPONSES, json={**body, "store": False}).status_code == 200


def test_a_bad_background_request_is_refused_at_once(responses):
    with pytest.raises(openai.BadRequestError, match="context"):
        create(responses, "x" * 40_000, background=True)


def test_cancel_stops_the_work_and_keeps_the_text(keyed, responses):
    begun = create(responses, "abc", ENDLESS, background=True)
    wait_for(lambda: responses.retrieve(begun.id).output_text)
    with pytest.raises(openai.BadRequestError, match="in progress"):
        create(responses, "more", previous_response_id=begun.id)
    cancelled = responses.cancel(begun.id)
    assert cancelled.status == "cancelled"
    assert cancelled.output_text == answer_to("abc", cancelled.usage.output_tokens)
    wait_for(lambda: not running(keyed), 10)
    assert responses.cancel(begun.id) == responses.retrieve(begun.id) == cancelled


def test_delete_stops_the_work(keyed, responses):
    begun = create(responses, "abc", ENDLESS, background=True)
    assert running(keyed) == 1
    responses.delete(begun.id)
    wait_for(lambda: not running(keyed), 10)


def test_a_client_that_leaves_stops_a_response_in_the_foreground(keyed, responses):
    with create(responses, "abc", ENDLESS, stream=True) as stream:
        response_id = next(stream).response.id
    wait_for(lambda: not running(keyed), 10)
    assert responses.retrieve(response_id).status == "cancelled"


def test_a_background_stream_goes_on_after_any_event(keyed):
    body = {"input": "abc", "max_output_tokens": 200, "background": True}
    with keyed.named_events(RESPONSES, body) as stream:
        first = list(itertools.islice(stream, 7))
    path = f"{RESPONSES}/{first[0]['response']['id']}"

    def after(number):
        with keyed.named_events(path, params={"stream": True, "starting_after": number}) as stream:
            return list(stream)

    events = first + after(6)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event.get("delta", "") for event in events) == answer_to("abc", 200)
    for number in (-1, 0, 3, len(events) - 2, len(events) - 1):
        assert after(number) == events[number + 1 :]
    too_far = keyed.http.get(path, params={"stream": True, "starting_after": len(events)})
    assert too_far.json()["error"]["param"] == "starting_after"


def test_the_sdk_picks_up_a_stream_and_sees_it_cancelled(responses):
    with create(responses, "abc", ENDLESS, background=True, stream=True) as stream:
        response_id = next(stream).response.id
    with responses.stream(response_id=response_id, starting_after=3) as stream:
        assert next(iter(stream)).sequence_number == 4
        responses.cancel(response_id)
        *_, last = stream
    assert last.response.status == "cancelled"


def test_only_a_background_stream_can_be_streamed_again(responses):
    with pytest.raises(openai.BadRequestError, match="`background` and `stream`"):
        responses.retrieve(create(responses, "abc").id, stream=True)


def test_a_retry_with_its_idempotency_key_gets_the_same_response(responses):
    for key, options in enumerate([{}, {"background": True}]):
        headers = {"Idempotency-Key": str(key)}
        first, again = (create(responses, "a", extra_headers=headers, **options) for _ in "12")
        assert first.id == again.id == responses.retrieve(first.id).id


def test_a_background_stream_is_replayed_by_its_key_unless_it_failed(echo):
    def streamed(text):
        body = {"input": text, "max_output_tokens": 6, "background": True}
        with echo.named_events(RESPONSES, body, headers={"Idempotency-Key": text}) as stream:
            return list(stream)[-1]["response"]

    assert streamed("stream again") == streamed("stream again")
    first, again = streamed("give up"), streamed("give up")
    assert first["status"] == "failed"
    assert first["id"] != again["id"]


def test_what_can_never_fit_is_refused_and_an_output_that_does_not_says_so(launch):
    flags = "--max-idempotency-bytes", "10000", "--step-seconds", "0"
    http = launch("echo", *flags).wait_until_ready().http
    body = {"input": "x", "max_output_tokens": 9000, "background": True}
    assert http.post(RESPONSES, json={**body, "instructions": "x" * 9000}).status_code == 413
    path = f"{RESPONSES}/{http.post(RESPONSES, json=body).json()['id']}"
    wait_for(lambda: http.get(path).json()["status"] != "in_progress")
    assert "no room" in http.get(path).json()["error"]["message"]


def test_input_items_are_the_whole_conversation_in_pages(responses):
    first = create(responses, "one")
    second = create(responses, [{"role": "user", "content": "two"}], previous_response_id=first.id)
    items = list(responses.input_items.list(second.id, order="asc", limit=2))
    said = [(item.role, item.content[0].text) for item in items]
    assert said == [("user", "one"), ("assistant", first.output_text), ("user", "two")]
    assert list(responses.input_items.list(second.id, limit=1)) == items[::-1]
    with pytest.raises(openai.BadRequestError, match="`after`"):
        responses.input_items.list(second.id, after="msg_unknown")


def test_a_chain_takes_room_in_step_with_its_length_until_its_last_turn_goes(launch):
    server = launch(
        "m", "--step-seconds", "0", "--prefill-tokens-per-second", "1e9", engine=SIMULATED
    )
    with openai_client(server) as client:
        chain, sizes = [None], []
        for turn in range(40):
            text = f"turn {turn:02} " * 50
            chain.append(create(client.responses, text, previous_response_id=chain[-1]).id)
            sizes.append(len(server.stored_bytes()))
        assert sizes[39] < 2.1 * sizes[19]
        for response_id in chain[1:-1]:
            client.responses.delete(response_id)
        assert b"turn 00" in server.stored_bytes()
        assert len(list(client.responses.input_items.list(chain[-1]))) == 79
        client.responses.delete(chain[-1])
    assert server.stored_bytes() == b""


def test_a_response_expires_and_its_answer_for_a_retry_does_so_sooner(launch):
    server = launch("echo", "--stored-response-days", "0.00005", "--idempotency-timeout", "0.1")
    body, headers = {"input": "abc", "max_output_tokens": 3}, {"Idempotency-Key": "k"}

    def answer():
        return server.http.post(RESPONSES, json=body, headers=headers).json()["id"]

    first = answer()
    wait_for(lambda: answer() != first or time.sleep(0.2))
    assert server.http.get(f"{RESPONSES}/{first}").is_success
    wait_for(lambda: not server.stored_bytes())
    assert server.http.get(f"{RESPONSES}/{first}").status_code == 404


def test_an_admin_can_delete_any_response_but_not_read_it(launch):
    server = launch("echo", "--api-key", "user", "--admin-key", "admin")
    with openai_client(server, "user") as user, openai_client(server, "admin") as admin:
        stored = user.responses.create(model="echo", input="abc", max_output_tokens=1)
        assert is_gone(admin.responses, stored.id)
        admin.responses.delete(stored.id)
        assert is_gone(user.responses, stored.id)
