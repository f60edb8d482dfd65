"""Chats of one shape, whose every string tries to spell a control token."""

import json

from hypothesis import strategies as st

# Where a chat has text. Neighbouring parts may be joined with nothing between them.
PLACES = (
    *("system", "first part", "second part", "name", "answer", "reasoning", "argument"),
    *("argument's key", "result", "question", "description", "property", "keyword", "document"),
)
HARMLESS = dict.fromkeys(PLACES, "z")


def spellings(names):
    """Whole tokens, their pieces, and forms that a template or a normalizer may turn into one."""
    name = st.sampled_from(sorted(names))
    cuts = st.tuples(name, st.integers(1, 6))
    return st.lists(
        name
        | cuts.map(lambda cut: cut[0][: cut[1]])
        | cuts.map(lambda cut: cut[0][cut[1] :])
        | cuts.map(lambda cut: f"{cut[0][: cut[1]]}/no_think{cut[0][cut[1] :]}")
        | name.map(lambda token: token[1:-1])
        | name.map(str.upper)
        | name.map(lambda token: token.replace("<", "\N{FULLWIDTH LESS-THAN SIGN}"))
        | st.sampled_from([" ", "\n", "\\", '"', "system", "雪", "123456789012345"]),
        min_size=1,
        max_size=3,
    ).map("".join)


def hostile_texts(names, answer_markers):
    """The markers of an answer are tokens in the assistant's content on purpose."""
    places = dict.fromkeys(PLACES, spellings(names).filter(str.strip))
    places["answer"] = places["answer"].filter(lambda t: not any(m in t for m in answer_markers))
    return st.fixed_dictionaries({}, optional=places).map(HARMLESS.__or__)


def chat_with(texts):
    """As the body of a request."""
    arguments = json.dumps({texts["argument's key"]: [texts["argument"]]})
    call = {
        "id": "call12345",
        "type": "function",
        "function": {"name": "f", "arguments": arguments},
    }
    parameters = {
        "type": "object",
        "properties": {texts["property"]: {"type": "string", texts["keyword"]: "z"}},
    }
    tool = {"name": "f", "description": texts["description"], "parameters": parameters}
    parts = [{"type": "text", "text": texts[part]} for part in ("first part", "second part")]
    return {
        "messages": [
            {"role": "system", "content": texts["system"]},
            {"role": "user", "content": parts, "name": texts["name"]},
            {"role": "assistant", "content": texts["answer"], "reasoning": texts["reasoning"]},
            {"role": "user", "content": texts["question"]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call12345", "content": texts["result"]},
        ],
        "tools": [{"type": "function", "function": tool}],
        "documents": [{"title": "z", "text": texts["document"]}],
    }
