"""What a pooling model on vLLM can do, and a prepared request as its parameters."""

from typing import Any

from vllm import PoolingParams

from engine_worker.engines.vllm.compat.checks import VERSION
from shared.capabilities import Pooler
from shared.errors import StartError
from shared.wire import PreparedRequest


def describe_pooler(model: Any, supported: tuple[str, ...]) -> tuple[set[str], Pooler]:
    """`model` is vLLM's `ModelConfig`."""
    task = model.get_pooling_task(supported)
    if task == "embed":
        normalizes = model.pooler_config.use_activation is not False
        return {task}, Pooler(model.embedding_size, normalizes, model.matryoshka_dimensions or [])
    if task != "classify":
        raise StartError(
            f"{model.model!r} neither generates text, embeds nor classifies: vLLM's task for it "
            f"is {task or ', '.join(supported)}"
        )
    config = model.hf_config
    labels = [config.id2label.get(place, str(place)) for place in range(config.num_labels)]
    # Those that also read images join a pair in ways of their own.
    scores = len(labels) == 1 and not model.is_multimodal_model
    return {task, "score"} if scores else {task}, Pooler(len(labels), labels=labels)


def usable_length(model: Any, tokenizer: Any) -> int:
    lengths, config = [model.max_model_len], model.hf_config
    if model.original_max_model_len is None:  # sentence-transformers now saves its limit here
        lengths.append(getattr(tokenizer, "model_max_length", model.max_model_len))
    if config.model_type in ("roberta", "xlm-roberta"):  # positions begin after the padding's
        lengths.append(config.max_position_embeddings - config.pad_token_id - 1)
    return int(min(lengths))


def pooling_params(prepared: PreparedRequest) -> PoolingParams:
    pooling = prepared.sampling.pooling
    assert pooling
    # From 0.33 the second token type has an end as well as a start.
    types = (
        (prepared.pair_start, len(prepared.prompt_ids))
        if VERSION >= (0, 33)
        else prepared.pair_start
    )
    return PoolingParams(
        task=pooling.task,
        use_activation=False if pooling.task == "embed" else pooling.use_activation,
        extra_kwargs={"compressed_token_type_ids": types} if prepared.pair_start else None,
    )
