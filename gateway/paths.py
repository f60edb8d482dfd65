"""Paths as the operator gives them."""

import os
from pathlib import Path


def from_home(name: str) -> Path:
    """As in a shell, a tilde with no such user after it stays as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def default_state_dir() -> Path:
    return from_home(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "headrace"
