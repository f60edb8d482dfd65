"""The flags of `headrace serve`. Where vLLM has a flag for a thing, this has the same."""

import argparse
import functools
from typing import Any, NoReturn

from gateway.cli import values
from gateway.cli.operating import add_logs, add_network, add_request_logs
from gateway.cli.remote import add_remote
from gateway.cli.vllm_flags import add_vllm_front_flags
from gateway.version import VERSION
from shared.errors import StartError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of the commands that have parsers of their own.
SUMMARIES = {
    "batch": "run a file of requests",
    "doctor": "check a model's answers and their recovery on this machine",
    "worker": "run a model for a front on another machine",
    "link-keys": "make the keys for the link between a front and its workers",
}

# Every engine takes these, and reads their values itself.
COMMON_ENGINE_FLAGS = {
    "--dtype": ("TYPE", "auto, float32, bfloat16 or float16"),
    "--max-model-len": ("N", "the context length (default: the model's own)"),
    "--max-num-seqs": ("N", "sequences that run at a time"),
}
# The others can differ between the models of a config file.
SERVER_FLAGS = {
    *("config", "host", "port", "state-dir", "log-level", "uvicorn-log-level"),
    *("uds", "root-path", "forwarded-allow-ips", "enable-ssl-refresh", "ssl-ciphers"),
    *("ssl-certfile", "ssl-keyfile", "ssl-ca-certs", "ssl-cert-reqs"),
    *("log-format", "log-file", "log-rotation", "log-keep", "otlp-traces-endpoint"),
    *("disable-access-log", "disable-uvicorn-access-log", "disable-access-log-for-endpoints"),
    *("accept-workers", "link-key", "link-timeout"),
    *("disable-page", "disable-fastapi-docs"),
    *("api-key", "admin-key", "admin-networks", "sse-keep-alive-interval"),
    *("shutdown-timeout", "send-timeout", "idempotency-timeout", "max-idempotency-bytes"),
    "max-request-bytes",
    *("max-batch-rows", "max-file-bytes", "max-storage-bytes"),
    *("allowed-origins", "allowed-methods", "allowed-headers", "allow-credentials"),
}
_EPILOG = """\
Other flags go to the engine, and come after MODEL. The vllm engine takes vLLM's engine flags.
The portable engine also takes --device, --revision, --trust-remote-code, --max-logprobs,
--max-num-batched-tokens and --kv-cache-memory-bytes.
"""
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": False}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see `{self.prog} --help`)")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="headrace", description="A queue-backed LLM serving gateway.")
    parser.add_argument("--version", action="version", version=f"headrace {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_serve(commands)
    for name, summary in SUMMARIES.items():
        commands.add_parser(name, help=summary)
    return parser


@functools.cache
def flags_with_values() -> dict[str, int | str | None]:
    """The flags of `serve` that are no switches, each with argparse's `nargs`."""
    actions = _add_serve(Parser().add_subparsers())._actions
    flags = {flag[2:]: action.nargs for action in actions for flag in action.option_strings}
    return {name: n for name, n in flags.items() if n != 0 and f"no-{name}" not in flags}


def _add_serve(commands: Any) -> argparse.ArgumentParser:
    serve: argparse.ArgumentParser = commands.add_parser(
        "serve",
        help="serve a model over OpenAI's HTTP API",
        usage="headrace serve [MODEL] [options] [engine flags]",
        description="MODEL is a model or a PEFT adapter, as a Hugging Face name or a folder.\n"
        f"The default is {DEFAULT_MODEL}.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _add_server(serve.add_argument)
    _add_engine(serve.add_argument_group("model and engine").add_argument)
    add_network(serve.add_argument_group("address, proxies and TLS").add_argument)
    _add_access(serve.add_argument_group("keys").add_argument)
    _add_queue(serve.add_argument_group("queue").add_argument)
    _add_batches(serve.add_argument_group("batches").add_argument)
    _add_reliability(serve.add_argument_group("faults (times are in seconds)").add_argument)
    add_remote(serve.add_argument_group("other machines").add_argument)
    add_logs(add_to_logs := serve.add_argument_group("logs and traces").add_argument)
    add_request_logs(add_to_logs)
    _add_chat(serve.add_argument_group("chat").add_argument)
    _add_policy(serve.add_argument_group("requests").add_argument)
    _add_rl(serve.add_argument_group("reinforcement learning").add_argument)
    _add_cors(serve.add_argument_group("browsers (each list is JSON or plain words)").add_argument)
    add_vllm_front_flags(serve)
    return serve


def _add_server(add: Any) -> None:
    add("--config", metavar="FILE", help="flags in a TOML or YAML file; the command line wins")
    add(
        "--state-dir",
        type=values.path,
        metavar="DIR",
        help="the folder for batches and merged adapters (default: ~/.local/state/headrace)",
    )
    add("--disable-page", **_SWITCH, help="serve no page at /")
    add("--disable-fastapi-docs", **_SWITCH, help="serve no /openapi.json")


def _add_engine(add: Any) -> None:
    add("--model", help="the same as MODEL")
    add("--served-model-name", nargs="+", metavar="NAME", help="names for clients (default: MODEL)")
    add(
        "--engine",
        type=values.engine,
        default="auto",
        help="auto, vllm, portable or module:Class (default: vllm where it can run)",
    )
    for flag, (metavar, meaning) in COMMON_ENGINE_FLAGS.items():
        add(flag, dest=flag, metavar=metavar, help=meaning)
    add(
        "--lora-modules",
        type=values.lora_module,
        nargs="*",
        default=[],
        metavar="NAME=PATH",
        help="adapters to serve beside the model, on vLLM",
    )


def _add_access(add: Any) -> None:
    add("--api-key", nargs="+", metavar="KEY", help="keys for clients (default: $HEADRACE_API_KEY)")
    add(
        "--admin-key",
        nargs="+",
        metavar="KEY",
        help="keys that may also call /admin routes (default: $HEADRACE_ADMIN_KEY)",
    )
    add(
        "--admin-networks",
        type=values.networks,
        nargs="*",
        metavar="CIDR",
        help="clients that may call /admin routes with no key (default: loopback, if none is set)",
    )


def _add_queue(add: Any) -> None:
    for flag, read, default, meaning in (
        ("--max-num-queued-reqs", values.count, "10000", "sequences"),
        ("--max-num-queued-tokens", values.size, "10m", "prompt tokens"),
    ):
        meaning += f" that may wait for the engine; more get a 429 (default: {default})"
        add(flag, type=read, default=default, metavar="N", help=meaning)
    add(
        "--max-request-bytes",
        type=values.size,
        default="512M",
        metavar="N",
        help="the bodies of all requests in progress; more get a 429 (default: %(default)s)",
    )
    add(
        "--sse-keep-alive-interval",
        type=values.seconds,
        default=15,
        metavar="S",
        help="send a comment on a stream that is silent so long; 0 for never (default: 15)",
    )
    add(
        "--routing",
        type=str.lower,
        choices=["prefix", "least-loaded"],
        default="prefix",
        help="how a replica is chosen (default: %(default)s)",
    )


def _add_batches(add: Any) -> None:
    for flag, default, meaning in (
        ("--max-batch-rows", "5m", "rows in one batch"),
        ("--max-file-bytes", "4G", "the size of one uploaded file"),
        ("--max-storage-bytes", "64G", "the size of all files, results included"),
    ):
        meaning += f" (default: {default})"
        add(flag, type=values.size, default=default, metavar="N", help=meaning)


def _add_reliability(add: Any) -> None:
    add(
        "--replicas",
        type=values.replicas,
        default=1,
        metavar="N",
        help="workers, each with a copy of the model (default: %(default)s)",
    )
    add_gpus(add)
    for flag, read, default, meaning in (
        ("--stall-timeout", values.ample_seconds, 30, "replace a worker that makes no progress"),
        ("--resume-timeout", values.seconds, 600, "how long requests wait for a worker's return"),
        ("--shutdown-timeout", values.seconds, 30, "how long requests may go on after SIGTERM"),
        ("--send-timeout", values.ample_seconds, 60, "cut off a client that stalls"),
        ("--idempotency-timeout", values.seconds, 300, "how long an answer waits for a retry"),
    ):
        add(flag, type=read, default=default, metavar="S", help=f"{meaning} (default: {default})")
    add(
        "--max-idempotency-bytes",
        type=values.size,
        default="256M",
        metavar="N",
        help="memory for stored responses, and answers kept for retries (default: %(default)s)",
    )


def add_gpus(add: Any) -> None:
    add(
        "--gpus",
        type=values.words,
        nargs="*",
        default=[],
        metavar="ID",
        help="the GPUs that this model's replicas share out (default: an even part of all)",
    )


def _add_chat(add: Any) -> None:
    add("--chat-template", metavar="T", help="a file, a Jinja template, chatml or vicuna")
    add(
        "--chat-template-content-format",
        choices=["auto", "string", "openai"],
        default="auto",
        help="whether the template gets a message's content as a string or as parts",
    )
    add("--default-chat-template-kwargs", type=values.json_object, default={}, metavar="JSON")
    add("--trust-request-chat-template", **_SWITCH, help="run templates that clients send")
    add("--trust-control-tokens", **_SWITCH, help="let the text of messages spell control tokens")
    add("--response-role", default="assistant", metavar="ROLE", help="default: %(default)s")
    add("--enable-auto-tool-choice", **_SWITCH, help="with --tool-call-parser, on vLLM")
    add("--tool-call-parser", metavar="NAME")
    add("--tool-parser-plugin", metavar="FILE")
    add("--reasoning-parser", metavar="NAME")
    add("--exclude-tools-when-tool-choice-none", **_SWITCH)
    add(
        "--allowed-media-domains",
        type=values.domains,
        nargs="*",
        default=[],
        metavar="HOST",
        help="hosts that images may be fetched from (default: none)",
    )


def _add_policy(add: Any) -> None:
    add("--max-prompt-tokens", type=values.positive, metavar="N", help="refuse a longer prompt")
    add(
        "--truncate-prompt-middle",
        type=values.positive,
        metavar="N",
        help="cut the middle out of a longer prompt",
    )
    add(
        "--disable-options",
        type=values.option_names,
        nargs="*",
        default=[],
        metavar="NAME",
        help="refuse these request options, and drop the model's defaults for them",
    )
    add("--enable-force-include-usage", **_SWITCH, help="send usage with every stream")
    add("--return-tokens-as-token-ids", **_SWITCH, help="name tokens in logprobs by id")
    add("--enable-log-requests", **_SWITCH, help="log each request, with its prompt")
    add(
        "--max-log-len", type=values.count, metavar="N", help="characters or ids of a logged prompt"
    )


def _add_rl(add: Any) -> None:
    add("--enable-rl", **_SWITCH, help="serve TRL's routes for rollouts and weight updates")
    add(
        "--weight-sync-timeout",
        type=values.ample_seconds,
        default=120,
        metavar="S",
        help="how long an update waits for open answers, and for the trainer (default: 120)",
    )


def _add_cors(add: Any) -> None:
    add(
        "--allowed-origins",
        type=values.origins,
        nargs="*",
        default=[],
        metavar="LIST",
        help="pages that may call the server (default: none)",
    )
    for flag in ("--allowed-methods", "--allowed-headers"):
        add(
            flag, type=values.words, nargs="*", default=[["*"]], metavar="LIST", help="default: all"
        )
    add("--allow-credentials", **_SWITCH)
