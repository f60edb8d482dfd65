"""Which version of a model the hub's name stood for when it was loaded."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError


def hub_commit(model: str, revision: str | None) -> str:
    """Empty for a model from anywhere else."""
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except HFValidationError:
        return ""
    return Path(config).parent.name if isinstance(config, str) else ""
