"""The settings with which each coding agent uses a server, and knows how long its context is."""

import json
from collections.abc import Callable
from typing import NamedTuple

KEY_VARIABLE = "HEADRACE_API_KEY"
# The part of the context at which to compact. The rest is for one more turn and the summary.
COMPACT_AT = 0.75
# Claude Code compacts this far below its window, less the answer's tokens, up to the second number.
CLAUDE_MARGIN_TOKENS, CLAUDE_ANSWER_MARGIN_TOKENS = 13_000, 20_000


class Target(NamedTuple):
    url: str
    model: str
    context_tokens: int


class Launch(NamedTuple):
    command: list[str]
    key_variable: str
    variables: dict[str, str] = {}
    unset: tuple[str, ...] = ()


class Agent(NamedTuple):
    package: str  # on npm
    least_context_tokens: int  # its own prompt, and room for some work
    launch: Callable[[Target, list[str]], Launch]


def _claude(target: Target, arguments: list[str]) -> Launch:
    tiers = (f"DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    models = [f"ANTHROPIC_{name}" for name in ("MODEL", "SMALL_FAST_MODEL", *tiers)]
    answer_tokens = min(32_000, target.context_tokens // 8)
    margin = CLAUDE_MARGIN_TOKENS + min(answer_tokens, CLAUDE_ANSWER_MARGIN_TOKENS)
    # In a small context that margin would leave no room to work, so the window is overstated.
    window = max(target.context_tokens, int(COMPACT_AT * target.context_tokens) + margin)
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys([*models, "CLAUDE_CODE_SUBAGENT_MODEL"], target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(answer_tokens),
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # or a settings file could name another server
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # These would send the requests elsewhere, or send this server another's secrets.
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE"))
    secrets = "ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN"
    return Launch(["claude", *arguments], "ANTHROPIC_AUTH_TOKEN", variables, (*clouds, *secrets))


def _codex(target: Target, arguments: list[str]) -> Launch:
    provider = {"name": "Headrace", "base_url": f"{target.url}/v1", "env_key": KEY_VARIABLE}
    settings = {
        "model": target.model,
        "model_provider": "headrace",
        **{f"model_providers.headrace.{name}": value for name, value in provider.items()},
        "model_context_window": target.context_tokens,
        "model_auto_compact_token_limit": int(COMPACT_AT * target.context_tokens),
        "web_search": "disabled",
        "analytics.enabled": False,
        "check_for_update_on_startup": False,
    }
    # For these values, JSON is TOML.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    flags = [word for pair in pairs for word in ("-c", pair)]
    return Launch(["codex", *flags, *arguments], KEY_VARIABLE)


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", 32_000, _claude),
    "codex": Agent("@openai/codex", 16_000, _codex),
}
