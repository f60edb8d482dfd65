"""The settings of an engine, which its front chooses."""

from typing import Literal

from msgspec import Struct

# At Python's default the collector keeps walking the objects of requests still in flight.
GC_THRESHOLD = 20_000

NO_PARSER = "none"

SIZE_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class PromptPolicy(Struct, frozen=True):
    max_tokens: int | None = None  # a longer prompt is refused
    middle_truncation: int | None = None  # a longer prompt loses its middle
    content_format: Literal["auto", "string", "openai"] = "auto"
    trusts_control_tokens: bool = False  # in the text of messages
    template_kwargs: str = "{}"  # the operator's, which may spell control tokens in any case


class ParserSettings(Struct, frozen=True):
    """A parser that is not named is chosen from the model, and `NO_PARSER` turns one off."""

    tool_call_parser: str | None = None
    tool_parser_plugin: str | None = None
    reasoning_parser: str | None = None
    chat_template: str | None = None  # the operator's, in place of the model's own


class EngineSettings(Struct, frozen=True):
    model: str
    engine: str = "auto"  # auto, vllm, portable or module:Class
    flags: list[str] = []  # those that the front does not know; the engine parses them
    state_dir: str = ""
    prompts: PromptPolicy = PromptPolicy()
    parsers: ParserSettings = ParserSettings()
    adapters: dict[str, str] = {}  # name: folder or hub name
    chat_templates: list[str] = []  # the operator's, to be tried before the worker says hello
    weight_sync_timeout: float | None = None  # set if a trainer may replace the weights
    worker: int = 0  # no two workers of a model share it, so it can set their random draws apart


def read_size(text: str) -> int:
    """A number above 0, as vLLM's flags take it: 1k is 1,000 and 1K is 1,024."""
    multiple = SIZE_UNITS.get(text[-1:])
    value = float(text[:-1]) * multiple if multiple else int(text)
    if not 1 <= value < 2**63:
        raise ValueError(text)
    return int(value)
