"""Models that were added at run time: their stored list, and what an entry may ask for."""

import difflib
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from gateway.config.file import model_layer
from gateway.config.flags import Layer, split_flags
from gateway.config.options import options_of
from gateway.config.schema import ModelConfig
from shared.control import BUILT_IN_ENGINES
from shared.errors import StartError

FILE, FORMAT = "models.json", 1

T = TypeVar("T")
Entry = dict[str, Any]  # as in the config file's `models`

# These are about one model, so an added model does not get them from the server's.
_OWN_SETTINGS = {
    *("model", "served-model-name", "lora-modules", "chat-template", "profiles"),
    *("enable-rl", "ray-address", "ray-resources"),
}
_OWN_FLAGS = {
    *("revision", "code-revision", "tokenizer", "tokenizer-revision", "hf-config-path"),
    *("hf-overrides", "speculative-config", "quantization", "runner", "convert", "pooler-config"),
}
# Many of vLLM's flags name code to import, and each version has more. These do not.
_SAFE_FLAGS = {
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "kv-cache-dtype", "block-size"),
    *("cpu-offload-gb", "tensor-parallel-size", "pipeline-parallel-size", "enable-expert-parallel"),
    *("max-num-batched-tokens", "enable-prefix-caching", "enable-chunked-prefill", "enforce-eager"),
    *("enable-lora", "max-loras", "max-cpu-loras", "max-lora-rank", "lora-dtype", "max-logprobs"),
    "logprobs-mode",
    *("revision", "tokenizer", "tokenizer-revision", "quantization", "runner", "convert", "seed"),
    *("generation-config", "override-generation-config", "limit-mm-per-prompt", "device"),
}
_RUNS_CODE = re.compile(r"remote-code|plugin|-cls$")
_ONLY_IN_THE_CONFIG = ("enable-rl", "ray-address", "ray-resources")


class AddedModelError(StartError):
    pass


class ModelEdit(Struct, frozen=True):
    add: Entry | None = None
    remove: str | None = None  # a first name


class _Stored(Struct):
    format: int = FORMAT
    models: list[Entry] = []


def read_entries(text: str, path: Path) -> list[Entry]:
    return decode_stored(text or "{}", _Stored, path).models


def edited(entries: list[Entry], edit: ModelEdit) -> str:
    """The file's new text."""
    entries = [entry for entry in entries if first_name(entry) != edit.remove]
    stored = _Stored(models=[*entries, edit.add] if edit.add else entries)
    return msgspec.json.format(msgspec.json.encode(stored)).decode() + "\n"


def decode_stored(text: str, kind: type[T], path: Path) -> T:
    try:
        if (found := msgspec.json.decode(text, type=dict).get("format", FORMAT)) != FORMAT:
            raise StartError(f"{path} has format {found}, and this Headrace reads only {FORMAT}")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise StartError(f"{path} is damaged ({error}): restore it, or delete it") from None


def first_name(entry: Entry) -> str:
    values = model_layer("", entry).values
    return str(values.get("served-model-name", [values["model"]])[0])


def added_layer(entry: Entry, server: Layer, engines: set[str]) -> Layer:
    """`server` is what all models share, and `engines` are those that the config names."""
    own = model_layer("", entry)
    shared = {name: value for name, value in server.values.items() if name not in _OWN_SETTINGS}
    engine = own.values.get("engine", inherited := shared.get("engine", "auto"))
    flags = [flag for flag in split_flags(server.engine_flags) if engine == inherited]
    _require_safe(own, engine, server, engines)
    words = [
        w for name, _, words in flags if name.partition(".")[0] not in _OWN_FLAGS for w in words
    ]
    return Layer(shared, words).under(own)


def _require_safe(own: Layer, engine: str, server: Layer, engines: set[str]) -> None:
    """An admin key manages a server. It must not be a way to run code on that machine."""
    refused = [name for name in _ONLY_IN_THE_CONFIG if own.values.get(name)]
    if engine not in (*BUILT_IN_ENGINES, *engines):
        refused.append("engine")
    if own.values.get(plugin := "tool-parser-plugin") not in (None, server.values.get(plugin)):
        refused.append(plugin)
    given = [(name, values) for name, values, _ in split_flags(server.engine_flags)]
    for name, values, _ in split_flags(own.engine_flags):
        if engine in BUILT_IN_ENGINES:
            is_safe = name.removeprefix("no-") in _SAFE_FLAGS
        else:  # the flags of the operator's own engine
            is_safe = not _RUNS_CODE.search(name)
        if not (is_safe or name == "no-trust-remote-code" or (name, values) in given):
            refused.append(name)
    if refused:
        flag = refused[0][:80]
        known = _SAFE_FLAGS | options_of(ModelConfig).keys() - {flag}
        meant = difflib.get_close_matches(flag, known, 1, cutoff=0.85)
        hint = f"; did you mean --{meant[0]}?" if meant else ""
        raise StartError(
            f"--{flag} is unknown, or is allowed at run time only as the server was started{hint}"
        )
