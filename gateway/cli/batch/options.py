"""The command line of `headrace batch`."""

import os
from dataclasses import dataclass
from pathlib import Path

from gateway.config.flags import CommandParser, with_dashes
from gateway.config.values import from_home, server_root
from shared.errors import StartError

_EPILOG = """\
Without --url it starts its own engine, and takes the other flags of `headrace serve`.
After Ctrl-C or a crash, the same command carries on.

The exit status is 0 if every row completed, 1 if some failed, 2 if there is no output, and 130
if it was interrupted.
"""


@dataclass(frozen=True)
class Options:
    input: Path
    output: Path
    overwrite: bool
    url: str | None
    api_key: str | None
    serve_flags: list[str]


def parse_options(arguments: list[str]) -> Options:
    parser = CommandParser(
        prog="headrace batch",
        usage="headrace batch IN.jsonl -o OUT.jsonl [--url URL | --model MODEL [serve flags]]",
        description="Run a file of requests, in the format of OpenAI's Batch API.",
        epilog=_EPILOG,
    )
    add = parser.add_argument
    add("-i", "--input-file", metavar="FILE", help="the same as IN.jsonl")
    add("-o", "--output-file", metavar="FILE", required=True, help="a result for each row")
    add("--overwrite", action="store_true", help="replace that file, or another run towards it")
    add("--url", help="a running server")
    add("--api-key", metavar="KEY", help="for that server (default: $HEADRACE_API_KEY)")
    add("--model", help="for its own engine (default: the one that the first row names)")
    args, rest = parser.parse_known_args(list(map(with_dashes, arguments)))
    # IN.jsonl is not declared, or argparse would take the value of an engine's flag for it.
    if args.input_file is None:
        if not rest or rest[0].startswith("-"):
            parser.error("name the input file, before any flags for the engine")
        args.input_file = rest.pop(0)
    if rest and not rest[0].startswith("-"):
        parser.error(f"there is one input file, so what is {rest[0]!r}? A model takes --model")
    rest += ["--model", args.model] if args.model else []
    if args.url is not None and rest:
        parser.error(f"{rest[0]} is for starting an engine, so it cannot go with --url")
    return Options(
        input=_path(args.input_file),
        output=_path(args.output_file),
        overwrite=args.overwrite,
        url=None if args.url is None else server_root(args.url),
        api_key=(args.api_key or os.environ.get("HEADRACE_API_KEY", "")).strip() or None,
        serve_flags=rest,
    )


def _path(name: str) -> Path:
    if name.lower().startswith(("http://", "https://")):
        raise StartError(f"{name} is a URL, and only files can be read or written")
    return from_home(name)
