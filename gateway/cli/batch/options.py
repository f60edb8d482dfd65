"""The command line of `headrace batch`."""

import argparse
import codecs
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gateway.config.flags import CommandParser, with_dashes
from gateway.config.values import from_home, server_root
from shared.errors import StartError

_USAGE = """\
headrace batch TABLE --prompt TEMPLATE -o OUT [options]
       headrace batch REQUESTS.jsonl -o OUT.jsonl [options]"""
_DESCRIPTION = """\
Ask a model about each row of a table, or run a file of requests for OpenAI's Batch API.

  headrace batch tickets.csv --prompt 'Classify: {{ text }}' --schema label.json -o labelled.csv
"""
_EPILOG = """\
Without --url it starts its own engine, and takes the other flags of `headrace serve`.
After Ctrl-C or a crash, the same command carries on.

The exit status is 0 if every row completed, 1 if some failed, 2 if there is no output, and 130
if it was interrupted.
"""
# The fields of a request that --body may not set, and why.
_RESERVED = {
    **dict.fromkeys(("messages", "prompt"), "use --prompt and --system"),
    **dict.fromkeys(("n", "tools", "stream"), "a row has room for one text"),
    **dict.fromkeys(("input", "encoding_format"), "--embed sets it"),
    "response_format": "use --schema",
}


class TableOptions(Struct, omit_defaults=True):
    """They are kept for a retry, so a change here is a change of the stored format."""

    prompt: str | None = None
    system: str | None = None
    schema: dict[str, Any] | None = None
    embed: str | None = None
    body: dict[str, Any] = {}  # with --max-tokens and --temperature
    limit: int | None = None
    encoding: str | None = None
    sheet: str | None = None

    def over(self, earlier: "TableOptions") -> "TableOptions":
        given = msgspec.to_builtins(self) | {"body": earlier.body | self.body}
        return msgspec.structs.replace(earlier, **given)

    def check(self) -> None:
        if not (self.prompt or self.embed):
            raise StartError("a table needs --prompt or --embed, to say what to do with each row")
        is_chat = self.prompt or self.system or self.schema is not None
        if self.embed and (is_chat or self.body.keys() & {"max_tokens", "temperature"}):
            raise StartError("--embed cannot go with --prompt, or with the other flags for a chat")
        for name in self.body.keys() & _RESERVED:
            raise StartError(f"--body cannot set `{name}`: {_RESERVED[name]}")


class Target(Struct, omit_defaults=True):
    """What runs the batch. It is kept for a retry too."""

    url: str | None = None
    model: str | None = None
    serve_flags: list[str] = []

    def over(self, earlier: "Target") -> "Target":
        model = self.model or earlier.model
        if self.url or (earlier.url and not self.serve_flags):
            return Target(self.url or earlier.url, model)
        return Target(None, model, earlier.serve_flags + self.serve_flags)


@dataclass(frozen=True)
class Options:
    input: Path
    output: Path
    overwrite: bool
    retry_failed: bool
    api_key: str | None
    target: Target
    table: TableOptions


def parse_options(arguments: list[str]) -> Options:
    parser = _parser()
    args, rest = parser.parse_known_args(list(map(with_dashes, arguments)))
    # The input is not declared, or argparse would take the value of an engine's flag for it.
    if args.input_file is None:
        if not rest or rest[0].startswith("-"):
            parser.error("name the input file, before any flags for the engine")
        args.input_file = rest.pop(0)
    if rest and not rest[0].startswith("-"):
        parser.error(f"there is one input file, so what is {rest[0]!r}? A model takes --model")
    if args.url is not None and rest:
        parser.error(f"{rest[0]} is for starting an engine, so it cannot go with --url")
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    args.body |= {name: value for name, value in sampling.items() if value is not None}
    return Options(
        input=_path(args.input_file),
        output=_path(args.output_file),
        overwrite=args.overwrite,
        retry_failed=args.retry_failed,
        api_key=(args.api_key or os.environ.get("HEADRACE_API_KEY", "")).strip() or None,
        target=Target(None if args.url is None else server_root(args.url), args.model, rest),
        table=TableOptions(*(getattr(args, name) for name in TableOptions.__struct_fields__)),
    )


def _parser() -> CommandParser:
    parser = CommandParser("headrace batch", usage=_USAGE, description=_DESCRIPTION, epilog=_EPILOG)
    add = parser.add_argument
    add("-i", "--input-file", metavar="FILE", help="another way to name the input")
    add("-o", "--output-file", metavar="FILE", required=True, help="a result for each row")
    add("--overwrite", action="store_true", help="replace that file, or another run towards it")
    add("--retry-failed", action="store_true", help="run that file's failed rows again")
    add("--url", help="a running server")
    add("--api-key", metavar="KEY", help="for that server (default: $HEADRACE_API_KEY)")
    add("--model", help="to load, or for a table one of that server's")
    add = parser.add_argument_group("tables (CSV, TSV, Parquet, xlsx or JSON Lines)").add_argument
    add("--prompt", type=_text, metavar="TEMPLATE", help="Jinja over the columns, or @FILE")
    add("--system", type=_text, metavar="TEMPLATE", help="a system message, in the same way")
    add("--schema", type=_object, metavar="FILE", help="a JSON Schema for the answers")
    add("--max-tokens", type=_count, metavar="N", help="the longest answer")
    add("--temperature", type=_temperature, metavar="T", help="0 takes the likeliest answer")
    add("--body", type=_object, default={}, metavar="JSON", help="further fields for each request")
    add("--embed", metavar="COLUMN", help="make a vector of this column, in place of --prompt")
    add("--limit", type=_count, metavar="N", help="run only the first rows")
    add("--encoding", type=_encoding, help="of a CSV, TSV or JSON Lines input (default: utf-8)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the first with the columns)")
    return parser


def _path(name: str) -> Path:
    if name.lower().startswith(("http://", "https://")):
        raise StartError(f"{name} is a URL, and only files can be read or written")
    return from_home(name)


def _text(given: str) -> str:
    if given.startswith("@"):
        return _read(given[1:])
    try:
        return given.encode().decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("it is not UTF-8 text") from None


def _read(name: str) -> str:
    try:
        return _path(name).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 text: save it as that") from None


def _object(given: str) -> dict[str, Any]:
    """JSON in place, or the name of a file that has it."""
    text = _text(given) if given.lstrip().startswith(("{", "[", "@")) else _read(given)
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not a JSON object: {error}") from None


def _count(given: str) -> int:
    if not given.isdecimal() or not 0 < int(given) < 2**31:
        raise argparse.ArgumentTypeError(f"{given!r} is not a whole number from 1 up")
    return int(given)


def _temperature(given: str) -> float:
    try:
        if 0 <= float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{given!r} is not a number from 0 up, such as 0.7")


def _encoding(given: str) -> str:
    try:
        "a".encode(given)  # which also refuses codecs that are not for text
    except LookupError:
        raise argparse.ArgumentTypeError(f"{given!r} is not known. Try cp1252 or utf-16") from None
    return codecs.lookup(given).name
