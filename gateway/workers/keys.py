"""The CURVE keys of the link. Each side has its own secret key, and the other's public one."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import zmq

from shared.errors import StartError

Role = Literal["front", "worker"]
_Z85 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-zA-Z.:+=^!/*?&<>()\[\]{}@%$#-]{40}\Z")]


class LinkKey(msgspec.Struct, frozen=True):
    format: Literal[1]
    role: Role
    secret: _Z85
    peer: _Z85

    def __repr__(self) -> str:
        return f"<the {self.role}'s link key>"


def make_keys() -> tuple[LinkKey, LinkKey]:
    """The front's and the workers'."""
    front_public, front_secret = (key.decode() for key in zmq.curve_keypair())
    worker_public, worker_secret = (key.decode() for key in zmq.curve_keypair())
    front = LinkKey(1, "front", front_secret, worker_public)
    return front, LinkKey(1, "worker", worker_secret, front_public)


def write_keys(folder: Path) -> list[Path]:
    keys = {folder / f"{key.role}.key": key for key in make_keys()}
    if taken := next(filter(os.path.lexists, keys), None):
        raise StartError(f"{taken} exists, and new keys would lock out those who have the old")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, key in keys.items():
            path.touch(0o600, exist_ok=False)
            path.write_bytes(msgspec.json.encode(key) + b"\n")
    except OSError as error:
        raise StartError(f"cannot write keys in {folder}: {error.strerror}") from error
    return list(keys)


def read_key(path: Path, role: Role) -> LinkKey:
    try:
        key = msgspec.json.decode(path.read_text("utf-8-sig"), type=LinkKey)
        zmq.curve_public(key.secret.encode())
    except OSError as error:
        raise StartError(f"cannot read --link-key {path}: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError, zmq.ZMQError):
        raise StartError(f"--link-key {path} is not a file from `headrace link-keys`") from None
    if key.role != role:
        raise StartError(f"--link-key {path} is for a {key.role}: use {role}.key here")
    return key
