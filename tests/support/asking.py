"""Asks each question both streamed and not, and checks the shape of what comes back."""

import json
from dataclasses import dataclass, field

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Choice:
    text: str = ""
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)  # name, arguments
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[str, list] = field(default_factory=dict, compare=False)

    def add(self, part):
        """Take a whole choice, or a chunk's part of one. Returns the new text."""
        assert self.finish_reason is None, "nothing may follow a finish"
        message = part.get("message") or part.get("delta") or {"content": part.get("text")}
        self.text += (text := message.get("content") or "")
        self.reasoning += message.get("reasoning", "")
        self.token_ids += part.get("token_ids", [])
        self.finish_reason, self.stop_reason = part["finish_reason"], part.get("stop_reason")
        for name, values in (part["logprobs"] or {}).items():
            self.logprobs.setdefault(name, []).extend(values)
        for call in message.get("tool_calls", []):
            if call.get("index", len(self.calls)) == len(self.calls):
                assert (bool(call["id"]), call["type"]) == (True, "function")
                self.calls.append([call["function"]["name"], call["function"]["arguments"]])
            else:
                assert (call.keys(), call["function"].keys()) == (
                    {"index", "function"},
                    {"arguments"},
                )
                self.calls[call["index"]][1] += call["function"]["arguments"]
        return text


@dataclass
class Answer:
    choices: list[Choice]
    usage: dict
    payloads: list[dict] = field(compare=False)
    deltas: list[str] = field(compare=False)
    cached_tokens: int = field(init=False, compare=False)

    def __post_init__(self):
        self.usage = dict(self.usage)
        self.cached_tokens = self.usage.pop("prompt_tokens_details")["cached_tokens"]

    @property
    def only(self):
        [choice] = self.choices
        return choice


def route_and_body(options):
    """A completion if there is a prompt, and otherwise a chat. Greedy, unless told otherwise."""
    if "prompt" in options:
        return COMPLETIONS, {"temperature": 0, **options}
    return CHAT, {"temperature": 0, "messages": HELLO, **options}


def ask(server, **options):
    whole, streamed = ask_whole(server, **options), ask_streamed(server, **options)
    assert streamed == whole
    logprobs = [leaves([choice.logprobs for choice in a.choices]) for a in (whole, streamed)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    return streamed


def ask_whole(server, **options):
    path, body = route_and_body(options)
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    reply = json.loads(response.content.decode(), parse_constant=pytest.fail)
    _validate(ChatCompletion if path == CHAT else Completion, reply)
    assert [choice["index"] for choice in reply["choices"]] == list(range(len(reply["choices"])))
    choices = [Choice() for _ in reply["choices"]]
    return Answer(
        choices, reply["usage"], [reply], list(map(Choice.add, choices, reply["choices"]))
    )


def ask_streamed(server, **options):
    path, body = route_and_body(options)
    with server.stream(path, {"stream_options": {"include_usage": True}, **body}) as events:
        *chunks, usage, done = events
    assert (usage["choices"], done) == ([], "[DONE]")
    assert len({chunk["id"] for chunk in [*chunks, usage]}) == 1
    for chunk in [*chunks, usage]:
        _validate(ChatCompletionChunk if path == CHAT else Completion, chunk)
    choices, deltas = {}, []
    for chunk in chunks:
        assert chunk["choices"]
        for part in chunk["choices"]:
            if path == CHAT:
                assert ("role" in part["delta"]) == (part["index"] not in choices)
            deltas.append(choices.setdefault(part["index"], Choice()).add(part))
    assert all(choice.finish_reason for choice in choices.values())
    return Answer([choices[index] for index in range(len(choices))], usage["usage"], chunks, deltas)


def refusal(server, status=400, **options):
    """The error that both modes give, before any stream starts."""
    path, body = route_and_body(options)
    errors = []
    for stream in (False, True):
        response = server.http.post(path, json={**body, "stream": stream})
        assert response.status_code == status, response.text
        errors.append(response.json()["error"])
    assert errors[0] == errors[1]
    assert errors[0].keys() == {"message", "type", "param", "code"}
    return errors[0]


def refused_field(server, **options):
    error = refusal(server, **options)
    assert error["param"] in error["message"]
    return error["param"]


def _validate(model, payload):
    if model is Completion:
        # OpenAI sends these nulls too, though its SDK's types forbid them.
        payload = json.loads(json.dumps(payload))
        for choice in payload["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
                logprobs["token_logprobs"][0], logprobs["top_logprobs"][0] = 0, {}
    model.model_validate(payload)


def leaves(value):
    if isinstance(value, dict):
        value = [[name, item] for name, item in value.items()]
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]
