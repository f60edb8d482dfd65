"""The flags of vLLM's own front that have no work to do here.

Each is accepted if Headrace already behaves as it asks, and otherwise refused with the way to go.
"""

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


def without_vllm_front_flags(words: list[str]) -> list[str]:
    advice = {f"--{name}": text for text, names in _REFUSED.items() for name in names}
    for word in words:
        if (flag := word.partition("=")[0]) in advice:
            raise StartError(f"vLLM's {flag} is not supported: {advice[flag]}")
    switches = [f"--{name}" for name in _HARMLESS_SWITCHES]
    dropped = {*switches, *(f"--no-{flag[2:]}" for flag in (*switches, *advice))}
    return [word for word in words if word not in dropped]
