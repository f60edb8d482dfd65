"""A LoRA adapter's files. They are known by their content, so no job goes on with other weights."""

import hashlib
import shutil
from pathlib import Path

from msgspec import Struct

MAX_ADAPTER_BYTES = 8 * 2**30

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFiles(Struct, frozen=True, array_like=True):
    digest: str
    sources: tuple[str, ...]  # folders, or a name on the hub, that may have them


def copy_adapter(source: Path, target: Path) -> str:
    """Gives the digest of the copy. Raises `OSError` or `ValueError`."""
    weights = next((source / name for name in WEIGHTS if (source / name).is_file()), None)
    if not (weights and (source / CONFIG).is_file()):
        raise ValueError(f"{source} needs both {CONFIG} and {WEIGHTS[0]}")
    if (source / CONFIG).stat().st_size + weights.stat().st_size > MAX_ADAPTER_BYTES:
        raise ValueError(f"it is larger than {MAX_ADAPTER_BYTES // 2**30} GiB")
    target.mkdir(0o700, parents=True)
    digest = hashlib.sha256()
    for file in (source / CONFIG, weights):
        with Path(shutil.copyfile(file, target / file.name)).open("rb") as copy:
            digest.update(hashlib.file_digest(copy, "sha256").digest())
    return digest.hexdigest()[:32]
