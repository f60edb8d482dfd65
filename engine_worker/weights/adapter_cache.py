"""Merged models in the state folder."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from msgspec.structs import replace
from transformers.utils.peft_utils import find_adapter_config_file

from engine_worker import log
from engine_worker.weights.download import ADAPTER_FILES, adapter_folder
from shared.disk import sync_to_disk
from shared.errors import StartError
from shared.settings import EngineSettings

MAX_MERGED_MODELS = 4
MERGE_VERSION = 2  # raise it when a merge comes to write something else


def with_adapter_merged(settings: EngineSettings, engine: str) -> EngineSettings:
    """If the model is an adapter, the same settings for its merged form."""
    flags = _relevant_flags(settings.flags)
    if not find_adapter_config_file(settings.model, revision=flags.revision):
        return settings
    adapter = adapter_folder(settings.model, flags.revision)
    if (adapter / "config.json").exists() and any(adapter.glob("model*.safetensors*")):
        return settings  # a whole model that also carries an adapter
    # Rounding merged weights to 16 bits and running them in 32 would lose much of the adapter.
    wide = flags.dtype in ("float32", "float") or (flags.dtype, engine) == ("auto", "portable")
    dtype = "float32" if wide else "auto"
    store = Path(settings.state_dir, "merged")
    merged = store / _fingerprint(adapter, dtype)
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(store / "lock"):
        if not merged.exists():
            log.info("Merging %s into its base model, in %s", settings.model, merged)
            _merge(adapter, merged, dtype, flags.trust_remote_code)
        merged.touch()
        _drop_least_recently_used(store)
    return replace(settings, model=str(merged))


def _relevant_flags(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dtype", nargs="?", default="auto")
    parser.add_argument("--revision", nargs="?")
    parser.add_argument("--trust-remote-code", action=argparse.BooleanOptionalAction)
    return parser.parse_known_args(flags)[0]


def _fingerprint(adapter: Path, dtype: str) -> str:
    """By content, so that an adapter that was trained further in place is merged again."""
    digest = hashlib.sha256(f"{MERGE_VERSION} {dtype}".encode())
    for path in sorted({path for pattern in ADAPTER_FILES for path in adapter.glob(pattern)}):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    base = json.loads((adapter / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if not base:
        raise StartError(f"{adapter}/adapter_config.json names no base model")
    for path in sorted(Path(base).glob("*.safetensors")):  # a local base can change too
        digest.update(str(path.stat().st_mtime_ns).encode())
    return digest.hexdigest()[:24]


def _merge(adapter: Path, merged: Path, dtype: str, trust_remote_code: bool) -> None:
    """The result gets its name only when it is whole and on disk."""
    draft = merged.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    # In a process of its own, which gives its memory back before the engine asks for any.
    command = [sys.executable, "-P", "-m", "engine_worker.weights.merge_adapter"]
    arguments = [str(adapter), str(draft), dtype, "trust" if trust_remote_code else ""]
    result = subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        shutil.rmtree(draft, ignore_errors=True)
        reason = result.stdout or f"the merge ended with status {result.returncode}"
        raise StartError(f"cannot merge the adapter {adapter}: {reason}")
    for path in draft.iterdir():
        if path.is_file():
            sync_to_disk(path)
    draft.rename(merged)


def _drop_least_recently_used(store: Path) -> None:
    draft = store / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    models = [path for path in store.iterdir() if path.is_dir()]
    for path in sorted(models, key=lambda path: path.stat().st_mtime)[:-MAX_MERGED_MODELS]:
        shutil.rmtree(path.rename(draft))  # renamed first, so that no half of it keeps its name
