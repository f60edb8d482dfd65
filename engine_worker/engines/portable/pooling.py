"""The `Engine` protocol on a pooling model. A step prefills whole prompts, of any requests."""

from argparse import Namespace
from dataclasses import dataclass

import torch

from engine_worker.engines.model_files import hub_commit
from engine_worker.engines.portable.chat import ChatRenderer
from engine_worker.engines.portable.options import check_length
from engine_worker.engines.portable.poolers import Batch, Classifier, Embedder
from engine_worker.engines.protocol import Memory, Sampled, TokenBudget
from engine_worker.processing.pooling.prepare import PoolingPreparer
from engine_worker.processing.pooling.settings import saved_settings
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from shared.capabilities import Capabilities
from shared.priority import Priority
from shared.prompts import Prompt
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.wire import PreparedRequest

# Padding costs as much as text, so a pass takes only prompts of at least this part of its longest.
LEAST_FILL = 0.5


@dataclass(slots=True)
class _Sequence:
    seq_id: int
    prepared: PreparedRequest
    priority: Priority = Priority.INTERACTIVE

    def __len__(self) -> int:
        return len(self.prepared.prompt_ids)

    def can_join(self, longest: "_Sequence") -> bool:
        is_alike = self.prepared.unpooled_tokens == longest.prepared.unpooled_tokens
        return is_alike and len(self) >= LEAST_FILL * len(longest)


class PoolingEngine:
    def __init__(
        self, settings: EngineSettings, options: Namespace, model: Embedder | Classifier
    ) -> None:
        check_length(options.max_model_len, model.max_length)
        self._model = model
        self._device = options.device
        self._tokens_per_step: int = options.max_num_batched_tokens
        self._sequences: dict[int, _Sequence] = {}
        vocab_size = model.config.get_text_config().vocab_size
        self.tokenizer = wrap_tokenizer(
            model.tokenizer, vocab_size, frozenset(), False, options.revision
        )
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
            tokenizer_info=self.tokenizer.info(),
            pooler=model.pooler,
        )
        renderer = ChatRenderer(model.tokenizer, settings.prompts.content_format)
        self._preparer = PoolingPreparer(
            self.capabilities,
            self.tokenizer,
            settings.prompts,
            renderer.render,
            saved=saved_settings(settings.model, options.revision),
            can_leave_prompt_out=True,
        )

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._preparer.tokenize(prompt)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> PreparedRequest:
        return self._preparer.prepare(prompt, sampling)

    def parser(self, prepared: PreparedRequest) -> None:
        return None

    def stage(self, seq_id: int, prepared: PreparedRequest, delivered_ids: list[int]) -> _Sequence:
        return _Sequence(seq_id, prepared)

    def add(self, staged: _Sequence, priority: Priority) -> None:
        staged.priority = priority
        self._sequences[staged.seq_id] = staged

    def abort(self, seq_ids: list[int]) -> None:
        for seq_id in seq_ids:
            self._sequences.pop(seq_id, None)

    @torch.inference_mode()
    def step(self, budget: TokenBudget | None) -> list[Sampled]:
        results = []
        sequences = sorted(self._take(budget), key=len, reverse=True)
        while sequences:
            alike = [sequence for sequence in sequences if sequence.can_join(sequences[0])]
            sequences = [sequence for sequence in sequences if not sequence.can_join(alike[0])]
            vectors = self._model(self._batch(alike)).to("cpu", torch.float32)
            for sequence, vector in zip(alike, vectors, strict=True):
                pooling = sequence.prepared.sampling.pooling
                if pooling and pooling.use_activation is not False:
                    vector = self._model.activate(vector)
                results.append(Sampled(sequence.seq_id, [], vector=vector.numpy()))
        return results

    def memory(self) -> Memory:
        return Memory(0.0)

    def close(self) -> None:
        """Everything that this engine holds goes with its process."""

    def _take(self, budget: TokenBudget | None) -> list[_Sequence]:
        """A prompt cannot be read in parts, so the last one may pass the step's tokens."""
        sequences = sorted(self._sequences.values(), key=lambda sequence: sequence.priority)
        tokens = self._tokens_per_step
        if budget and sequences and sequences[0].priority.is_bulk:
            tokens = min(tokens, budget.tokens)
        elif budget:
            sequences = [sequence for sequence in sequences if not sequence.priority.is_bulk]
        taken = []
        for sequence in sequences:
            if tokens > 0:
                taken.append(self._sequences.pop(sequence.seq_id))
                tokens -= len(sequence)
        return taken

    def _batch(self, sequences: list[_Sequence]) -> Batch:
        """The first row is the longest."""
        padding = getattr(self._model.config, "pad_token_id", None) or 0
        places = torch.arange(width := len(sequences[0]))
        mask = places < torch.tensor([[len(sequence)] for sequence in sequences])
        batch = {
            "input_ids": torch.tensor(
                [
                    sequence.prepared.prompt_ids + [padding] * (width - len(sequence))
                    for sequence in sequences
                ]
            ),
            "attention_mask": mask.long(),
        }
        if any(sequence.prepared.pair_start for sequence in sequences):
            starts = torch.tensor(
                [[sequence.prepared.pair_start or width] for sequence in sequences]
            )
            batch["token_type_ids"] = ((places >= starts) & mask).long()
        if skipped := sequences[0].prepared.unpooled_tokens:
            batch["prompt_length"] = torch.tensor([skipped])
        return {name: tensor.to(self._device) for name, tensor in batch.items()}
