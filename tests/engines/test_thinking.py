"""A model that would think for ever, served with no flag about parsers, on both engines."""

import json

import pytest

from tests.support.asking import ask, ask_whole, refusal
from tests.support.custom_tools import custom_tool
from tests.support.dialects import blocks_of, message
from tests.support.interrupting import ask_through
from tests.support.scripted_model import write_scripted_model
from tests.support.server import ROOT, Server

QWEN3 = (ROOT / "tests/engines/dry_vllm/templates/qwen3.jinja").read_text()
# As Qwen3.5's does, it opens the block itself.
TEMPLATE = QWEN3.replace("{% endif %}{% endif %}", "{% else %}<think>\n{% endif %}{% endif %}")
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
SCHEMA = {"structured_outputs": {"json": CITY | {"additionalProperties": False}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    markers = ["<think>", "<tool_call>", "</tool_call>"]
    write_scripted_model(folder, ["Hm. ", "</think>", "Done."], markers, sticks_at="Hm. ")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def thinker(engine, folder):
    with Server(folder, engine=engine) as server:
        yield server.wait_until_ready()


def thoughts(choice):
    return choice.reasoning.count("Hm.")


def test_the_parsers_are_chosen_and_named(thinker, engine):
    reasoning = "qwen3" if engine == "vllm" else "<think> blocks"
    thinker.wait_for_log(f"Tool parser: hermes. Reasoning parser: {reasoning}")


def test_without_a_budget_it_never_answers(thinker):
    choice = ask(thinker, max_tokens=40).only
    assert (thoughts(choice), choice.text, choice.finish_reason) == (40, "", "length")


@pytest.mark.parametrize("budget", [0, 7])
def test_it_stops_at_its_budget_and_answers(thinker, budget):
    choice = ask(thinker, thinking_token_budget=budget, logprobs=True, top_logprobs=2).only
    assert (thoughts(choice), choice.text, choice.finish_reason) == (budget, "Done.", "stop")
    tokens = [entry["token"] for entry in choice.logprobs["content"]]
    assert tokens[: budget + 2] == [*["Hm. "] * budget, "</think>", "Done."]


def test_anthropics_budget(thinker):
    thinking = {"type": "enabled", "budget_tokens": 3}
    thought, text = blocks_of(message(thinker, "Hi", 99, thinking=thinking, temperature=0))
    assert (thought["thinking"].strip(), text["text"]) == ("Hm. Hm. Hm.", "Done.")


def test_a_schema_holds_what_follows(thinker):
    choice = ask(thinker, thinking_token_budget=7, **SCHEMA).only
    assert (thoughts(choice), json.loads(choice.text)) == (7, {"city": "Oslo"})


def test_a_forced_call_follows_in_the_models_format_and_keeps_to_its_grammar(thinker):
    tool = custom_tool('start: "say" LF WORD~2\nWORD: "\\"a\\""\n%import common.LF')
    options = {"tools": [tool], "tool_choice": tool, "return_token_ids": True, "temperature": 0}
    body = {"messages": [{"role": "user", "content": "Hi"}], "thinking_token_budget": 2, **options}
    [choice] = thinker.http.post("/v1/chat/completions", json=body).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["custom"]["input"], choice["finish_reason"]) == ('say\n"a""a"', "stop")
    written = thinker.http.post("/detokenize", json={"tokens": choice["token_ids"]}).json()
    assert "<tool_call>" in written["prompt"]


@pytest.mark.parametrize(
    ("syntax", "grammar"), [("regex", "[0-9"), ("regex", "(?=a)a"), ("lark", 'start: "a" (')]
)
def test_a_custom_tool_with_a_broken_grammar_is_refused(thinker, syntax, grammar):
    assert refusal(thinker, tools=[custom_tool(grammar, syntax)])["param"] == "tools"


def test_the_budget_holds_through_a_kill(thinker):
    [(_, restarts)] = thinker.replicas
    budget = {"thinking_token_budget": 1500}
    plain, formed = ask_through(thinker.worker.kill, thinker, [budget, budget | SCHEMA])
    assert thinker.replicas == [("ready", restarts + 1)]
    assert (thoughts(plain.only), plain.only.text) == (1500, "Done.")
    assert (thoughts(formed.only), json.loads(formed.only.text)) == (1500, {"city": "Oslo"})
    assert ask_whole(thinker, **budget, return_token_ids=True) == plain


def test_with_its_parsers_off_the_portable_engine_applies_a_grammar_at_once(folder, launch):
    flags = ["--tool-call-parser", "none", "--reasoning-parser", "none"]
    server = launch(folder, *flags, engine="portable").wait_until_ready()
    tools = [{"type": "function", "function": {"name": "look", "parameters": CITY}}]
    for budget in ({}, {"thinking_token_budget": 2}):
        [(_, arguments)] = ask(server, tools=tools, tool_choice=tools[0], **budget).only.calls
        assert json.loads(arguments) == {"city": "Oslo"}
    assert ask(server, thinking_token_budget=1).only.text == "Hm. </think>Done."
    assert "--tool-call-parser none" in refusal(server, tools=tools)["message"]
