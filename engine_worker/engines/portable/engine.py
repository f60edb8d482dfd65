"""The `Engine` protocol on a transformers model."""

import logging
from typing import Any

from transformers import AutoTokenizer

from engine_worker.engines.portable.chat import ChatRenderer
from engine_worker.engines.portable.model import Model
from engine_worker.engines.portable.options import parse_options
from engine_worker.engines.portable.sampler import sample
from engine_worker.engines.portable.scheduler import Row, Scheduler
from engine_worker.engines.protocol import Sampled
from engine_worker.generation_config import eos_token_ids, sampling_defaults
from engine_worker.planning import Planner
from engine_worker.text.codec import codec_for
from shared.capabilities import Capabilities
from shared.errors import StartError
from shared.prompts import Prompt
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.wire import Load, Plan

log = logging.getLogger("headrace.worker")


class PortableEngine:
    def __init__(self, settings: EngineSettings) -> None:
        options = parse_options(settings.flags)
        self._model = model = Model(settings.model, options)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            settings.model, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
        cache_tokens = options.kv_cache_memory_bytes // model.kv_bytes_per_token
        self._scheduler = Scheduler(
            options.max_num_seqs, options.max_num_batched_tokens, cache_tokens
        )
        self.capabilities = Capabilities(
            engine="portable",
            model=settings.model,
            tasks=frozenset({"completion", "chat"} if tokenizer.chat_template else {"completion"}),
            options=OPTIONS,
            max_model_len=_context_length(
                options.max_model_len, model.config.max_position_embeddings, cache_tokens
            ),
            max_num_seqs=options.max_num_seqs,
            vocab_size=model.vocab_size,
            sampling_defaults=sampling_defaults(model.generation_config),
        )
        self.codec = codec_for(tokenizer)
        self.eos_token_ids = eos_token_ids(model.generation_config, tokenizer.eos_token_id)
        self._planner = Planner(self.capabilities, self.codec, ChatRenderer(tokenizer).render)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> Plan:
        return self._planner.plan(prompt, sampling)

    def add(self, key: int, plan: Plan, delivered_ids: list[int]) -> None:
        self._scheduler.add(Row(key, plan, plan.prompt_ids + delivered_ids))

    def abort(self, keys: list[int]) -> None:
        for key in keys:
            self._scheduler.remove(key)

    def step(self) -> list[Sampled]:
        chunks = self._scheduler.schedule()
        if not chunks:
            return []
        logits = self._model.forward(list(chunks.values()))
        rows = zip(map(self._scheduler.row, chunks), logits, strict=True)
        return [self._sample(row, row_logits) for row, row_logits in rows if not row.unread]

    def load(self) -> Load:
        return self._scheduler.load()

    def close(self) -> None:
        """Everything that this engine holds goes with its process."""

    def _sample(self, row: Row, logits: Any) -> Sampled:
        if not logits.max().isfinite():
            return Sampled(row.key, [], ended="the model overflowed; try another --dtype")
        token = sample(logits, row.plan.sampling, row.token_ids, len(row.plan.prompt_ids))
        row.token_ids.append(token)
        return Sampled(row.key, [token])


def _context_length(wanted: int | None, trained: int, cache_tokens: int) -> int:
    if wanted and wanted > trained:
        raise StartError(f"--max-model-len {wanted} is more than the model's {trained} tokens")
    if (wanted or 2) > cache_tokens:
        raise StartError(
            f"--kv-cache-memory-bytes holds only {cache_tokens} tokens: raise it, or lower "
            "--max-model-len"
        )
    if not wanted and cache_tokens < trained:
        log.info(
            "The context is %d tokens, which is what --kv-cache-memory-bytes holds", cache_tokens
        )
    return wanted or min(trained, cache_tokens)
