"""Asks in the Responses and Messages dialects, whole and streamed, through the official SDKs."""

import itertools

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)


def openai_client(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def model_of(server):
    return server.http.get("/v1/models").json()["data"][0]["id"]


def kinds(events):
    """With each run of one kind as one."""
    return [kind for kind, _ in itertools.groupby(event["type"] for event in events)]


def response_events(server, **body):
    with server.named_events(RESPONSES, body) as stream:
        events = list(stream)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        _RESPONSE_EVENT.validate_python(event)
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == _text_of(item)
    return events


def respond(server, **body):
    reply = server.http.post(RESPONSES, json=body)
    assert reply.status_code == 200, reply.text
    whole, streamed = reply.json(), response_events(server, **body)[-1]["response"]
    Response.model_validate(whole)
    assert (said(whole), whole["status"]) == (said(streamed), streamed["status"])
    assert whole["usage"]["total_tokens"] == streamed["usage"]["total_tokens"]
    return whole


def said(response):
    return [(item["type"], _text_of(item)) for item in response["output"]]


def message_events(server, **body):
    with server.named_events(MESSAGES, body) as stream:
        events = [event for event in stream if event["type"] != "ping"]
    for event in events:
        _MESSAGE_EVENT.validate_python(event)
    return events


def message(server, messages, max_tokens, **options):
    """A text stands for one message of the user's."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    reply = server.http.post(
        MESSAGES, json={"messages": messages, "max_tokens": max_tokens, **options}
    )
    assert reply.status_code == 200, reply.text
    whole = Message.model_validate(reply.json())
    needed = {"model": model_of(server), "messages": messages, "max_tokens": max_tokens}
    with (
        anthropic_client(server) as client,
        client.messages.stream(**needed, extra_body=options, timeout=300) as stream,
    ):
        streamed = stream.get_final_message()
    assert _outcome(streamed) == _outcome(whole)
    return whole


def blocks_of(message):
    """Without the ids, which differ each time."""
    fields = {"type", "text", "thinking", "signature", "name", "input"}
    return [block.model_dump(include=fields) for block in message.content]


def _outcome(message):
    usage = message.usage
    tokens = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
    return blocks_of(message), message.stop_reason, message.stop_sequence, tokens


def _text_of(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )
