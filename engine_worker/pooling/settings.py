"""What sentence-transformers saved beside a model, where an engine's own library would miss it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.hub import cached_file


class SentenceSettings(NamedTuple):
    # If text goes through the chat template, the options for that.
    template_options: dict[str, Any] | None
    activation: str | None  # a cross-encoder's, as the full name of a class


def sentence_settings(model: str, revision: str | None) -> SentenceSettings:
    module = saved_json(model, "sentence_bert_config.json", revision)
    options = (module.get("processing_kwargs") or {}).get("chat_template", {})
    return SentenceSettings(
        options if "message" in (module.get("modality_config") or {}) else None,
        saved_json(model, "config_sentence_transformers.json", revision).get("activation_fn"),
    )


def saved_json(model: str, name: str, revision: str | None) -> Any:
    """Empty if the model has no such file."""
    try:
        path = cached_file(model, name, revision=revision)
    except (OSError, ValueError):  # the second for a name that is not of the hub's form
        return {}
    return json.loads(Path(path).read_bytes()) if path else {}
