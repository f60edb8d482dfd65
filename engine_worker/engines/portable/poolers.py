"""The models that make one vector of a prompt: embedders and classifiers."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from engine_worker.engines.model_files import saved_json
from engine_worker.engines.portable.options import dtype_of, source_of
from engine_worker.processing.pooling.settings import saved_activation
from shared.capabilities import Pooler
from shared.errors import StartError

Batch = dict[str, Tensor]


class Embedder:
    tasks = frozenset({"embed"})

    def __init__(self, name: str, options: Namespace) -> None:
        # It takes seconds to import, and most models do not need it.
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.base.modules import Normalize
        from sentence_transformers.sentence_transformer.modules import Pooling

        network: Any = SentenceTransformer(
            name,
            device=options.device,
            model_kwargs={"dtype": dtype_of(options)},
            **source_of(options),
        )
        self.network = network.eval()
        if normalizes := isinstance(self.network[-1], Normalize):
            del self.network[-1]
        if not saved_json(name, "modules.json", options.revision):
            # vLLM's defaults, and not this library's, so that both engines give the same vectors.
            mode = "lasttoken" if _is_decoder(self.network) else "cls"
            self.network[-1] = Pooling(self.network.get_embedding_dimension(), mode)
            normalizes = True
        self.tokenizer = self.network.tokenizer
        self.config = self.network.transformers_model.config
        self.max_length: int = _usable_length(self.network, self.network.max_seq_length)
        sizes = getattr(self.config, "matryoshka_dimensions", None) or []
        self.pooler = Pooler(self.network.get_embedding_dimension(), normalizes, sizes)

    def __call__(self, batch: Batch) -> Tensor:
        vectors: Tensor = self.network(batch)["sentence_embedding"]
        return vectors

    def activate(self, vector: Tensor) -> Tensor:
        """The worker normalizes an embedding, after it has cut it."""
        return vector


class Classifier:
    def __init__(self, name: str, options: Namespace) -> None:
        self.network: Any = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=dtype_of(options), **source_of(options)
        ).to(options.device)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, **source_of(options))
        self.config = config = self.network.config
        declared = min(self.tokenizer.model_max_length, config.max_position_embeddings)
        self.max_length = _usable_length(self.network, declared)
        if config.pad_token_id is None:  # a decoder finds each prompt's end by it
            config.pad_token_id = config.vocab_size - 1
        labels = [config.id2label[place] for place in range(config.num_labels)]
        self.tasks = frozenset({"classify", "score"} if len(labels) == 1 else {"classify"})
        self.pooler = Pooler(len(labels), labels=labels)
        self.activate = _activation(config, saved_activation(name, options.revision))

    def __call__(self, batch: Batch) -> Tensor:
        logits: Tensor = self.network(**batch).logits
        return logits


def pooling_model(name: str, options: Namespace) -> Embedder | Classifier | None:
    """None for a model that generates text."""
    config = AutoConfig.from_pretrained(name, **source_of(options))
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return Classifier(name, options)
    has_no_head = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    if has_no_head or saved_json(name, "1_Pooling/config.json", options.revision):
        return Embedder(name, options)
    return None


def _is_decoder(network: torch.nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) for module in network.modules())


def _usable_length(network: torch.nn.Module, declared: int) -> int:
    """RoBERTa and its kin count positions from after their padding's."""
    for name, table in network.named_modules():
        if isinstance(table, torch.nn.Embedding) and "position" in name and table.padding_idx:
            return min(declared, table.num_embeddings - table.padding_idx - 1)
    return declared


def _activation(config: Any, saved: str | None) -> Callable[[Tensor], Tensor]:
    """By vLLM's rules, so that both engines give the same scores."""
    if config.problem_type == "regression":
        return torch.nn.Identity()
    named = (
        saved
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if named and not config.problem_type:
        if not named.startswith("torch.nn.modules."):
            raise StartError(f"the model's activation function, {named}, is not one of torch's")
        activation: torch.nn.Module = getattr(torch.nn, named.rpartition(".")[2])()
        return activation
    if config.num_labels == 1 or config.problem_type == "multi_label_classification":
        return torch.sigmoid
    return partial(torch.softmax, dim=-1)
