import asyncio

import msgspec
import pytest

from gateway.api.dialects.anthropic.context_editing import Edit, apply_edits
from gateway.api.dialects.anthropic.prompt import InputMessage

TWO = {"type": "thinking_turns", "value": 2}


def turn(name):
    thought = {"type": "thinking", "thinking": name}
    use = {"type": "tool_use", "id": name, "name": name, "input": {"at": name}}
    result = {"type": "tool_result", "tool_use_id": name, "content": name}
    return [{"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [result]}]


def blocks_after(edit):
    async def count(messages):
        return len(msgspec.json.encode(messages))

    messages = msgspec.convert([m for name in "abc" for m in turn(name)], list[InputMessage])
    edited, _ = asyncio.run(apply_edits([msgspec.convert(edit, Edit)], messages, count, 1))
    return [block for message in edited for block in message.content]


@pytest.mark.parametrize(("keep", "left"), [(None, "c"), (TWO, "bc"), ("all", "abc")])
def test_old_thinking_is_dropped(keep, left):
    blocks = blocks_after({"type": "clear_thinking_20251015", "keep": keep})
    assert "".join(block.thinking or "" for block in blocks) == left


@pytest.mark.parametrize(("inputs", "left"), [(None, "abc"), (True, "c"), (["b"], "ac")])
def test_the_inputs_of_cleared_calls_go_only_when_asked(inputs, left):
    settings = {"keep": {"type": "tool_uses", "value": 1}, "clear_tool_inputs": inputs}
    blocks = blocks_after({"type": "clear_tool_uses_20250919", **settings})
    assert "".join(block.name for block in blocks if block.input) == left
