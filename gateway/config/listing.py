"""A config as plain values, by the names that the config file uses."""

import re
from enum import Enum
from typing import Any

import msgspec

from gateway.config.options import options_of
from gateway.config.schema import KeyConfig, ModelConfig, Section, ServerConfig

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(r"secret|passw|credential|key|token(?![a-z-])", re.I)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\S*")


def server_settings(config: ServerConfig) -> dict[str, Any]:
    """Without the keys and the models."""
    return {n: v for n, v in _options(config).items() if n not in ("api-key", "admin-key")}


def model_settings(model: ModelConfig) -> dict[str, Any]:
    profiles = msgspec.to_builtins(model.profiles.all)
    return _options(model) | {"profiles": profiles, "engine-flags": model.engine_flags}


def key_settings(key: KeyConfig) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in msgspec.to_builtins(key).items()}


def without_secrets(config: ServerConfig) -> dict[str, Any]:
    keys = [key_settings(key) | {"key": HIDDEN} for key in config.keys]
    models = [
        _without_url_secrets(model_settings(model) | {"engine-flags": _flags(model.engine_flags)})
        for model in config.models
    ]
    return _without_url_secrets(server_settings(config)) | {"keys": keys, "models": models}


def _flags(words: list[str]) -> list[str]:
    """An engine's flags are not known here, so any that may hold a secret is hidden."""
    shown, is_secret = [], False
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            is_secret = bool(_SECRET_NAME.search(name))
            hides = equals and (is_secret or _SECRET_NAME.search(value))
            shown.append(f"{name}={HIDDEN}" if hides else word)
        else:
            shown.append(HIDDEN if is_secret or _SECRET_NAME.search(word) else word)
    return [_URL_SECRETS.sub(HIDDEN, word) if "://" in word else word for word in shown]


def _without_url_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _URL_SECRETS.sub(HIDDEN, value) if re.match(r"\w+://", str(value)) else value
        for name, value in settings.items()
    }


def _options(config: ServerConfig | ModelConfig) -> dict[str, Any]:
    sections = {type(s): s for s in msgspec.structs.astuple(config) if isinstance(s, Section)}
    return {
        name: _plain(getattr(sections[option.section], name.replace("-", "_")))
        for name, option in options_of(type(config)).items()
    }


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, Enum) else msgspec.to_builtins(value, enc_hook=str)
