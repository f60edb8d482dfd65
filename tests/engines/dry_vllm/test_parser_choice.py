"""With no flag, each model gets the parsers that read what its template writes."""

import json
import logging
import shutil
from pathlib import Path
from unittest import mock

import pytest

from shared.errors import RequestError
from tests.engines.dry_vllm.dry import Dry
from tests.engines.dry_vllm.families import BY_NAME, CALLS, FAMILIES
from tests.engines.dry_vllm.test_families import HI, WITH_TOOLS, dry_of

TEMPLATES = Path(__file__).parent / "templates"
QWEN3 = (TEMPLATES / "qwen3.jinja").read_text()
PROMPT_START = QWEN3.index("{% if enable_thinking is false %}")


def qwen_with(*flags):
    return Dry(dry_of("qwen3").folder.name, *flags)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_each_family_gets_the_parsers_of_vllms_docs(family):
    assert dry_of(family.name).parser_names == (family.tool_parser, family.reasoning_parser)


@pytest.mark.parametrize("name", ["gemma4", "deepseek-v3.1", "deepseek-v3.2", "deepseek-v4"])
def test_a_model_that_thinks_only_when_asked_gets_the_same(name):
    flags = BY_NAME[name].flags[2:]  # all but its template's variables
    assert Dry(dry_of(name).folder.name, *flags).parser_names == dry_of(name).parser_names


def test_a_template_with_no_tools_gets_none_and_a_refusal_says_what_to_do(caplog):
    with caplog.at_level(logging.INFO, "headrace"):
        dry = qwen_with("--chat-template", "chatml")
    assert dry.parser_names == (None, None)
    assert "Tool parser: none (its chat template does not show tools" in caplog.text
    with pytest.raises(RequestError, match="--chat-template"):
        dry.prepared(WITH_TOOLS)


def test_calls_that_no_parser_reads_get_none():
    template = QWEN3.replace("<tool_call>{{", "@@ {{").replace("}}</tool_call>", "}} @@")
    dry = qwen_with("--chat-template", template)
    assert dry.parser_names == (None, "qwen3")
    with pytest.raises(RequestError, match="--tool-call-parser"):
        dry.prepared(WITH_TOOLS)


def test_a_template_that_only_tells_the_model_how_to_call():
    told = '<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'
    template = QWEN3.replace("m.tool_calls or []", "[]").replace("</tools>", "</tools>" + told)
    assert qwen_with("--chat-template", template).parser_names == ("hermes", "qwen3")


def test_a_parser_that_reads_a_call_only_without_its_markers_is_not_taken():
    template = (TEMPLATES / "llama4.jinja").read_text().replace("'[' if", "'<|header_start|>[' if")
    assert (
        Dry(dry_of("llama4").folder.name, "--chat-template", template).parser_names[0]
        != "llama4_pythonic"
    )


def test_a_model_that_never_thinks_keeps_its_answers_though_its_template_knows_the_tags():
    """Qwen's own parser would take all of such an answer for reasoning."""
    dry = qwen_with("--chat-template", QWEN3[:PROMPT_START] + "{% endif %}")
    assert dry.answer({"messages": HI}, dry.encode("Hello<|im_end|>")) == ("", "Hello", [])


def test_a_model_that_always_thinks_is_read_so_whatever_the_request_says():
    dry = qwen_with("--chat-template", QWEN3[:PROMPT_START] + "<think>\n{% endif %}")
    body = {"messages": HI, "reasoning_effort": "none"}
    assert dry.parser_names == ("hermes", "deepseek_r1")
    assert dry.answer(body, dry.encode("Hm</think>Hello<|im_end|>")) == ("Hm", "Hello", [])


@pytest.mark.parametrize("name", ["qwen3", "deepseek-r1", "glm"])
def test_a_message_that_is_continued_goes_on_as_content(name):
    dry, messages = dry_of(name), [*HI, {"role": "assistant", "content": "It is"}]
    body = {"messages": messages, "continue_final_message": True}
    assert dry.answer(body, dry.encode(" cold" + BY_NAME[name].end)) == ("", " cold", [])


def test_an_answer_is_content_once_if_the_template_ignores_the_switch_that_the_parser_reads():
    family, dry = BY_NAME["deepseek-v3.1"], Dry(dry_of("deepseek-v3.1").folder.name)
    body = {"messages": HI, "chat_template_kwargs": {"enable_thinking": True}}
    assert dry.answer(body, dry.encode("Hello" + family.end)) == ("", "Hello", [])


def test_a_mistral_parser_that_does_not_run_is_not_chosen():
    folder = dry_of("magistral").folder.name
    with mock.patch("vllm.parser.mistral.MistralParser.adjust_request", side_effect=TypeError):
        dry = Dry(folder, *BY_NAME["magistral"].flags)
        assert dry.answer({"messages": HI}, dry.encode("Hello</s>")) == ("", "Hello", [])


def test_a_flag_wins_and_none_turns_a_parser_off():
    assert qwen_with("--tool-call-parser", "qwen3_xml").parser_names == ("qwen3_xml", "qwen3")
    dry = qwen_with("--reasoning-parser", "none")
    said = "<think>Hm</think>Hello"
    assert dry.parser_names == ("hermes", None)
    assert dry.answer({"messages": HI}, dry.encode(said + "<|im_end|>")) == ("", said, [])
    with pytest.raises(RequestError, match="--tool-call-parser none"):
        qwen_with("--tool-call-parser", "none").prepared(WITH_TOOLS)


def test_a_checkpoint_that_describes_a_format_of_its_own_is_read_by_that(tmp_path):
    folder = shutil.copytree(dry_of("qwen3").folder.name, tmp_path / "model")
    template = QWEN3[:PROMPT_START].replace("tool_call>", "invoke>").replace("think>", "muse>")
    (folder / "chat_template.jinja").write_text(template + "{% endif %}")
    call = {"open": "<invoke>", "close": "</invoke>", "content": "json", "repeats": True}
    described = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "<muse>", "close": "</muse>", "content": "text"},
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    saved = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(saved | {"response_template": described}))
    dry, (name, arguments) = Dry(folder), CALLS[0]
    text = f"<muse>Hm</muse><invoke>{json.dumps({'name': name, 'arguments': arguments})}</invoke>"
    assert dry.parser_names == ("hf", "hf")
    assert dry.answer(WITH_TOOLS, dry.encode(text + "<|im_end|>")) == ("Hm", "", CALLS[:1])
