"""What sentence-transformers saved beside a model, where an engine's own library would miss it."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file


def template_options(model: str, revision: str | None) -> dict[str, Any] | None:
    """None unless text goes through the chat template."""
    module = saved_json(model, "sentence_bert_config.json", revision)
    if "message" not in (module.get("modality_config") or {}):
        return None
    return dict((module.get("processing_kwargs") or {}).get("chat_template", {}))


def saved_activation(model: str, revision: str | None) -> str | None:
    """A cross-encoder's, as the full name of a class."""
    settings: dict[str, str] = saved_json(model, "config_sentence_transformers.json", revision)
    return settings.get("activation_fn")


def saved_json(model: str, name: str, revision: str | None) -> Any:
    """Empty if the model has no such file."""
    try:
        path = cached_file(model, name, revision=revision)
    except (OSError, ValueError):  # the second for a name that is not of the hub's form
        return {}
    return json.loads(Path(path).read_bytes()) if path else {}
