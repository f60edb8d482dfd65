"""Each family gets the prompts and the answers that vLLM's own server gives it."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
import regex
from vllm.renderers import hf

from engine_worker.engines.protocol import Sampled
from engine_worker.engines.vllm.engine import VllmEngine
from engine_worker.processing.attempt import GenerationAttempt
from shared.errors import RequestError, StartError
from shared.prompts import ChatPrompt, Message
from shared.wire import Run
from tests.engines.dry_vllm.dry import Dry
from tests.engines.dry_vllm.families import BY_NAME, CALLS, FAMILIES
from tests.engines.dry_vllm.folders import write_folder
from tests.support.custom_tools import PATCH, custom_tool
from tests.support.hostile_chats import HARMLESS, chat_with, hostile_texts

PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Près d'ici", "parameters": PLACE},
    },
    {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}},
]
BARE_TOOL = {"type": "function", "function": {"name": "get_time"}}
HI = [{"role": "user", "content": "Hi"}]
SYSTEM = {"role": "system", "content": "Be brief."}
WITH_TOOLS = {"messages": HI, "tools": TOOLS}


def turn_with_calls(**fields):
    ids = [f"call_0123456789abcde{place}" for place in range(len(CALLS))]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id, (name, given) in zip(ids, CALLS, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": "Snow 雪"} for id in ids]
    return [*HI, {"role": "assistant", "tool_calls": calls, **fields}, *results]


CHATS = {
    "plain": {"messages": HI},
    "system": {"messages": [SYSTEM, {"role": "user", "content": " Hi 🦩\n"}]},
    "turns": {"messages": [SYSTEM, *HI, {"role": "assistant", "content": "Yes?"}, *HI]},
    "parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}]},
    "tools": WITH_TOOLS,
    "bare tool": {"messages": HI, "tools": [BARE_TOOL]},
    "tools not in play": {**WITH_TOOLS, "tool_choice": "none"},
    "results": {"messages": turn_with_calls(content=None), "tools": TOOLS},
    "results after text": {"messages": turn_with_calls(content="So."), "tools": TOOLS},
    "results after reasoning": {"messages": turn_with_calls(reasoning="Hm."), "tools": TOOLS},
    "effort": {"messages": HI, "reasoning_effort": "high"},
    "no thinking": {"messages": HI, "reasoning_effort": "none"},
}
REFUSED_BY_SOME = {"results after text", "results after reasoning", "effort", "no thinking"}


@functools.cache
def dry_of(name):
    family = BY_NAME[name]
    folder = tempfile.TemporaryDirectory()
    write_folder(family, Path(folder.name))
    dry = Dry(folder.name, *family.flags)
    dry.folder = folder
    return dry


@pytest.fixture(params=FAMILIES, ids=lambda family: family.name)
def family(request):
    return request.param


@pytest.fixture
def dry(family):
    return dry_of(family.name)


@pytest.fixture(params=[False, True], ids=["words", "letters"])
def says(request, family, dry):
    return lambda text: dry.encode(text + family.end, by_letter=request.param)


def spoken(family, text, before_calls=False):
    if family.name != "gpt-oss":
        return text
    if before_calls:
        return f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"
    return f"<|channel|>final<|message|>{text}"


def test_each_turn_of_an_agent_has_vllms_prompt_though_its_messages_are_kept(dry):
    messages = turn_with_calls()
    for _ in range(3):
        body = {"messages": messages, "tools": TOOLS}
        assert dry.prepared(body).prompt_ids == dry.vllms_prompt(body)
        messages = [*messages, {"role": "assistant", "content": "Snow."}, *turn_with_calls()]


def test_only_a_keys_own_messages_are_kept_for_it():
    dry, body = dry_of("qwen3"), {"messages": [SYSTEM, *turn_with_calls()], "tools": TOOLS}
    with mock.patch.object(hf, "parse_chat_messages", wraps=hf.parse_chat_messages) as parse:
        for salt in "aab":
            dry.prepared(body | {"cache_salt": salt})
    assert [len(call.args[0]) for call in parse.call_args_list] == [len(body["messages"])] * 2


@pytest.mark.parametrize("chat", CHATS)
def test_the_prompt_is_vllms(dry, chat):
    try:
        expected = dry.vllms_prompt(CHATS[chat])
    except Exception:
        if chat not in REFUSED_BY_SOME:
            raise
        with pytest.raises(RequestError):
            dry.prepared(CHATS[chat])
    else:
        ids = dry.prepared(CHATS[chat]).prompt_ids
        assert dry.engine.tokenizer.decode_with_special(
            ids
        ) == dry.engine.tokenizer.decode_with_special(expected)
        assert ids == expected


@pytest.mark.parametrize("body", [{"messages": HI}, WITH_TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize(
    "text",
    [
        "Hi 🦩 there\n\n  and 雪.\n",
        '{"city": "Paris", "temp": 3}',
        '{"name": "Bob", "age": 3}',
        "[1] says so, and f(a=1) < 2 <",
        "Use <tool_call> tags",
        "Put it in <tool_call> and </tool_call>, or after <|tool_call> or [TOOL_CALLS] if you like",
    ],
)
def test_a_plain_answer_arrives_whole(family, dry, says, body, text):
    tokens = says(family.thought.format("Hm.") + spoken(family, text))
    reasoning, content, calls = dry.answer(body, tokens)
    assert (reasoning.strip(), content.strip(), calls) == (
        family.thought and "Hm.",
        text.strip(),
        [],
    )
    if (expected := dry.vllms_answer(body, tokens))[1].strip() == text.strip():
        assert (reasoning, content, calls) == expected


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("preamble", ["", "Let me look.\n"])
def test_calls_are_those_of_vllms_whole_answer_parser(family, dry, says, preamble, count):
    if preamble and not family.speaks_before_calls:
        preamble = ""
    text = family.thought.format("Hm.") + (preamble and spoken(family, preamble, before_calls=True))
    tokens = says(text + family.write_calls(CALLS[:count]))
    answer = dry.answer(WITH_TOOLS, tokens)
    assert answer[2] == CALLS[:count]
    assert answer == dry.vllms_answer(WITH_TOOLS, tokens)
    assert dry.answer(WITH_TOOLS, tokens, resumed_at=len(tokens) * 2 // 3) == answer


def test_a_plain_answer_streams_beside_tools(family, dry):
    tokens = dry.encode(family.thought.format("Hm.") + spoken(family, "One two three four five"))
    sequence = GenerationAttempt(Run(0, 1, dry.prepared(WITH_TOOLS)), dry.engine)
    assert "One two three" in "".join(sequence.advance(Sampled(0, [t])).text for t in tokens)


def test_a_stop_string_is_cut_from_the_content(family, dry, says):
    tokens = says(family.thought.format("Hm S") + spoken(family, "Go STOP on"))
    reasoning, content, _ = dry.answer({**WITH_TOOLS, "stop": ["STOP"]}, tokens)
    assert (reasoning.strip(), content.strip()) == (family.thought and "Hm S", "Go")


def schema_format(schema, **options):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **options}}
    return {"messages": HI, "response_format": form}


def test_a_parser_changes_no_schemas_fate(family, dry):
    """xgrammar refuses both of these."""
    if dry.engine.tokenizer.grammar_tokenizer is None:
        assert family.name == "mistral-sentencepiece"
        body = schema_format({"enum": [15]})
    else:
        dry.prepared(schema_format({"type": "array", "uniqueItems": True}, strict=False))
        body = schema_format({"type": "integer", "multipleOf": 5})

    def says(thought, text):
        return dry.encode(thought + spoken(family, text) + family.end)

    may_skip_reasoning = family.name in ("magistral", "gemma4", "gpt-oss")
    for thought in [family.thought.strip().format("Hm."), *[""] * may_skip_reasoning]:
        assert (dry.allows(body, says(thought, "15")), dry.allows(body, says(thought, "16"))) == (
            True,
            False,
        )
        assert dry.answer(body, says(thought, "15"))[1] == "15"


NAMED = {"type": "function", "function": {"name": "get_weather"}}
WITHOUT_GRAMMARS = "llama4", "gemma4", "mistral-tekken", "mistral-sentencepiece"


def after_thought(family, dry, text):
    """It is cut where a grammar cuts the word that it forces on gpt-oss's stand-in."""
    parts = regex.split("(?<=commenta)", family.thought.strip().format("Hm.") + text)
    return [token for part in parts for token in dry.encode(part)]


