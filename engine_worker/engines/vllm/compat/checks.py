"""Which vLLM this is, and whether it still has what a patch depends on."""

from typing import Any, NoReturn

import vllm

from shared.errors import StartError

OLDEST, NEWEST = (0, 32), (0, 36)
VERSION: tuple[int, ...] = tuple(vllm.__version_tuple__[:2])


def require(owner: Any, *names: str) -> None:
    """Setting an attribute that vLLM no longer reads would raise nothing, and do nothing."""
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            refuse(f"`{getattr(owner, '__name__', kind.__name__)}.{name}`")


def refuse(missing: str) -> NoReturn:
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
    raise StartError(
        f"vLLM {vllm.__version__} has no {missing}, which Headrace needs. It supports vLLM "
        f"{oldest} to {newest}"
    )
