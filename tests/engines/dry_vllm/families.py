"""Stand-ins for model families: each one's markers, vLLM's parsers for it, and how it answers.

The templates are short ones in each family's manner. They show all that they are given, so that any
difference in how a message or a tool is passed changes the prompt.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

CALLS = [("get_weather", {"city": 'Tōkyō, "east"', "days": 3}), ("get_time", {})]


@dataclass(frozen=True)
class Family:
    name: str
    tool_parser: str
    write_calls: Callable[[list], str]
    end: str
    special: str = ""  # markers that a decode skips
    added: str = ""  # markers that it keeps
    template: str = ""
    reasoning_parser: str | None = None
    thought: str = ""  # an answer's start, with {} for the reasoning
    flags: list[str] = field(default_factory=list)
    speaks_before_calls: bool = True


def _each(form, between=""):
    return lambda calls: between.join(form(name, given) for name, given in calls)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _text(value):
    return value if isinstance(value, str) else _json(value)


def _hermes(name, given):
    return f"<tool_call>\n{_json({'name': name, 'arguments': given})}\n</tool_call>"


def _xml(name, given):
    inner = "".join(f"<parameter={k}>\n{_text(v)}\n</parameter>\n" for k, v in given.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def _python(name, given):
    return f"{name}({', '.join(f'{k}={v!r}' for k, v in given.items())})"


def _gemma(name, given):
    quoted = {k: f'<|"|>{v}<|"|>' if isinstance(v, str) else v for k, v in given.items()}
    inner = ",".join(f"{k}:{v}" for k, v in quoted.items())
    return f"<|tool_call>call:{name}{{{inner}}}<tool_call|>"


def _glm(name, given):
    inner = "".join(
        f"<arg_key>{k}</arg_key><arg_value>{_text(v)}</arg_value>" for k, v in given.items()
    )
    return f"<tool_call>{name}{inner}</tool_call>"


def _deepseek(form):
    one = _each(lambda name, given: f"<｜tool▁call▁begin｜>{form(name, given)}<｜tool▁call▁end｜>")
    return lambda calls: f"<｜tool▁calls▁begin｜>{one(calls)}<｜tool▁calls▁end｜>"


def _dsml(block):
    def one(name, given):
        inner = "".join(
            f'<｜DSML｜parameter name="{k}" string="{_json(isinstance(v, str))}">{_text(v)}'
            "</｜DSML｜parameter>\n"
            for k, v in given.items()
        )
        return f'<｜DSML｜invoke name="{name}">\n{inner}</｜DSML｜invoke>\n'

    return lambda calls: f"\n\n<｜DSML｜{block}>\n{_each(one)(calls)}</｜DSML｜{block}>"


def _mistral_list(calls):
    return "[TOOL_CALLS]" + _json([{"name": name, "arguments": given} for name, given in calls])


_QWEN = {
    "end": "<|im_end|>",
    "special": "<|im_start|>",
    "added": "<think> </think> <tool_call> </tool_call>",
}
_DEEPSEEK = {
    "end": "<｜end▁of▁sentence｜>",
    "special": "<｜begin▁of▁sentence｜>",
    "added": "<think> </think> <｜User｜> <｜Assistant｜> ｜DSML｜ <｜tool▁calls▁begin｜> "
    "<｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>",
    "thought": "{}</think>",
}
_THINKING = ["--default-chat-template-kwargs", '{"thinking": true}']
_MISTRAL = {"end": "</s>", "flags": ["--tokenizer-mode", "mistral"]}

FAMILIES = [
    Family(
        "qwen3",
        "hermes",
        _each(_hermes, "\n"),
        **_QWEN,
        template="qwen3",
        reasoning_parser="qwen3",
        thought="<think>\n{}\n</think>\n\n",
    ),
    Family("qwen3-coder", "qwen3_coder", _each(_xml, "\n"), **_QWEN, template="qwen3_coder"),
    Family(
        "llama3",
        "llama3_json",
        _each(lambda name, given: _json({"name": name, "parameters": given}), "; "),
        end="<|eot_id|>",
        special="<|start_header_id|> <|end_header_id|> <|python_tag|>",
        template="llama3",
        speaks_before_calls=False,
    ),
    Family(
        "llama4",
        "llama4_pythonic",
        lambda calls: f"[{_each(_python, ', ')(calls)}]",
        end="<|eot|>",
        special="<|header_start|> <|header_end|>",
        added="<|python_start|> <|python_end|>",
        template="llama4",
        speaks_before_calls=False,
    ),
    Family("mistral-tekken", "mistral", _mistral_list, **_MISTRAL),
    Family("mistral-sentencepiece", "mistral", _mistral_list, **_MISTRAL),
    Family(
        "magistral",
        "mistral",
        _each(lambda name, given: f"[TOOL_CALLS]{name}[ARGS]{_json(given)}"),
        **_MISTRAL,
        reasoning_parser="mistral",
        thought="[THINK]{}[/THINK]",
    ),
    Family(
        "gemma4",
        "gemma4",
        _each(_gemma),
        end="<turn|>",
        special='<|turn> <|tool> <tool|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        template="gemma",
        reasoning_parser="gemma4",
        thought="<|channel>thought\n{}<channel|>",
        flags=["--default-chat-template-kwargs", '{"enable_thinking": true}'],
    ),
    Family(
        "deepseek-r1",
        "deepseek_v3",
        _deepseek(
            lambda name, given: f"function<｜tool▁sep｜>{name}\n```json\n{_json(given)}\n```"
        ),
        **_DEEPSEEK,
        template="deepseek_r1",
        reasoning_parser="deepseek_r1",
    ),
    Family(
        "deepseek-v3.1",
        "deepseek_v31",
        _deepseek(lambda name, given: f"{name}<｜tool▁sep｜>{_json(given)}"),
        **_DEEPSEEK,
        reasoning_parser="deepseek_v3",
        template="deepseek_v31",
        flags=_THINKING,
    ),
    Family(
        "deepseek-v3.2",
        "deepseek_v32",
        _dsml("function_calls"),
        **_DEEPSEEK,
        reasoning_parser="deepseek_v3",
        template="deepseek_v31",
        flags=[*_THINKING, "--tokenizer-mode", "deepseek_v32"],
    ),
    Family(
        "deepseek-v4",
        "deepseek_v4",
        _dsml("tool_calls"),
        **_DEEPSEEK,
        reasoning_parser="deepseek_v4",
        template="deepseek_v31",
        flags=[*_THINKING, "--tokenizer-mode", "deepseek_v4"],
    ),
    Family(
        "glm",
        "glm47",
        _each(_glm),
        end="<|endoftext|>",
        special="[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        added="<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> "
        "</arg_value>",
        template="glm",
        reasoning_parser="glm45",
        thought="{}</think>",
    ),
    Family(
        "gpt-oss",
        "openai",
        _each(
            lambda name, given: (
                f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
                + _json(given)
            ),
            "<|end|><|start|>assistant",
        ),
        end="<|return|>",
        reasoning_parser="openai_gptoss",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    ),
]
BY_NAME = {family.name: family for family in FAMILIES}
