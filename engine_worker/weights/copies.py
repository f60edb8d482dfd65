"""A machine's copies of updated weights. They outlast any worker, and go with the supervisor.

A copy is a folder of safetensors files, whose index has the newest tensors last. It gets its name
only when it is whole.
"""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import save_file

_INDEX, _DIGEST, _DRAFT = "index.json", "digest", "draft"
_WHOLE, _SHARDS = "model.safetensors", "model.safetensors.index.json"

Index = dict[str, Path]  # each tensor's file


class Draft:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index: Index = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """With a file for each, a later copy can share those that it does not replace."""
        require_numbers(name, tensor)
        file = self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.safetensors"
        save_file({name: tensor.cpu()}, file)
        self.index.pop(name, None)
        self.index[name] = file


class Copies:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, copy: str) -> Path:
        return self.folder / copy

    def keep_only(self, *copies: str) -> None:
        for path in self.folder.iterdir():
            if path.is_dir() and path.name not in copies:
                shutil.rmtree(path, ignore_errors=True)

    def begin(self, latest: str) -> Draft:
        """So there are never more than two."""
        self.keep_only(latest)
        (folder := self.folder / _DRAFT).mkdir()
        return Draft(folder)

    def commit(self, draft: Draft, copy: str, latest: str = "") -> None:
        earlier = read_index(self.path(latest)) if latest else {}
        kept = {name: file for name, file in earlier.items() if name not in draft.index}
        for file in set(kept.values()):
            (draft.folder / file.name).hardlink_to(file)
        names = {name: file.name for name, file in (kept | draft.index).items()}
        (draft.folder / _INDEX).write_bytes(msgspec.json.encode(names))
        draft.folder.rename(self.path(copy))

    def copy_checkpoint(
        self, source: Path, copy: str, latest: str, check: Callable[[Index, str], None]
    ) -> str:
        """Only the first worker to ask does the work. Gives a digest, which `check` also gets."""
        self.folder.mkdir(0o700, exist_ok=True)
        with FileLock(self.folder / "lock"):
            if not self.path(copy).exists():
                draft = self.begin(latest)
                try:
                    digest = _copy_files(source, draft)
                    check(draft.index, digest)
                    (draft.folder / _DIGEST).write_text(digest)
                    self.commit(draft, copy)
                finally:
                    shutil.rmtree(draft.folder, ignore_errors=True)
            return (self.path(copy) / _DIGEST).read_text()


def require_numbers(name: str, tensor: torch.Tensor) -> None:
    """One NaN would fail every answer, on every replica and after every restart."""
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.isnan().any():
        raise ValueError(f"{name} has NaN values")


def read_index(copy: Path) -> Index:
    names = msgspec.json.decode((copy / _INDEX).read_bytes())
    return {name: copy / file for name, file in names.items()}


def checkpoint_files(folder: Path) -> list[Path]:
    """As `save_pretrained` writes them. A folder may also hold shards of an earlier save."""
    if (whole := folder / _WHOLE).exists():
        return [whole]
    if (index := folder / _SHARDS).exists():
        shards = msgspec.json.decode(index.read_bytes())["weight_map"].values()
        return sorted({folder / Path(shard).name for shard in shards})
    return sorted(folder.glob("*.safetensors"))


def index_of(files: list[Path]) -> Index:
    index: Index = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                index |= dict.fromkeys(opened.keys(), file)
        except Exception as error:
            raise ValueError(f"{file.name} is cut short or damaged ({error})") from error
    return index


def _copy_files(source: Path, draft: Draft) -> str:
    def stamps() -> list[tuple[int, int, int]]:
        return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files)]

    files = _files_to_copy(source)
    before, digest = stamps(), hashlib.sha256()
    copies = [shutil.copyfile(file, draft.folder / file.name) for file in files]
    if stamps() != before:
        raise ValueError("its files changed while they were read")
    draft.index = index_of(copies)
    for copy in copies:
        with copy.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:32]


def _files_to_copy(source: Path) -> list[Path]:
    if source.is_file():
        raise ValueError(f"{source} is a file: give the folder that has it")
    if not source.is_dir():
        raise ValueError(f"there is no folder {source}")
    if (source / "adapter_config.json").exists():
        raise ValueError(f"{source} holds an adapter: merge it, or use /v1/load_lora_adapter")
    if (source / _WHOLE).exists() and (source / _SHARDS).exists():
        raise ValueError(f"{source} has both {_WHOLE} and shards: delete the older")
    if not (files := checkpoint_files(source)):
        raise ValueError(f"{source} has no safetensors files, as save_pretrained writes them")
    if absent := [file for file in files if not file.is_file()]:
        raise ValueError(f"there is no file {absent[0]}")
    return files
