"""Conversations and the tokenizer's routes, on both engines."""

import pytest

from tests.support.asking import HELLO, ask, ask_whole, refused_field
from tests.support.smollm import CONTEXT, KIWI, VOCABULARY, force


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def rendered(server, **body):
    return post(server, "/detokenize", tokens=post(server, "/tokenize", **body)["tokens"])["prompt"]


@pytest.mark.parametrize(
    "arguments", ["", '{"city": "Par', "null", "[1]", '{"n": 1e999}', {"a": 1}, None]
)
def test_history_with_any_arguments(server, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "sunny"}]},
    ]
    assert ask(server, messages=messages, max_tokens=1, **force(KIWI)).only.text == " kiwi"
    assert "tool\nsunny" in rendered(server, messages=messages)


def test_every_role_and_part_reaches_the_prompt(server):
    messages = [
        {"role": "system", "content": "one"},
        {
            "role": "user",
            "name": "ann",
            "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
        },
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}], "tool_calls": []},
        {"role": "developer", "content": "two"},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "3"},
    ]
    turns = ["system\none\n\ntwo", "user\na\nb", "assistant\nno", "assistant\n", "tool\n3"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert rendered(server, messages=messages, add_generation_prompt=False) == expected


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_an_unused_template_variable_changes_no_prompt(server, add_generation_prompt):
    """With a variable, the vllm engine leaves its short way for vLLM's whole renderer."""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "{{ 1 + 1 }}"}, {"type": "text", "text": " é\n"}]
    messages = [
        {"role": "user", "name": "ann", "content": parts},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<|im_end|>"},
    ]
    body = {"messages": messages, "add_generation_prompt": add_generation_prompt}
    assert rendered(server, **body) == rendered(server, **body, chat_template_kwargs={"a": 1})


def test_continuing_the_final_message(server):
    messages = [*HELLO, {"role": "assistant", "content": "I like"}]
    options = {"messages": messages, "continue_final_message": True}
    assert rendered(server, **options).endswith("assistant\nI like")
    assert ask(server, **options, echo=True, max_tokens=1, **force(KIWI)).only.text == "I like kiwi"
    assert refused_field(server, **options, add_generation_prompt=True) == "continue_final_message"


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template": "{{ messages }}"},
        {"chat_template_kwargs": {"chat_template": "{{ messages }}"}},
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
                    ],
                }
            ]
        },
        {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]},
    ],
    ids=lambda options: str(options)[:70],
)
def test_what_this_server_does_not_take(server, options):
    assert refused_field(server, **options) == next(iter(options))


def test_tokenize_and_detokenize(server, tokenizer):
    text = "Snow 雪<|im_end|>"
    ids = tokenizer.encode(text)
    assert post(server, "/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": CONTEXT,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post(server, "/detokenize", tokens=ids) == {"prompt": text}
    assert (
        post(server, "/tokenize", messages=HELLO)["count"]
        == ask_whole(server, max_tokens=1).usage["prompt_tokens"]
    )
    assert post(server, "/tokenize", prompt="")["tokens"] == []
    assert server.http.post("/detokenize", json={"tokens": [VOCABULARY]}).status_code == 400


def test_the_tokenizer_has_no_context_limit(server):
    text = "word " * 200_000
    assert rendered(server, prompt=text) == text


def test_tokenizer_info(server, tokenizer):
    info = server.http.get("/tokenizer_info").json()
    assert info["tokenizer_class"] == type(tokenizer).__name__
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)
