"""The portable engine's flags. They have vLLM's names and take the same values."""

import argparse
from typing import Any

from engine_worker.engines.devices import best_device
from engine_worker.engines.flags import parse_flags
from shared.errors import StartError
from shared.settings import NO_PARSER, EngineSettings, read_size

_DTYPES = {
    "float32": "float32",
    "float": "float32",
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
}


def parse_options(settings: EngineSettings) -> argparse.Namespace:
    _refuse_what_needs_vllm(settings)
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--dtype", choices=["auto", *_DTYPES], default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-model-len", type=length)
    parser.add_argument("--max-num-seqs", type=positive, default=32)
    parser.add_argument("--max-num-batched-tokens", type=positive, default=512)
    parser.add_argument("--kv-cache-memory-bytes", type=positive, default=4 * 2**30)
    parser.add_argument(
        "--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True
    )
    parser.add_argument("--max-logprobs", type=positive, default=20)
    modes = ["raw_logprobs", "processed_logprobs"]
    parser.add_argument("--logprobs-mode", choices=modes, default=modes[0])
    parser.add_argument("--revision")
    parser.add_argument("--trust-remote-code", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--enable-lora", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--max-loras", type=positive)
    parser.add_argument("--max-lora-rank", type=positive)
    options = parse_flags("portable", parser, settings.flags)
    options.enable_lora |= bool(settings.adapters)
    if options.device == "auto":
        options.device = best_device()
    return options


def check_length(wanted: int | None, trained: int) -> None:
    if wanted and wanted > trained:
        raise StartError(f"--max-model-len {wanted} is more than the model's {trained} tokens")


def dtype_of(options: argparse.Namespace) -> str:
    # Most CPUs only emulate the 16-bit types, slowly.
    return _DTYPES.get(options.dtype, "float32" if options.device == "cpu" else "auto")


def source_of(options: argparse.Namespace) -> dict[str, Any]:
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}


def _refuse_what_needs_vllm(settings: EngineSettings) -> None:
    parsers = settings.parsers
    if parsers.tool_parser_plugin or parsers.tool_call_parser not in (None, NO_PARSER, "hermes"):
        raise StartError("the portable engine's only --tool-call-parser is hermes")
    if parsers.reasoning_parser not in (None, NO_PARSER, "qwen3", "deepseek_r1"):
        raise StartError("the portable engine's --reasoning-parser is qwen3 or deepseek_r1")


def positive(text: str) -> int:
    try:
        return read_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number of at least 1, not {text}") from None


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else positive(text)
