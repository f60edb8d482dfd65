"""The flags of vLLM's own front that have no work to do here.

Each is accepted if Headrace already behaves as it asks, and otherwise refused with the way to go.
"""

import argparse
from typing import Any

from shared.errors import StartError

_HARMLESS_SWITCHES = (
    *("enable-prompt-tokens-details", "enable-tokenizer-info-endpoint", "enable-log-deltas"),
    *("disable-log-stats", "disable-log-requests"),
    *("disable-frontend-multiprocessing", "log-error-stack"),
    "enable-request-id-headers",
)

_REFUSED = {
    "put a reverse proxy in front for that": (
        *("middleware", "h11-max-incomplete-event-size", "h11-max-header-count"),
    ),
    "use HTTP, with --host and --port": ("grpc", "grpc-port"),
    "use --enable-log-requests, which logs prompts but not answers": ("enable-log-outputs",),
    "send images as data URLs, or use --allowed-media-domains": ("allowed-local-media-path",),
    "use vLLM's --mm-processor-kwargs for all requests": ("trust-request-mm-kwargs",),
    "set `strict` on each tool in the request": ("tool-strict-level",),
    "there is one front; use --replicas or `headrace worker` for more engines": (
        *("api-server-count", "headless", "enable-scale-out", "data-parallel-supervisor-port"),
    ),
    "there is no equivalent, so leave it out": (
        *("tool-server", "tokens-only", "enable-offline-docs"),
        *("enable-per-request-metrics", "enable-server-load-tracking", "fingerprint-mode"),
        *("fingerprint-value", "cohere-format", "cohere-is-reasoning-model"),
        *("anthropic-disabled-thinking-effort", "enable-flash-late-interaction"),
    ),
}


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise StartError(f"vLLM's {flag} is not supported: {self.const}")


def add_vllm_front_flags(parser: argparse.ArgumentParser) -> None:
    def add(name: str, **options: Any) -> None:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)

    for name in _HARMLESS_SWITCHES:
        add(name, action=argparse.BooleanOptionalAction)
    add("uvicorn-log-level", dest="log_level", type=_level, default=argparse.SUPPRESS)
    for advice, names in _REFUSED.items():
        for name in names:
            add(name, action=_Refuse, nargs="*", const=advice)
            add(f"no-{name}", action="store_true")  # a config file's `false`


def _level(name: str) -> str:
    levels = {"trace": "debug", "critical": "error"} | {
        n: n for n in ("debug", "info", "warning", "error")
    }
    if name not in levels:
        raise argparse.ArgumentTypeError(f"{name!r} is not a level")
    return levels[name]