def end_of_call(family):
    return "<|call|>" if family.name == "gpt-oss" else family.end


@pytest.mark.parametrize("choice", [NAMED, "required"], ids=["named", "required"])
def test_a_forced_call_is_in_the_models_own_format_where_it_has_a_grammar(family, dry, choice):
    other = {"type": "function", "function": {"name": "get_time", "parameters": PLACE}}
    body = {"messages": HI, "tools": [TOOLS[0], other], "tool_choice": choice}

    def says(name, given):
        bare = given if choice == NAMED else [{"name": name, "arguments": given}]
        is_bare = family.name in WITHOUT_GRAMMARS
        text = json.dumps(bare, separators=",:") if is_bare else family.write_calls([(name, given)])
        return after_thought(family, dry, text + end_of_call(family))

    tokens = says(*(call := ("get_weather", {"city": "Oslo", "days": 3})))
    assert dry.allows(body, tokens)
    assert dry.answer(body, tokens)[1:] == ("", [call])
    assert not dry.allows(body, says("get_weather", {"days": 3}))
    assert not dry.allows(body, after_thought(family, dry, spoken(family, "Hello") + family.end))
    if choice == "required" or family.name not in WITHOUT_GRAMMARS:  # or it has no name
        assert dry.allows(body, says("get_time", {"city": "Oslo"})) == (choice == "required")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["qwen3-coder", "glm", "deepseek-v4"])
