"""Templates, profiles and policy that the operator sets, on both engines."""

import json
import re

import pytest

from bench.compare.one_layer import write_one_layer_model
from tests.support.asking import CHAT, HELLO, Choice, ask_whole, refusal, refused_field
from tests.support.server import Server, wait_for
from tests.support.smollm import KIWI, force

CONFIG = """
served-model-name = "house"
chat-template = {template}
chat-template-content-format = "string"
default-chat-template-kwargs = {{ mood = "calm" }}
trust-request-chat-template = true
truncate-prompt-middle = 101
disable-options = ["repetition_penalty", "prompt_logprobs"]
enable-force-include-usage = true
enable-log-requests = true
max-log-len = 12

[[profiles]]
match = "vicuna"
chat-template = "vicuna"

[[profiles]]
match = ["qwen", "yi-"]
chat-template = "chatml"
stop = ["wi ki"]
"""
TEMPLATE = """\
{{ mood }}|
{%- for tool in tools or [] %}{{ tool.function.name }}|{% endfor -%}
{{ messages[-1].content }}
"""


@pytest.fixture(scope="module")
def house(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("house")
    write_one_layer_model(folder)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.3}')
    (template := folder / "saved on Windows.jinja").write_text("\ufeff" + TEMPLATE, newline="\r\n")
    (config := folder / "headrace.toml").write_text(
        CONFIG.format(template=json.dumps(str(template)))
    )
    with Server(str(folder), "--config", str(config), engine=engine) as server:
        yield server.wait_until_ready()


def prompt_of(server, tokenizer, **options):
    reply = ask_whole(server, max_tokens=1, return_token_ids=True, **options).payloads[0]
    return tokenizer.decode(reply["prompt_token_ids"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "house"}, "calm|Hello"),
        ({"model": "any other name"}, "calm|Hello"),
        ({"chat_template_kwargs": {"mood": "{{ 1 + 1 }}"}}, "{{ 1 + 1 }}|Hello"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"},
            "calm|f|Hello",
        ),
        ({"chat_template": "[{{ messages[0].content }}]"}, "[Hello]"),
        ({"model": "Qwen-7B"}, "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"),
        (
            {
                "model": "lmsys/Vicuna-7b",
                "messages": [{"role": "system", "content": "Be brief."}, *HELLO],
            },
            "<|im_start|>Be brief. USER: Hello ASSISTANT:",
        ),
    ],
)
def test_which_template_renders(house, tokenizer, options, expected):
    assert prompt_of(house, tokenizer, **options) == expected


def test_a_profile_brings_its_stops_and_only_chat_takes_any_name(house):
    answer = ask_whole(house, model="yi-34b", **force(KIWI))
    assert answer.only == Choice(" ki", "stop", "wi ki")
    refusal(house, 404, model="yi-34b", prompt="A")


@pytest.mark.parametrize("template", ["{% if", "{{ raise_exception('no') }}", "{{ 1 / 0 }}"])
def test_a_template_that_fails_is_the_requests_fault(house, template):
    assert refusal(house, chat_template=template)["param"] == "messages"


def test_past_arguments_reach_a_template_as_an_object(house, tokenizer):
    def shown(arguments):
        call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
        messages = [{"role": "assistant", "tool_calls": [call]}]
        template = "={{ messages[0].tool_calls[0].function.arguments | tojson }}"
        return prompt_of(house, tokenizer, messages=messages, chat_template=template)

    assert shown('{"a":"é"}') == '={"a": "é"}'
    assert shown('{"a":"\\ud83d"}') == shown('{"a":') == "={}"


def test_the_middle_of_a_long_prompt_is_cut(house):
    ids = list(range(100, 20_100))
    [choice] = ask_whole(house, prompt=ids, max_tokens=1, return_token_ids=True).payloads[0][
        "choices"
    ]
    assert choice["prompt_token_ids"] == ids[:50] + ids[-51:]
    assert ask_whole(house, prompt="word " * 200_000, max_tokens=1).usage["prompt_tokens"] == 101


def test_options_that_are_turned_off(house):
    assert refused_field(house, repetition_penalty=1.1) == "repetition_penalty"
    assert refused_field(house, prompt_logprobs=0) == "prompt_logprobs"
    assert ask_whole(house, repetition_penalty=1, max_tokens=1).only.finish_reason == "length"
    assert "default repetition_penalty=1.3 is not used" in house.log


def test_usage_comes_unasked(house):
    with house.stream(CHAT, {"messages": HELLO, "max_tokens": 2, "ignore_eos": True}) as events:
        *_, last, _ = events
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)


def test_the_request_log(house):
    ask_whole(
        house,
        prompt="one\nline, and cut short",
        request_id="mine",
        max_tokens=1,
        cache_salt="secret",
    )
    [entry] = map(json.loads, wait_for(lambda: re.findall(r"Request (.*cmpl-mine.*)", house.log)))
    parameters = {"n": 1, "max_tokens": 1, "temperature": 0}
    assert entry == {
        "id": "cmpl-mine",
        "prompts": ["one\nline, an"],
        "adapter": None,
        "parameters": parameters,
    }


def test_a_broken_template_ends_the_start(launch, tmp_path):
    write_one_layer_model(tmp_path)
    assert (
        "chat template"
        in launch(str(tmp_path), "--chat-template", "{% if", engine="portable").fatal_error()
    )
