"""Asks each question both streamed and not, and checks the shape of what comes back."""

from dataclasses import dataclass, field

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


@dataclass
class Answer:
    choices: list[Choice]
    usage: dict
    deltas: list[str] = field(default_factory=list, compare=False)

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
    return streamed


def ask_whole(server, **options):
    path, body = route_and_body(options)
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    reply = response.json()
    (ChatCompletion if path == CHAT else Completion).model_validate(reply)
    assert [choice["index"] for choice in reply["choices"]] == list(range(len(reply["choices"])))
    choices = [
        Choice(
            c["message"]["content"] if path == CHAT else c["text"],
            c["finish_reason"],
            c["stop_reason"],
        )
        for c in reply["choices"]
    ]
    return Answer(choices, reply["usage"])


def ask_streamed(server, **options):
    path, body = route_and_body(options)
    with server.stream(path, {**body, "stream_options": {"include_usage": True}}) as events:
        *chunks, usage, done = events
    assert done == "[DONE]"
    assert usage["choices"] == []
    assert len({chunk["id"] for chunk in [*chunks, usage]}) == 1
    choices, deltas = {}, []
    for chunk in chunks:
        _check_chunk(path, chunk)
        [part] = chunk["choices"]
        if path == CHAT:
            assert ("role" in part["delta"]) == (part["index"] not in choices)
        choice = choices.setdefault(part["index"], Choice())
        assert choice.finish_reason is None, "nothing may follow a finish"
        deltas.append(part["delta"].get("content", "") if path == CHAT else part["text"])
        choice.text += deltas[-1]
        choice.finish_reason, choice.stop_reason = part["finish_reason"], part.get("stop_reason")
    return Answer([choices[index] for index in range(len(choices))], usage["usage"], deltas)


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


def _check_chunk(path, chunk):
    if path == CHAT:
        ChatCompletionChunk.model_validate(chunk)
    else:  # OpenAI sends a null finish_reason too, though its SDK's type forbids one
        choices = [{**c, "finish_reason": c["finish_reason"] or "stop"} for c in chunk["choices"]]
        Completion.model_validate({**chunk, "choices": choices})
