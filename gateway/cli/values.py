"""Readers for the values of flags."""

import json
import re
from argparse import ArgumentTypeError
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gateway.api.openai.ruled_out import CAN_BE_DISABLED
from gateway.paths import from_home
from shared.settings import read_size

MAX_REPLICAS = 256


def count(text: str) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def port(text: str) -> int:
    if count(text) > 65535:
        raise ArgumentTypeError(f"{text} is more than 65535")
    return int(text)


def replicas(text: str) -> int:
    if count(text) > MAX_REPLICAS:
        raise ArgumentTypeError(f"{text} is more than {MAX_REPLICAS}")
    return int(text)


def seconds(text: str) -> float:
    if not (number := re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?s?", text.strip())):
        raise ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(number[1])


def ample_seconds(text: str) -> float:
    """For a time that a healthy system must not reach by chance."""
    if seconds(text) < 1:
        raise ArgumentTypeError("must be at least 1 second")
    return seconds(text)


def size(text: str) -> int:
    try:
        return read_size(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a size, such as 65536, 64M or 1G") from None


def path(text: str) -> Path | None:
    """Empty, as from a variable that is not set, it means none."""
    return from_home(text) if text else None


def networks(text: str) -> list[IPv4Network | IPv6Network]:
    try:
        return [ip_network(word, strict=False) for word in words(text)]
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def engine(text: str) -> str:
    if text.lower() in ("auto", "vllm", "portable"):
        return text.lower()
    if ":" not in text:
        raise ArgumentTypeError(f"{text!r} is not auto, vllm, portable or module:Class")
    return text


def json_object(text: str) -> dict[str, Any]:
    value = _json(text)
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def words(text: str) -> list[str]:
    """A JSON list, as vLLM takes it, or plain words with commas."""
    listed = _json(text) if text.lstrip().startswith("[") else text.split(",")
    return [word for item in listed if (word := str(item).strip())]


def origins(text: str) -> list[str]:
    """A browser sends an origin in lower case, with no slash at its end."""
    return [origin.lower().rstrip("/") for origin in words(text)]


def domains(text: str) -> list[str]:
    names = [urlsplit(word if "://" in word else f"//{word}").hostname for word in words(text)]
    if any(not name or "*" in name for name in names):
        raise ArgumentTypeError(f"{text!r} is not a list of exact host names")
    return list(map(str, names))


def option_names(text: str) -> list[str]:
    names = [word.replace("-", "_") for word in words(text)]
    for name in names:
        if name not in CAN_BE_DISABLED:
            raise ArgumentTypeError(f"{name!r} is not one of {', '.join(sorted(CAN_BE_DISABLED))}")
    return names


def lora_module(text: str) -> tuple[str, str]:
    if text.lstrip().startswith("{"):
        module = json_object(text)
        name, path = module.get("name"), module.get("path")
    else:
        name, _, path = text.partition("=")
    if not name or not path:
        raise ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return str(name), str(path)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not valid JSON: {error}") from None
