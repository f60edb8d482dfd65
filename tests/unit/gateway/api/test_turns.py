"""What becomes of an agent's conversation before a chat template sees it."""

import msgspec

from gateway.api.dialects.anthropic.prompt import MessagesPrompt, conversation_of, signature_for
from gateway.api.dialects.responses.items import Item, messages_of


def conversation(*messages, **fields):
    turns = [{"role": role, "content": content} for role, content in messages]
    return conversation_of(msgspec.convert({"messages": turns, **fields}, MessagesPrompt), True)


def test_the_items_of_one_answer_make_one_message():
    call = {"type": "function_call", "name": "look", "arguments": "{}"}
    items = [
        {"role": "user", "content": "Look"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "content": "Wait."},
        {**call, "call_id": "a", "namespace": "sky"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "text"},
        {"type": "function_call_output", "call_id": "a", "output": "Blue"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": ""},
    ]
    _, answer, *results = messages_of(None, msgspec.convert(items, list[Item]), True)
    assert (answer.reasoning, answer.content) == ("Hm", ["Wait."])
    calls = [(c.id, c.function.name, c.function.arguments) for c in answer.tool_calls]
    assert calls == [("a", "sky__look", "{}"), ("b", "patch", {"input": "text"})]
    assert [(r.role, r.tool_call_id, r.content) for r in results] == [
        ("tool", "a", ["Blue"]),
        ("tool", "b", []),
    ]


def test_thinking_that_was_not_shown_comes_back_in_its_signature():
    def reasoning(signature):
        block = {"type": "thinking", "thinking": "", "signature": signature}
        turns = ("user", "a"), ("assistant", [block, {"type": "text", "text": "b"}]), ("user", "c")
        return conversation(*turns).messages[1].reasoning

    assert reasoning(signature_for("Hm 雪")) == "Hm 雪"
    assert reasoning("EqQBCkYI") is reasoning("headrace:/w==") is None


def test_a_last_message_of_the_assistants_is_continued():
    assert conversation(("user", "a"), ("assistant", "b")).continue_final_message
    assert not conversation(("user", "a"), ("assistant", "")).continue_final_message
    assert not conversation(("user", "a"), ("assistant", "b"), ("user", "")).continue_final_message


def test_a_deferred_tool_is_offered_once_a_result_names_it():
    tools = [
        {"name": name, "input_schema": {}, "defer_loading": name != "find"}
        for name in ("find", "a", "b")
    ]
    reference = {"type": "tool_reference", "tool_name": "b"}
    found = {"type": "tool_result", "tool_use_id": "c", "content": [reference]}
    for content, offered in (("Hello", ["find"]), ([found], ["find", "b"])):
        chat = conversation(("user", content), tools=tools)
        assert [tool.function.name for tool in chat.tools] == offered


def test_a_failed_tool_is_said_to_have_failed():
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No file", "is_error": True}
    assert conversation(("user", [result])).messages[0].content == ["The tool failed.", "No file"]
