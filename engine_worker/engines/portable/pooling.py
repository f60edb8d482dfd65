"""The `Engine` protocol on a pooling model. A step reads whole prompts, of any requests."""

from argparse import Namespace
from dataclasses import dataclass

import torch

from engine_worker.engines.portable.chat import ChatRenderer
from engine_worker.engines.portable.options import check_length
from engine_worker.engines.portable.poolers import Batch, Classifier, Embedder
from engine_worker.engines.protocol import Memory, Ration, Sampled
from engine_worker.hub import hub_commit
from engine_worker.pooling.planner import PoolingPlanner
from engine_worker.pooling.settings import saved_settings
from engine_worker.text.rust_codec import codec_for
from shared.capabilities import Capabilities
from shared.prompts import Prompt
from shared.rank import Rank
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.wire import Plan

# Padding costs as much as text, so a pass takes only prompts of at least this part of its longest.
LEAST_FILL = 0.5


@dataclass(slots=True)
class _Row:
    key: int
    plan: Plan
    rank: Rank = Rank.INTERACTIVE

    def __len__(self) -> int:
        return len(self.plan.prompt_ids)

    def can_join(self, longest: "_Row") -> bool:
        is_alike = self.plan.unpooled_tokens == longest.plan.unpooled_tokens
        return is_alike and len(self) >= LEAST_FILL * len(longest)


class PoolingEngine:
    def __init__(
        self, settings: EngineSettings, options: Namespace, model: Embedder | Classifier
    ) -> None:
        check_length(options.max_model_len, model.max_length)
        self._model = model
        self._device = options.device
        self._tokens_per_step: int = options.max_num_batched_tokens
        self._rows: dict[int, _Row] = {}
        vocab_size = model.config.get_text_config().vocab_size
        self.codec = codec_for(model.tokenizer, vocab_size, frozenset(), False, options.revision)
        self.capabilities = Capabilities(
            engine="portable",
            model=settings.model,
            revision=hub_commit(settings.model, options.revision),
            on_accelerator=options.device != "cpu",
            tasks=model.tasks | ({"chat"} if model.tokenizer.chat_template else set()),
            options=OPTIONS - {"adapter"},
            max_model_len=options.max_model_len or model.max_length,
            max_num_seqs=options.max_num_seqs,
            vocab_size=vocab_size,
            eos_token_ids=frozenset(),
            tokenizer_info=self.codec.info(),
            pooler=model.pooler,
        )
        renderer = ChatRenderer(model.tokenizer, settings.prompts.content_format)
        self._planner = PoolingPlanner(
            self.capabilities,
            self.codec,
            settings.prompts,
            renderer.render,
            saved=saved_settings(settings.model, options.revision),
            can_leave_prompt_out=True,
        )

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._planner.tokenize(prompt)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> Plan:
        return self._planner.plan(prompt, sampling)

    def parser(self, plan: Plan) -> None:
        return None

    def stage(self, key: int, plan: Plan, delivered_ids: list[int]) -> _Row:
        return _Row(key, plan)

    def add(self, staged: _Row, rank: Rank) -> None:
        staged.rank = rank
        self._rows[staged.key] = staged

    def abort(self, keys: list[int]) -> None:
        for key in keys:
            self._rows.pop(key, None)

    @torch.inference_mode()
    def step(self, ration: Ration | None) -> list[Sampled]:
        results = []
        rows = sorted(self._take(ration), key=len, reverse=True)
        while rows:
            alike = [row for row in rows if row.can_join(rows[0])]
            rows = [row for row in rows if not row.can_join(alike[0])]
            vectors = self._model(self._batch(alike)).to("cpu", torch.float32)
            for row, vector in zip(alike, vectors, strict=True):
                pooling = row.plan.sampling.pooling
                if pooling and pooling.use_activation is not False:
                    vector = self._model.activate(vector)
                results.append(Sampled(row.key, [], vector=vector.numpy()))
        return results

    def memory(self) -> Memory:
        return Memory(0.0)

    def close(self) -> None:
        """Everything that this engine holds goes with its process."""

    def _take(self, ration: Ration | None) -> list[_Row]:
        """A prompt cannot be read in parts, so the last one may pass the step's tokens."""
        rows = sorted(self._rows.values(), key=lambda row: row.rank)
        tokens = self._tokens_per_step
        if ration and rows and rows[0].rank.is_bulk:
            tokens = min(tokens, ration.tokens)
        elif ration:
            rows = [row for row in rows if not row.rank.is_bulk]
        taken = []
        for row in rows:
            if tokens > 0:
                taken.append(self._rows.pop(row.key))
                tokens -= len(row)
        return taken

    def _batch(self, rows: list[_Row]) -> Batch:
        """The first row is the longest."""
        padding = getattr(self._model.config, "pad_token_id", None) or 0
        places = torch.arange(width := len(rows[0]))
        mask = places < torch.tensor([[len(row)] for row in rows])
        batch = {
            "input_ids": torch.tensor(
                [row.plan.prompt_ids + [padding] * (width - len(row)) for row in rows]
            ),
            "attention_mask": mask.long(),
        }
        if any(row.plan.pair_start for row in rows):
            starts = torch.tensor([[row.plan.pair_start or width] for row in rows])
            batch["token_type_ids"] = ((places >= starts) & mask).long()
        if skipped := rows[0].plan.unpooled_tokens:
            batch["prompt_length"] = torch.tensor([skipped])
        return {name: tensor.to(self._device) for name, tensor in batch.items()}
