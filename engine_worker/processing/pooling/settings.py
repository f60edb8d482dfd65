"""What sentence-transformers saved beside a model, where an engine's own library would miss it."""

from dataclasses import dataclass
from typing import Any

from engine_worker.engines.model_files import saved_json


@dataclass(frozen=True)
class SavedSettings:
    template_options: dict[str, Any] | None  # None unless text goes through the chat template
    folds_case: bool
    prompts: dict[str, str]  # texts to put before an input, by name
    default_prompt: str
    pools_prompt: bool  # whether the tokens of such a text count toward the vector


def saved_settings(model: str, revision: str | None) -> SavedSettings:
    module = saved_json(model, "sentence_bert_config.json", revision)
    options = None
    if "message" in (module.get("modality_config") or {}):
        options = dict((module.get("processing_kwargs") or {}).get("chat_template", {}))
    config = saved_json(model, "config_sentence_transformers.json", revision)
    prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    return SavedSettings(
        options,
        bool(module.get("do_lower_case")),
        prompts,
        prompts.get(config.get("default_prompt_name"), ""),
        saved_json(model, "1_Pooling/config.json", revision).get("include_prompt", True),
    )


def saved_activation(model: str, revision: str | None) -> str | None:
    """A cross-encoder's, as the full name of a class."""
    settings: dict[str, str] = saved_json(model, "config_sentence_transformers.json", revision)
    return settings.get("activation_fn")
