"""Reads the text of a flag or of the config file as a value, or raises `ValueError`."""

import json
import math
import os
import re
import ssl
from collections.abc import Callable
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from shared.settings import read_size

MAX_REPLICAS = 256
LAST_TIME = 253_402_300_799  # the end of the year 9999, in Unix time
_CERT_REQS = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
_OTLP_GRPC_PORT = 4317
_LEVELS = {"trace": "debug", "critical": "error"}  # uvicorn's

# What --disable-options may name, each with the values that ask for nothing.
CAN_BE_DISABLED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "temperature", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "min_tokens", "presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "echo"), (False,)),
    **dict.fromkeys(("tools", "bad_words", "allowed_token_ids"), ([],)),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "structured_outputs"), ()),
    "top_k": (0, -1),
    "seed": (-1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
}

Network = IPv4Network | IPv6Network


class Read(NamedTuple):
    """How a setting is read. With `nargs`, it takes several texts, and joins their lists."""

    from_text: Callable[[str], Any]
    metavar: str
    nargs: Literal["*", "+"] | None = None


def count(text: str) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", text.strip()):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ValueError("must be at least 1")
    return int(text)


def port(text: str) -> int:
    if count(text) > 65535:
        raise ValueError(f"{text} is more than 65535")
    return int(text)


def replicas(text: str) -> int:
    if count(text) > MAX_REPLICAS:
        raise ValueError(f"{text} is more than {MAX_REPLICAS}")
    return int(text)


def seconds(text: str) -> float:
    if not (number := re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?s?", text.strip())):
        raise ValueError(f"{text!r} is not a number of seconds")
    return float(number[1])


def timeout(text: str) -> float:
    """For a time that a healthy system must not reach by chance."""
    if seconds(text) < 1:
        raise ValueError("must be at least 1 second")
    return seconds(text)


def days(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d*)?|\.\d+", number := text.strip()) or not float(number):
        raise ValueError(f"{text!r} is not a number of days above 0")
    return float(number)


def size(text: str) -> int:
    try:
        return read_size(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a size, such as 65536, 64M or 1G") from None


def engine_count(text: str) -> str:
    """The engine reads it. This finds a mistake before the engine has taken its time to start."""
    if text not in ("auto", "-1"):
        try:
            read_size(text)
        except ValueError:
            raise ValueError(f"{text!r} is not a number from 1 up, such as 4096 or 32K") from None
    return text


def path(text: str) -> Path | None:
    """Empty, as from a variable that is not set, it means none."""
    return from_home(text) if text else None


def networks(text: str) -> list[Network]:
    return [ip_network(word, strict=False) for word in words(text)]


def engine(text: str) -> str:
    if text.lower() in ("auto", "vllm", "portable"):
        return text.lower()
    if ":" not in text:
        raise ValueError(f"{text!r} is not auto, vllm, portable or module:Class")
    return text


def json_object(text: str) -> dict[str, Any]:
    value = _json(text)
    if not isinstance(value, dict):
        raise ValueError(f"{text!r} is not a JSON object")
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
        raise ValueError(f"{text!r} is not a list of exact host names")
    return list(map(str, names))


def option_names(text: str) -> list[str]:
    names = [word.replace("-", "_") for word in words(text)]
    for name in names:
        if name not in CAN_BE_DISABLED:
            raise ValueError(f"{name!r} is not one of {', '.join(sorted(CAN_BE_DISABLED))}")
    return names


def adapter(text: str) -> list[tuple[str, str]]:
    if text.lstrip().startswith("{"):
        module = json_object(text)
        name, path = module.get("name"), module.get("path")
    else:
        name, _, path = text.partition("=")
    if not name or not path:
        raise ValueError(f"{text!r} is not NAME=PATH")
    return [(str(name), model(str(path)))]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not valid JSON: {error}") from None


def from_home(name: str) -> Path:
    """As in a shell, a tilde with no such user after it stays as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def state_dir(chosen: Path | None) -> Path:
    return chosen or from_home(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "headrace"


def tls_file(text: str) -> Path:
    """Empty, as from a variable that is not set, it must not turn TLS off."""
    if not text.strip():
        raise ValueError("is empty: name a file, or leave the flag out")
    return from_home(text)


def root_path(text: str) -> str:
    parts = list(filter(None, text.strip().split("/")))
    if not all(re.fullmatch(r"[\w~.-]+", part, re.ASCII) and part.strip(".") for part in parts):
        raise ValueError(f"{text!r} is not a plain path, such as /llm")
    return "".join(f"/{part}" for part in parts)


def cert_reqs(text: str) -> ssl.VerifyMode:
    for name, mode in _CERT_REQS.items():
        if text.strip().lower().removeprefix("cert_") in (name, str(mode.value)):
            return mode
    raise ValueError(f"{text!r} is not none, optional, required, 0, 1 or 2")


def traces_endpoint(text: str) -> str | None:
    if not (text := text.strip()):
        return None
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == _OTLP_GRPC_PORT:
        raise ValueError("spans go by HTTP, not gRPC: give a URL such as http://host:4318")
    return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()


def address(text: str) -> str:
    text = text.strip().rstrip("/")
    try:
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        if url.scheme == "tcp" and url.port is not None and not (url.path or url.username):
            host = "0.0.0.0" if url.hostname in (None, "*") else str(url.hostname)
            host.encode("idna")  # as a look-up would, which refuses an empty or overlong label
            return f"tcp://[{host}]:{url.port}" if ":" in host else f"tcp://{host}:{url.port}"
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not tcp://HOST:PORT")


def resources(text: str) -> dict[str, float]:
    amounts = {}
    for name, amount in json_object(text).items():
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            raise ValueError(f"{name!r} needs a number")
        amounts[name.upper() if name.upper() in ("CPU", "GPU") else name] = float(amount)
    return amounts


def one_word(text: str) -> list[str]:
    return [text]


def model(name: str) -> str:
    """No shell expands a tilde in a config file, or after NAME=."""
    return str(from_home(name)) if name.startswith("~/") else name


def choice(choices: tuple[str, ...], text: str) -> str:
    if text.lower() not in choices:
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
    return text.lower()


def log_level(text: str) -> str:
    return choice(("debug", "info", "warning", "error"), _LEVELS.get(text.lower(), text))


def server_root(url: str) -> str:
    root = url.strip().rstrip("/").removesuffix("/v1")
    return root if "://" in root else f"http://{root}"
