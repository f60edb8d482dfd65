"""A model's tokenizer as its tokenizer.json defines it.

transformers 5 builds most tokenizers anew from their class, and keeps only the file's vocabulary.
Where the two differ, as for SmolLM2's digits, the model gets ids that it was not trained on.
"""

import json
from typing import Any

from engine_worker.engines.model_files import saved_json

_STEPS = ("normalizer", "pre_tokenizer", "model", "decoder")
# From the names in tokenizer_config.json to those of the normalizer.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def own_definition(tokenizer: Any, revision: str | None) -> str:
    """The file's steps, with the added tokens and the options of tokenizer_config.json."""
    loaded: str = tokenizer.backend_tokenizer.to_str()
    has_own_code = any("transformers_modules" in c.__module__ for c in type(tokenizer).__mro__)
    source = tokenizer.name_or_path
    if has_own_code or not (saved := source and saved_json(source, "tokenizer.json", revision)):
        return loaded
    definition, config = json.loads(loaded), saved_json(source, "tokenizer_config.json", revision)
    if len(definition["model"]["vocab"]) != len(saved["model"]["vocab"]):
        return loaded  # the class has laid the vocabulary out in a way of its own
    kept = {"pre_tokenizer"} if config.get("fix_mistral_regex") else set()
    definition |= {step: saved.get(step) for step in _STEPS if step not in kept}
    _apply_options(definition, config)
    return json.dumps(definition)


def _apply_options(definition: dict[str, Any], config: dict[str, Any]) -> None:
    normalizer, splitter = definition["normalizer"] or {}, definition["pre_tokenizer"] or {}
    if normalizer.get("type") == "BertNormalizer":
        normalizer |= {own: config[name] for name, own in _BERT_OPTIONS.items() if name in config}
    if (adds_space := config.get("add_prefix_space")) is None:
        return
    if splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = adds_space
    elif splitter.get("type") == "Metaspace":
        if adds_space == (splitter.get("prepend_scheme") == "never"):
            splitter["prepend_scheme"] = "first" if adds_space else "never"
            splitter.pop("add_prefix_space", None)
    elif not adds_space and "normalizers" in normalizer:
        normalizer["normalizers"] = [n for n in normalizer["normalizers"] if n["type"] != "Prepend"]
