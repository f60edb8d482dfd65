"""One sequence in the portable engine."""

import torch
from torch import Tensor

from engine_worker.engines.portable.attention import Chunk, KvCache
from engine_worker.engines.portable.constraint import Constraint
from engine_worker.engines.portable.sampler import process, sample
from engine_worker.engines.protocol import Sampled, Scores
from shared.priority import Priority
from shared.wire import PreparedRequest


class PortableSequence:
    def __init__(
        self,
        seq_id: int,
        prepared: PreparedRequest,
        delivered_ids: list[int],
        constraint: Constraint | None,
        eos_token_ids: frozenset[int],
        bad_words: list[list[int]],
        logprobs_mode: str,
    ) -> None:
        self.seq_id = seq_id
        self.priority = Priority.INTERACTIVE
        self.token_ids = prepared.prompt_ids + delivered_ids
        self.cache = KvCache()
        self.adapter = prepared.sampling.adapter_key
        self.cache_owner = prepared.sampling.cache_salt, self.adapter
        self.may_be_cached = True  # all of it was computed with the present weights
        self.cached_tokens = 0
        self._prompt_length = len(prepared.prompt_ids)
        self._sampling = sampling = prepared.sampling
        self._stop_ids = [*eos_token_ids, *sampling.stop_token_ids]
        self._constraint = constraint
        self._bad_words = bad_words
        self._scores_processed = logprobs_mode == "processed_logprobs"
        scores_prompt = sampling.prompt_logprobs is not None and not delivered_ids
        self._prompt_scores: list[Scores] | None = [] if scores_prompt else None
        if constraint:
            for token in delivered_ids:
                constraint.advance(token)

    @property
    def uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.cache.length

    @property
    def has_started(self) -> bool:
        return self.cache.length > 0

    @property
    def needs_all_logits(self) -> bool:
        return self._prompt_scores is not None

    def next_chunk(self, count: int) -> Chunk:
        start = self.cache.length
        token_ids = self.token_ids[start : start + count]
        return Chunk(self.cache, token_ids, self.needs_all_logits, self.adapter)

    def advance(self, logits: Tensor) -> Sampled | None:
        """Take the logits of the last chunk. There is no token until the prefill ends."""
        if not logits.max().isfinite():
            return Sampled(self.seq_id, [], ended="the model overflowed; try another --dtype")
        if self._prompt_scores is not None:
            start = self.cache.length - len(logits)
            actual = self.token_ids[start + 1 : self.cache.length + 1]
            count = self._sampling.prompt_logprobs or 0
            # By place, as a prompt is prefilled again after its cache was evicted.
            self._prompt_scores[start:] = _scores(logits[: len(actual)], actual, count)
        return None if self.uncomputed_tokens else self._sample(logits[-1])

    def _sample(self, logits: Tensor) -> Sampled:
        if self._constraint:
            logits = self._constraint.mask(logits)
        if self._constraint and (fault := self._constraint.fault):
            return Sampled(self.seq_id, [], ended=fault)
        allowed = self._allowed(logits)
        if not allowed.max().isfinite():
            return Sampled(self.seq_id, [], ended="its options leave no token to choose")
        processed = process(allowed, self._sampling, self.token_ids, self._prompt_length)
        token = sample(processed, self._sampling, len(self.token_ids) - self._prompt_length)
        logits = processed if self._scores_processed else logits
        self.token_ids.append(token)
        sampled = Sampled(self.seq_id, [token], prompt_scores=self._prompt_scores)
        sampled.cached_tokens = self.cached_tokens
        if self._constraint:
            with self._constraint.clock.timing():
                self._constraint.advance(token)
            sampled.slow_grammar_seconds = self._constraint.clock.end_token()
        self._prompt_scores = None
        if listed := self._sampling.logprob_token_ids:
            logprobs = logits.log_softmax(0)
            rank = int((logprobs >= logprobs[token]).sum())
            sampled.scores = [Scores([token, *listed], logprobs[[token, *listed]].tolist(), rank)]
        elif self._sampling.logprobs is not None:
            sampled.scores = _scores(logits[None], [token], self._sampling.logprobs)
        return sampled

    def _allowed(self, logits: Tensor) -> Tensor:
        if allowed := self._sampling.allowed_token_ids:
            index = torch.tensor(allowed)
            logits = torch.full_like(logits, -torch.inf).index_put((index,), logits[index])
        if banned := [word[-1] for word in self._bad_words if self._answer_ends_with(word[:-1])]:
            logits = logits.index_fill(0, torch.tensor(banned), -torch.inf)
        if len(self.token_ids) - self._prompt_length < self._sampling.min_tokens:
            going_on = logits.index_fill(
                0, torch.tensor(self._stop_ids, dtype=torch.long), -torch.inf
            )
            if going_on.max().isfinite():  # a finished grammar leaves only the end
                return going_on
        return logits

    def _answer_ends_with(self, tokens: list[int]) -> bool:
        start = len(self.token_ids) - len(tokens)
        return start >= self._prompt_length and self.token_ids[start:] == tokens


def _scores(logits: Tensor, tokens: list[int], count: int) -> list[Scores]:
    logprobs = logits.log_softmax(1)
    index = torch.tensor(tokens, dtype=torch.long)[:, None]
    chosen, top = logprobs.gather(1, index), logprobs.topk(count)
    ids = torch.cat([index, top.indices], 1).tolist()
    values = torch.cat([chosen, top.values], 1).tolist()
    ranks = (logprobs >= chosen).sum(1).tolist()
    return list(map(Scores, ids, values, ranks))