def test_a_call_that_is_not_json_keeps_its_arguments_types(name, choice):
    family, dry = BY_NAME[name], dry_of(name)
    maybe = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    properties = {"place": {"$ref": "#/$defs/place"}, "days": maybe, "zip": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "$defs": {"place": PLACE}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}]
    body = {"messages": HI, "tools": tools, "tool_choice": choice}
    call = "look", {"place": {"city": "Oslo"}, "days": 3, "zip": "150"}
    tokens = after_thought(family, dry, family.write_calls([call]) + family.end)
    assert choice == "auto" or dry.allows(body, tokens)
    assert dry.answer(body, tokens)[2] == [call]


@pytest.mark.parametrize(
    ("name", "days"),
    [("llama3", {"type": "integer", "multipleOf": 5}), ("llama3", {"pattern": "^a$"}), ("glm", {})],
)
def test_a_forced_call_is_bare_json_where_its_own_format_would_not_keep_to_the_schema(name, days):
    family, dry, schema = (
        BY_NAME[name],
        dry_of(name),
        {"type": "object", "properties": {"days": days}},
    )
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema}}]
    body = {"messages": HI, "tools": tools, "tool_choice": NAMED}
    tokens = after_thought(family, dry, '{"days":5}' + family.end)
    assert dry.allows(body, tokens)
    assert dry.answer(body, tokens)[2] == [("get_weather", {"days": 5})]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "glm", "magistral", "deepseek-v4"])
def test_a_custom_tool_is_held_to_its_grammar(name, choice):
    family, dry = BY_NAME[name], dry_of(name)
    body = {"messages": HI, "tools": [custom_tool()], "tool_choice": choice}
    right, wrong = (
        after_thought(family, dry, family.write_calls([("patch", {"input": text})]) + family.end)
        for text in (PATCH, PATCH.replace("+", ""))
    )
    assert (dry.allows(body, right), dry.allows(body, wrong)) == (True, False)
    assert dry.answer(body, right)[2] == [("patch", {"input": PATCH})]
    assert dry.allows(body, after_thought(family, dry, "Hello" + family.end)) == (choice == "auto")


