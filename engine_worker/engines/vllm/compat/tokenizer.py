"""Headrace's tokenizer over the one that vLLM has loaded."""

from typing import Any

from engine_worker.engines.model_files import eos_token_ids
from engine_worker.engines.vllm.compat.mistral import MistralCommonTokenizer, is_mistral
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from engine_worker.processing.text.tokenizer import Tokenizer


def tokenizer_of(config: Any, renderer: Any, generates: bool) -> tuple[Tokenizer, frozenset[int]]:
    """Also gives the ids that end an answer."""
    model, hf_tokenizer = config.model_config, renderer.get_tokenizer()
    eos_ids = eos_token_ids(model.try_get_generation_config(), renderer.get_eos_token_id())
    if is_mistral(hf_tokenizer):
        return MistralCommonTokenizer(hf_tokenizer), eos_ids
    size, revision = model.get_vocab_size(), model.tokenizer_revision
    return wrap_tokenizer(hf_tokenizer, size, eos_ids, generates, revision), eos_ids
