"""What the front tells a worker when it starts one."""

from typing import Literal

from msgspec import Struct

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
LOG_TIME_FORMAT = "%H:%M:%S"

# At Python's default the collector keeps walking the objects of requests still in flight.
GC_THRESHOLD = 20_000


class PromptPolicy(Struct, frozen=True):
    max_tokens: int | None = None  # a longer prompt is refused
    middle_truncation: int | None = None  # a longer prompt loses its middle
    content_format: Literal["auto", "string", "openai"] = "auto"


class ParserSettings(Struct, frozen=True):
    tool_call_parser: str | None = None
    tool_parser_plugin: str | None = None
    reasoning_parser: str | None = None


class EngineSettings(Struct, frozen=True):
    model: str
    engine: str = "auto"  # auto, vllm, portable or module:Class
    flags: list[str] = []  # those that the front does not know; the engine parses them
    state_dir: str = ""
    prompts: PromptPolicy = PromptPolicy()
    parsers: ParserSettings = ParserSettings()
    adapters: dict[str, str] = {}  # name: folder or hub name
    chat_templates: list[str] = []  # the operator's, to be tried before the worker says hello


class WorkerSettings(Struct, frozen=True):
    worker: int
    engine: EngineSettings
    socket_dir: str
    log_level: str

    @property
    def command_address(self) -> str:
        return f"ipc://{self.socket_dir}/commands-{self.worker}"


def report_address(socket_dir: str) -> str:
    return f"ipc://{socket_dir}/reports"
