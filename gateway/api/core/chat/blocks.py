"""Cuts an answer into blocks of reasoning, text and tool calls, and tells a dialect of each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from gateway.requests.generation import TokenUsage
from gateway.requests.records.cursor import Facts
from gateway.scheduler.events import Delta
from shared.outputs import CallDelta, Finish, Output, Position


@dataclass(slots=True)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Position] = field(default_factory=list)  # of a text

    @property
    def text(self) -> str:
        """A call's is its arguments."""
        return "".join(self.pieces)


class BlockEncoder(ABC):
    """One block is open at a time. The three hooks give the events of a stream."""

    def __init__(self, facts: Facts, shows_reasoning: bool = True) -> None:
        self._facts = facts
        self._shows_reasoning = shows_reasoning
        self._blocks: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._finish: Finish | None = None
        self._blank = ""  # models put line breaks between blocks, which are no block themselves
        self._cached_tokens = self._generated_tokens = self._reasoning_tokens = 0
        self._events: list[bytes] = []
        self._new_logprobs: list[Position] = []  # of the tokens that make the next piece of text

    @abstractmethod
    def _began(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grew(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def _ended(self, block: Block) -> bytes: ...

    def chunks(self, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self._read(delta.output)
        events, self._events = self._events, []
        return b"".join(events)

    def usage(self) -> TokenUsage:
        counts = self._cached_tokens, self._generated_tokens, self._reasoning_tokens
        return TokenUsage(self._facts.prompt_tokens, *counts)

    def _read(self, output: Output) -> None:
        self._cached_tokens += output.cached_tokens
        self._generated_tokens += len(output.token_ids)
        self._reasoning_tokens = max(self._reasoning_tokens, output.reasoning_tokens)
        if output.logprobs and (output.text or not (output.reasoning or output.calls)):
            self._new_logprobs += [place for place in output.logprobs if not place.chosen.special]
        if output.reasoning and self._shows_reasoning:
            self._write("reasoning", output.reasoning)
        # One output can span several tokens. The rest of an open call came before its text.
        known = len(self._calls)
        calls = output.calls or ()
        for call in calls:
            if call.index < known:
                self._call(call)
        if output.text:
            self._text(output.text)
        for call in calls:
            if call.index >= known:
                self._call(call)
        if output.finish:
            if self._blank and not self._calls:
                self._write("text", self._blank)
            self._finish = output.finish
            self._events += map(self._ended, self._blocks[-1:])

    def _text(self, text: str) -> None:
        if text.isspace() and not self._is_open("text"):
            self._blank += text
        else:
            self._write("text", self._blank + text)
            self._blank = ""

    def _write(self, kind: Literal["reasoning", "text"], text: str) -> None:
        if not self._is_open(kind):
            self._begin(Block(kind, len(self._blocks)))
        self._add(self._blocks[-1], text)

    def _call(self, call: CallDelta) -> None:
        if call.index not in self._calls:
            block = Block("call", len(self._blocks), call.id or "", call.name or "")
            self._calls[call.index] = block
            self._begin(block)
        if call.arguments:
            self._add(self._calls[call.index], call.arguments)

    def _is_open(self, kind: str) -> bool:
        return bool(self._blocks) and self._blocks[-1].kind == kind

    def _begin(self, block: Block) -> None:
        self._events += map(self._ended, self._blocks[-1:])
        self._blocks.append(block)
        self._events.append(self._began(block))

    def _add(self, block: Block, piece: str) -> None:
        block.pieces.append(piece)
        self._events.append(self._grew(block, piece))
        if self._new_logprobs:
            block.logprobs += self._new_logprobs
            self._new_logprobs = []
