"""The `headrace` command."""

import argparse
import logging
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

import uvloop

from gateway.server import run_server
from gateway.settings import ServeSettings
from gateway.version import VERSION
from shared.errors import StartError
from shared.settings import LOG_FORMAT, LOG_TIME_FORMAT, EngineSettings

log = logging.getLogger("headrace")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Every engine takes these, and reads their values itself.
_COMMON_ENGINE_FLAGS = {
    "--dtype": ("TYPE", "auto, float32, bfloat16 or float16"),
    "--max-model-len": ("N", "the context length (default: the model's own)"),
    "--max-num-seqs": ("N", "sequences that run at a time"),
}
_ENGINE_FLAGS_HELP = """\
Other flags go to the engine, and come after MODEL. The vllm engine takes vLLM's engine flags.
The portable engine also takes --device, --revision, --trust-remote-code,
--max-num-batched-tokens and --kv-cache-memory-bytes.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"headrace: error: {message} (see `{self.prog} --help`)\n")


def main() -> int:
    settings, log_level = parse_arguments(sys.argv[1:])
    logging.basicConfig(format=LOG_FORMAT, datefmt=LOG_TIME_FORMAT)
    log.setLevel(log_level.upper())
    if settings.engine.model == DEFAULT_MODEL and DEFAULT_MODEL not in sys.argv:
        log.info("Taking a small default model. For another: headrace serve HUB_NAME_OR_FOLDER")
    try:
        trouble = uvloop.run(run_server(settings))
    except StartError as error:
        trouble = str(error)
    if trouble:
        print(f"headrace: error: {trouble}", file=sys.stderr)
    return 1 if trouble else 0


def parse_arguments(arguments: list[str]) -> tuple[ServeSettings, str]:
    parser = _parser()
    args, engine_flags = parser.parse_known_args([_with_dashes(word) for word in arguments])
    # MODEL is not declared, or argparse would take the value of an engine's flag for it.
    model = args.model
    if engine_flags and not engine_flags[0].startswith("-"):
        if model:
            parser.error(f"two models are named: {model!r} and {engine_flags[0]!r}")
        model = engine_flags.pop(0)
    if model is None:
        model = DEFAULT_MODEL
    for flag in _COMMON_ENGINE_FLAGS:
        if (value := getattr(args, flag)) is not None:
            engine_flags += [flag, value]
    settings = ServeSettings(
        engine=EngineSettings(os.path.expanduser(model), args.engine, engine_flags),  # noqa: PTH111
        host=args.host,
        port=args.port,
        served_model_names=args.served_model_name or [model],
        max_num_queued_reqs=args.max_num_queued_reqs,
        state_dir=args.state_dir.expanduser(),
    )
    return settings, args.log_level


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="A queue-backed LLM serving gateway.")
    parser.add_argument("--version", action="version", version=f"headrace {VERSION}")
    serve = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve",
        help="serve a model over OpenAI's HTTP API",
        usage="headrace serve [MODEL] [options] [engine flags]",
        description=f"MODEL is a Hugging Face name or a folder (default: {DEFAULT_MODEL}).",
        epilog=_ENGINE_FLAGS_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = serve.add_argument
    add("--model", help="the same as MODEL")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_port, default=8000, help="default: %(default)s; 0 takes a free one")
    add(
        "--engine",
        type=_engine,
        default="auto",
        help="auto, vllm, portable or module:Class (default: vllm where it can run)",
    )
    add("--served-model-name", nargs="+", metavar="NAME", help="names for clients (default: MODEL)")
    add(
        "--max-num-queued-reqs",
        type=_count,
        default=10_000,
        metavar="N",
        help="sequences that may wait for the engine; more get a 429 (default: %(default)s)",
    )
    for flag, (metavar, meaning) in _COMMON_ENGINE_FLAGS.items():
        add(flag, dest=flag, metavar=metavar, help=meaning)
    state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    add(
        "--state-dir",
        type=Path,
        default=state_home / "headrace",
        metavar="DIR",
        help="the folder for stored data (default: %(default)s)",
    )
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", type=str.lower, choices=levels, default="info", help="default: %(default)s")
    return parser


def _with_dashes(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len, and scripts rely on that."""
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is more than 65535")
    return int(text)


def _engine(text: str) -> str:
    if text.lower() in ("auto", "vllm", "portable"):
        return text.lower()
    if ":" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, vllm, portable or module:Class")
    return text
