"""An engine with no model, for load and fault tests: `--engine bench.simulated:SimulatedEngine`.

It has slots, a step time, chunked prefill and a prefix cache. Tokens are bytes, and each is a
function of all the ids before it, so a job that is resumed wrongly gives a wrong answer.
"""

import argparse
import itertools
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import cast

from engine_worker.engines.flags import parse_flags
from engine_worker.engines.protocol import Memory, Sampled, TokenBudget
from engine_worker.engines.step_tokens import allot_tokens
from engine_worker.processing.prepare import Preparer
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.capabilities import Capabilities
from shared.priority import Priority
from shared.prompts import ChatPrompt, Prompt
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.wire import PreparedRequest

BLOCK_TOKENS = 16
_LETTERS = b"abcdefghijklmnopqrstuvwxyz      "
_NEEDS_A_MODEL = {"logprobs", "prompt_logprobs", "grammar", "adapter", "bad_words"}


def answer_to(prompt: str, length: int) -> str:
    """What an uninterrupted run says."""
    state, answer = _states(list(prompt.encode()))[-1], bytearray()
    for _ in range(length):
        answer.append(_token(state))
        state = _next_state(state, answer[-1])
    return answer.decode()


class ByteTokenizer:
    grammar_tokenizer = None
    control_tokens = Tokenizer.control_tokens
    boundary_tokens = Tokenizer.boundary_tokens
    longest_token = 1
    last_id = 255
    special_ids = frozenset({0})
    special_tokens = {"\0": 0}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return self.decode_with_special([token for token in ids if token])

    def decode_with_special(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def fixed_text(self, token: int) -> str:
        return chr(token) if 0 < token < 128 else ""

    def piece(self, token: int) -> bytes:
        return bytes([token])

    def names(self, ids: list[int]) -> list[str]:
        return [chr(token) for token in ids]


@dataclass(slots=True)
class _Sequence:
    seq_id: int
    state: int
    blocks: list[int]  # the state at the end of each whole block of the prompt
    uncomputed_tokens: int
    cached: int = 0
    has_started: bool = False
    priority: Priority = Priority.INTERACTIVE


class SimulatedEngine:
    tokenizer = cast(Tokenizer, ByteTokenizer())

    def __init__(self, settings: EngineSettings) -> None:
        self._flags = parse_flags("simulated", _parser(), settings.flags)
        time.sleep(self._flags.load_seconds)
        self.capabilities = Capabilities(
            engine="simulated",
            model=settings.model,
            options=OPTIONS - _NEEDS_A_MODEL,
            max_model_len=self._flags.max_model_len,
            max_num_seqs=self._flags.max_num_seqs,
            vocab_size=256,
            eos_token_ids=frozenset({0}),
            prefix_cache_tokens=self._flags.cache_tokens,
        )
        self._preparer = Preparer(self.capabilities, self.tokenizer, settings.prompts, _render)
        self._sequences: dict[int, _Sequence] = {}
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._step_end = 0.0

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._preparer.tokenize(prompt)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> PreparedRequest:
        return self._preparer.prepare(prompt, sampling)

    def parser(self, prepared: PreparedRequest) -> None:
        return None

    def stage(self, seq_id: int, prepared: PreparedRequest, delivered_ids: list[int]) -> _Sequence:
        states = _states(prepared.prompt_ids + delivered_ids)
        salt = hash(prepared.sampling.cache_salt)
        # As in a real engine, the last token is always read, to get the next.
        blocks = [state ^ salt for state in states[BLOCK_TOKENS:-1:BLOCK_TOKENS]]
        return _Sequence(seq_id, states[-1], blocks, uncomputed_tokens=len(states) - 1)

    def add(self, staged: _Sequence, priority: Priority) -> None:
        staged.priority = priority
        self._sequences[staged.seq_id] = staged

    def abort(self, seq_ids: list[int]) -> None:
        for seq_id in seq_ids:
            self._sequences.pop(seq_id, None)

    def step(self, budget: TokenBudget | None) -> list[Sampled]:
        sequences = sorted(self._sequences.values(), key=lambda sequence: sequence.priority)
        for sequence in sequences:
            if not sequence.has_started:
                self._look_up(sequence)
        sampled, read = [], 0
        for sequence, count in allot_tokens(sequences, self._flags.max_num_batched_tokens, budget):
            sequence.has_started = True
            read += count if sequence.uncomputed_tokens > 1 else 0
            sequence.uncomputed_tokens -= count
            if not sequence.uncomputed_tokens:
                self._keep(sequence.blocks)
                sampled.append(
                    Sampled(
                        sequence.seq_id, [token := _token(sequence.state)], None, sequence.cached
                    )
                )
                sequence.state, sequence.blocks, sequence.uncomputed_tokens = (
                    _next_state(sequence.state, token),
                    [],
                    1,
                )
        seconds = self._flags.step_seconds + read / self._flags.prefill_tokens_per_second
        if self._flags.overlap:
            self._step_end = max(self._step_end + seconds, time.monotonic() - seconds)
            seconds = self._step_end - time.monotonic()
        time.sleep(max(0, seconds))
        return sampled

    def memory(self) -> Memory:
        return Memory(0.0)

    def close(self) -> None:
        """It holds nothing but memory."""

    def _look_up(self, sequence: _Sequence) -> None:
        hits = itertools.takewhile(self._cache.__contains__, sequence.blocks)
        length = sequence.uncomputed_tokens + sequence.cached
        sequence.cached = BLOCK_TOKENS * len(list(hits))
        sequence.uncomputed_tokens = length - sequence.cached

    def _keep(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlasts what follows it
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * BLOCK_TOKENS > self._flags.cache_tokens:
            self._cache.popitem(last=False)


class ForgetfulEngine(SimulatedEngine):
    """Resumes one token too early, to show that a check can fail."""

    def stage(self, seq_id: int, prepared: PreparedRequest, delivered_ids: list[int]) -> _Sequence:
        return super().stage(seq_id, prepared, delivered_ids[:-1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--max-num-seqs", type=int, default=64)
    parser.add_argument("--max-model-len", type=int, default=32_768)
    parser.add_argument("--max-num-batched-tokens", type=int, default=2048)
    parser.add_argument("--step-seconds", type=float, default=0.01)
    parser.add_argument("--overlap", action="store_true")  # the worker's own time, as a GPU does
    parser.add_argument("--prefill-tokens-per-second", type=float, default=20_000)
    parser.add_argument("--cache-tokens", type=int, default=100_000)
    parser.add_argument("--load-seconds", type=float, default=0)
    parser.add_argument("--gpu-memory-utilization", type=float)  # the supervisor goes by it
    return parser


def _render(chat: ChatPrompt, salt: object) -> str:
    return "\n".join(p for message in chat.messages for p in message.content if isinstance(p, str))


def _states(ids: list[int]) -> list[int]:
    return list(itertools.accumulate(ids, _next_state, initial=0))


def _next_state(state: int, token: int) -> int:
    return (state + token + 1) * 6364136223846793005 % (2**61 - 1)


def _token(state: int) -> int:
    return _LETTERS[(state >> 24) % len(_LETTERS)]
