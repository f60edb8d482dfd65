"""Fetches adapters and weights from the hub, and watches a download."""

import argparse
import contextlib
import os
import re
import sys
from pathlib import Path

from shared.errors import StartError

ADAPTER_FILES = ["adapter_*", "token*", "*tokens*.json", "vocab*", "merges.txt", "chat_template*"]
HUB_SECONDS = 15
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def adapter_folder(name: str, revision: str | None = None) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    if Path(name).exists():
        raise ValueError(f"{name} is a file: give the folder that has it")
    if name.startswith(("/", ".")) or name.count("/") != 1:
        raise ValueError(f"there is no folder {name}")
    from huggingface_hub import snapshot_download  # a worker with its own engine may not have it

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=ADAPTER_FILES))
    except OSError as error:
        raise ValueError(f"{name} is no folder, and the hub did not give it: {error}") from error


def require_folder_if_a_path(model: str) -> None:
    """Libraries would take it for a name on the hub, and complain of that."""
    is_path = model.startswith(("/", ".")) or (model.count("/") > 1 and "://" not in model)
    if is_path and not Path(model).exists():
        raise StartError(f"cannot load {model!r}: there is no such folder. Check the path")
    if model.startswith(("http://", "https://")):
        name = "/".join(model.split("/")[3:5])
        raise StartError(f"a model is a folder or a name on the hub, not a URL. Try {name!r}")


def require_hub_if_needed(model: str, flags: list[str]) -> None:
    """With no network, a library would retry for a minute, and fill the log as it did."""
    from huggingface_hub import model_info

    if _comes_from_hub(model, _download_options(flags)) and not _is_cached(model):
        try:
            model_info(model, timeout=HUB_SECONDS)
        except Exception as error:  # the hub's HTTP library depends on its version
            if type(error).__name__ in ("ConnectError", "ConnectTimeout"):
                raise


def download_weights(model: str, flags: list[str]) -> None:
    """Ahead of the engine, and only files that either one is sure to want.

    It raises only if no engine could load the model.
    """
    from huggingface_hub import list_repo_files, snapshot_download

    require_folder_if_a_path(model)
    if not _comes_from_hub(model, options := _download_options(flags)):
        return
    try:
        names = list_repo_files(model, revision=options.revision)
    except Exception:  # the hub has many kinds
        if _is_cached(model):
            return
        raise
    # Mistral's repositories have the weights twice, and the engines choose differently.
    if not any(name.startswith("consolidated") for name in names):
        with contextlib.suppress(Exception):  # the engine tries again, and says what is wrong
            snapshot_download(model, revision=options.revision, allow_patterns="model*.safetensors")


def _download_options(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--revision", "--download-dir", "--load-format"):
        parser.add_argument(flag, nargs="?")
    return parser.parse_known_args(flags)[0]


def _comes_from_hub(model: str, options: argparse.Namespace) -> bool:
    is_elsewhere = options.download_dir or options.load_format or os.getenv("VLLM_USE_MODELSCOPE")
    return not (is_elsewhere or Path(model).exists()) and bool(_HUB_NAME.fullmatch(model))


def _is_cached(model: str) -> bool:
    from huggingface_hub import constants

    return any(Path(constants.HF_HUB_CACHE, _cache_name(model)).glob("snapshots/*/*"))


def _cache_name(model: str) -> str:
    return f"models--{model.replace('/', '--')}"


class DownloadMeter:
    """It looks at the hub's cache, as each engine and each version reports in its own way."""

    def __init__(self, model: str) -> None:
        self._folder = _cache_name(model)
        self._before: dict[str, int] | None = None  # an earlier download may have left parts

    def read(self) -> int | None:
        """The model's bytes on disk, while a download adds to them."""
        # To import it from this thread could deadlock with the engine's own imports.
        cache = getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", None)
        if cache is None:
            return None
        sizes = {}
        with contextlib.suppress(OSError):
            for file in Path(cache, self._folder, "blobs").iterdir():
                with contextlib.suppress(OSError):  # it has just been renamed
                    sizes[file.name] = 512 * file.stat().st_blocks  # a part may have holes
        self._before = before = sizes if self._before is None else self._before
        parts = {name for name in sizes if name.endswith(".incomplete")}
        stale = {name for name in parts if sizes[name] == before.get(name)}
        return sum(sizes[name] for name in sizes.keys() - stale) if parts - stale else None
