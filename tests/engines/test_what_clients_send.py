"""Values and parts that the SDKs and vLLM's clients may send. The echo engine shows its prompt."""

import base64

import pytest

from tests.support.asking import HELLO, ask, ask_whole, refusal
from tests.support.dialects import MESSAGES, RESPONSES, respond
from tests.support.pictures import data_url, png
from tests.support.smollm import CONTEXT, KIWI, force

PDF = "data:application/pdf;base64," + base64.b64encode(b"%PDF-1.7").decode()
LEFT_OUT = "was left out"


def prompt_of(server, messages):
    ids = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]


def test_only_the_billing_line_leaves_the_system_prompt(server):
    def count(system):
        body = {"system": system, "messages": HELLO}
        return server.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    with_line = "x-anthropic-billing-header: a=1;\nAnswer in French."
    assert (
        count(with_line)
        == count([{"type": "text", "text": with_line}])
        == count("Answer in French.")
    )
    assert count("x-anthropic-billing-header: a=1;") == count("") != count(with_line)


def test_the_prompt_that_is_too_long_is_named(server):
    error = refusal(server, prompt=["a", "b", "word " * CONTEXT, "c"], n=2)
    assert "`prompt[2]`" in error["message"]


def test_an_image_in_a_tools_result_is_left_out_for_a_text_model(server):
    url = data_url(png("red"))
    picture = {"type": "image_url", "image_url": {"url": url}}
    result = {
        "role": "tool",
        "tool_call_id": "c",
        "content": [{"type": "text", "text": "a"}, picture],
    }
    chat = [*HELLO, {"role": "assistant", "content": "b"}, result]
    assert f"a\n[The tool's image {LEFT_OUT}" in prompt_of(server, chat)
    count = ask_whole(server, messages=chat, max_tokens=1).usage["prompt_tokens"]
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url}]
    items = [*chat[:2], {"type": "function_call_output", "call_id": "c", "output": parts}]
    assert (
        respond(server, input=items, max_output_tokens=1, temperature=0)["usage"]["input_tokens"]
        == count
    )
    blocks = [
        {"type": "text", "text": "a"},
        {"type": "image", "source": {"type": "url", "url": url}},
    ]
    turn = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks}],
    }
    counted = server.http.post(f"{MESSAGES}/count_tokens", json={"messages": [*chat[:2], turn]})
    assert counted.json()["input_tokens"] == count
    assert refusal(server, messages=[{"role": "user", "content": [picture]}])["param"] == "messages"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_regex": "no"}, "no"),
        ({"guided_json": {"const": 1}}, "1"),
        ({"guided_grammar": 'root ::= "a"'}, "a"),
        (
            {
                "structured_outputs": {"json": {"const": [1]}, "whitespace_pattern": "~"},
                **force(110),
            },
            "[~~~~~~~~",
        ),
        (
            {
                "structured_outputs": {
                    "json": {"type": "object", "properties": {}},
                    "disable_additional_properties": True,
                    "disable_any_whitespace": True,
                }
            },
            "{}",
        ),
    ],
)
def test_vllms_other_ways_to_give_a_grammar(server, options, text):
    assert ask_whole(server, max_tokens=9, **options).only.text == text


def test_logprobs_of_chosen_tokens(server):
    options = {"prompt": "A", "max_tokens": 2, "return_tokens_as_token_ids": True}
    first, _ = ask(server, logprobs=1, logprob_token_ids=[KIWI, 7], **options).only.logprobs[
        "top_logprobs"
    ]
    forced = ask_whole(server, logprobs=0, **options, **force(KIWI)).only.logprobs
    assert (len(first), "token_id:7" in first) == (3, True)
    assert first[f"token_id:{KIWI}"] == pytest.approx(forced["token_logprobs"][0], abs=1e-3)
    assert "--max-logprobs" in refusal(server, prompt="A", logprobs=-1)["message"]


def test_a_response_has_logprobs(server):
    options = {"input": "Hello", "max_output_tokens": 3, "top_logprobs": 2, **force(KIWI)}
    [part] = respond(server, **options)["output"][0]["content"]
    assert [(p["token"], len(p["top_logprobs"])) for p in part["logprobs"]] == [(" kiwi", 2)] * 3
    with server.named_events(RESPONSES, options) as events:
        deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [place["token"] for delta in deltas for place in delta["logprobs"]] == [" kiwi"] * 3


def test_automatic_truncation_drops_the_oldest_turns(server):
    old = [{"role": "user", "content": "word " * 3000}, {"role": "assistant", "content": "Yes."}]
    body = {"instructions": "Be brief.", "max_output_tokens": 1, **force(KIWI)}
    assert server.http.post(RESPONSES, json={"input": old * 3 + HELLO, **body}).status_code == 400
    cut, short = (respond(server, input=old * n + HELLO, truncation="auto", **body) for n in (5, 2))
    assert cut["usage"]["input_tokens"] == short["usage"]["input_tokens"] > 6000


def test_extra_arguments_are_for_vllm(server, engine):
    if engine == "vllm":
        assert (
            ask_whole(server, max_tokens=1, vllm_xargs={"a": 1}, **force(KIWI)).only.text == " kiwi"
        )
    assert refusal(server, vllm_xargs={"kv_transfer_params": "a"})["param"] == "vllm_xargs"


def test_a_structural_tag_is_for_vllm(server, engine):
    form = {"type": "structural_tag", "format": {"type": "const_string", "value": "ok"}}
    if engine == "vllm":
        assert ask_whole(server, response_format=form).only.text == "ok"
    else:
        assert refusal(server, response_format=form)["param"] == "response_format"