@pytest.mark.parametrize("body", [{"messages": HI}, schema_format({"enum": [15]})])
@pytest.mark.parametrize("name", [family.name for family in FAMILIES if family.thought])
def test_each_familys_reasoning_is_closed_at_its_budget(name, body):
    family, dry = BY_NAME[name], dry_of(name)
    prepared = dry.prepared(body | {"thinking_token_budget": 8})
    attempt, tokens = GenerationAttempt(Run(0, 1, prepared), dry.engine), []
    for token in dry.encode(family.thought.partition("{}")[0] + "so" + " so" * 20):
        output = attempt.advance(Sampled(0, [token]))
        tokens += output.token_ids
        if output.is_preempted:
            break
    tokens += dry.encode(spoken(family, "15") + family.end)
    reasoning, content, _ = dry.answer(body, tokens)
    assert (5 <= len(reasoning.split()) <= 8, content) == (True, "15")
    assert "response_format" not in body or dry.allows(body, tokens)


def test_harmony_is_made_to_answer_if_it_reasons_again():
    dry, body = dry_of("gpt-oss"), {"messages": HI, "thinking_token_budget": 1}
    attempt, tokens = GenerationAttempt(Run(0, 1, dry.prepared(body)), dry.engine), []
    for text in ("<|channel|>analysis<|message|>so so", "<|channel|>analysis<|message|>so"):
        tokens += attempt.advance(Sampled(0, dry.encode(text))).token_ids
    assert dry.answer({"messages": HI}, tokens + dry.encode("Yes<|return|>"))[:2] == ("so", "Yes")


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "magistral", "glm", "gpt-oss"])
def test_a_strict_tool_is_held_to_its_schema(name):
    family, dry = BY_NAME[name], dry_of(name)
    place = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"name": "look", "parameters": place | {"additionalProperties": False}, "strict": True}
    body = {"messages": HI, "tools": [{"type": "function", "function": tool}]}

    def allows(city):
        call = family.write_calls([("look", {"city": city})])
        return dry.allows(body, dry.encode(family.thought.strip().format("Hm.") + call))

    assert (allows("Oslo"), allows("Rome")) == (True, False)


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_format_leaves_a_way_to_call(family, dry, is_strict):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": is_strict}}]
    body = schema_format({"enum": [15]}) | {"tools": tools}
    if family.name == "mistral-sentencepiece":
        with pytest.raises(RequestError, match="no way to call"):
            dry.prepared(body)
        return
    thought = family.thought.strip().format("Hm.")
    texts = (spoken(family, "15"), family.write_calls(CALLS[:1]), spoken(family, "16"))
    end = end_of_call(family)
    # A grammar forces the usual tokens of a word, which gpt-oss's stand-in has no merges to find.
    parts = (regex.split("(?<=comment)", thought + text) for text in texts)
    spelled = [[token for part in text for token in dry.encode(part)] for text in parts]
    assert [dry.allows(body, tokens) for tokens in spelled] == [True, True, False]
    assert dry.answer(body, dry.encode(thought + texts[1] + end))[2] == CALLS[:1]


def test_no_text_changes_a_chats_control_tokens(family, dry):
    names = dry.engine.tokenizer.special_tokens | dry.tokenizer.get_added_vocab()
    own = [name for name in names if "SPECIAL" not in name and "control" not in name][:40]
    markers = dry.engine.tokenizer.control_tokens.answer_markers

    def control_tokens(texts):
        body = chat_with(texts)
        del body["messages"][1]["name"], body["messages"][2]["reasoning"]  # Mistral takes neither
        return [token for token in dry.prepared(body).prompt_ids if token in names.values()]

    expected = control_tokens(HARMLESS)

    @hypothesis.settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @hypothesis.given(hostile_texts(own, markers))
    def check(texts):
        assert control_tokens(texts) == expected

    check()


def test_nothing_that_the_model_wrote_in_a_call_vanishes():
    family, dry = BY_NAME["qwen3"], dry_of("qwen3")
    for text in (
        '<tool_call>{"name":"get_time","parameters":{"zone":1}}</tool_call>',
        '<tool_call>{"name":"get_time","arguments":{}}\n<tool_call>{"name":"get_weather","arguments":{"zone":1}}</tool_call>',
    ):
        tokens = dry.encode(family.thought.format("Hm.") + text + family.end)
        assert "zone" in str(dry.answer(WITH_TOOLS, tokens))


def test_mistrals_own_ids():
    dry = dry_of("mistral-tekken")
    assert dry.prepared({"messages": HI}).prompt_ids == [1, 3, 37133, 4]
    with pytest.raises(RequestError, match="--tokenizer-mode hf"):
        dry.engine.tokenize(ChatPrompt([Message("user", ["Hi"])], template="{{ messages }}"))


@pytest.mark.parametrize("name", ["mistral-tekken", "mistral-sentencepiece"])
def test_mistrals_tokens_keep_their_bytes_and_their_text(name):
    dry = dry_of(name)
    codec, tokens = dry.engine.tokenizer, dry.encode(text := "Hi 🦩 there")
    assert b"".join(map(codec.piece, tokens)) == text.encode()
    assert (codec.decode([1, *tokens, 2]), codec.decode_with_special([1, *tokens])) == (
        text,
        f"<s>{text}",
    )


def test_a_request_compiles_no_pattern_for_mistrals_special_tokens():
    dry = dry_of("mistral-tekken")
    tokens = dry.encode("Hello</s>")
    dry.answer(WITH_TOOLS, tokens)
    with mock.patch("regex.compile", wraps=regex.compile) as compile:
        dry.answer(WITH_TOOLS, tokens)
    assert compile.call_count < 100  # there are a thousand


def test_harmony_keeps_its_messages_apart():
    dry = dry_of("gpt-oss")
    family = BY_NAME["gpt-oss"]
    text = family.thought.format("hm") + family.thought.format("so") + spoken(family, "Hello")
    assert dry.answer({"messages": HI}, dry.encode(text + family.end)) == ("hm\nso", "Hello", [])
    tokens = dry.encode(family.write_calls(CALLS[:1]) + "<|call|>")
    assert dry.answer(WITH_TOOLS, tokens) == ("", "", CALLS[:1])


@pytest.mark.parametrize("header", ["final", "final <|constrain|>json", "final json"])
def test_a_grammar_allows_only_the_headers_that_harmony_reads_as_an_answer(header):
    dry, body = dry_of("gpt-oss"), schema_format({"enum": [15]})
    tokens = dry.encode(f"<|channel|>{header}<|message|>15<|return|>")
    assert dry.allows(body, tokens) == (dry.answer(body, tokens)[1] == "15")


def test_a_back_end_that_the_operator_names_is_used_inside_harmony_too():
    dry = Dry(dry_of("gpt-oss").folder.name, "--structured-outputs-config.backend", "xgrammar")
    body = {"messages": HI, "structured_outputs": {"choice": ["yes"]}}
    yes, no = (dry.encode(f"<|channel|>final<|message|>{word}") for word in ("yes", "no"))
    assert (dry.allows(body, yes), dry.allows(body, no)) == (True, False)


@pytest.mark.parametrize("backend", ["guidance", "xgrammar"])
def test_a_back_end_that_the_operator_names_decides_what_is_refused(backend):
    dry = Dry(dry_of("llama3").folder.name, "--structured-outputs-config.backend", backend)
    body = schema_format({"enum": [15]})
    assert (dry.allows(body, dry.encode("15")), dry.allows(body, dry.encode("16"))) == (True, False)
    fives = schema_format({"type": "integer", "multipleOf": 5})
    with pytest.raises(RequestError) if backend == "xgrammar" else contextlib.nullcontext():
        dry.prepared(fives)


@pytest.mark.parametrize(
    ("form", "cause"), [("float-quantized", "no other kind"), ("int-quantized", "--enforce-eager")]
)
def test_a_quantized_model_is_trained_only_where_that_is_known_to_be_right(form, cause):
    config = mock.Mock(**{"device_config.device_type": "cpu", "model_config.enforce_eager": False})
    config.model_config.hf_config.quantization_config = {"format": form}
    with pytest.raises(StartError, match=cause):
        VllmEngine._trainable(None, config)
