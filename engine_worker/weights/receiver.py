"""Takes a trainer's broadcasts, and writes them to a copy that workers can load."""

from collections.abc import Callable

import torch
from safetensors import SafetensorError

from engine_worker.weights.copies import Copies, Draft
from engine_worker.weights.transport import Transport
from shared.weight_sync import (
    Commit,
    Describe,
    Join,
    Leave,
    Receive,
    Received,
    TensorSpec,
    ToReceiver,
)


class WeightReceiver:
    def __init__(self, copies: Copies, open_transport: Callable[[Join], Transport]) -> None:
        self._copies = copies
        self._open_transport = open_transport
        self._transport: Transport | None = None
        self._draft: Draft | None = None
        self._sent_last: dict[int, list[TensorSpec]] = {}  # by sender

    def handle(self, command: ToReceiver) -> Received:
        try:
            match command:
                case Join():
                    self._transport = self._open_transport(command)
                case Receive():
                    self._receive(command)
                case Describe():
                    return Received(names=list(self._draft.index) if self._draft else [])
                case Commit():
                    assert self._draft
                    draft, self._draft = self._draft, None
                    self._copies.commit(draft, command.id, command.latest)
                case Leave():
                    self._leave()
        except Exception as error:  # the trainer must hear of any
            self._draft = None
            trouble = str(error).partition("\n")[0][:300] or type(error).__name__
            return Received(trouble, has_left=not self._transport)
        return Received()

    def _receive(self, command: Receive) -> None:
        """Even on a full disk it takes every broadcast, or the trainer would wait for ever."""
        tensors = command.tensors or self._sent_last.get(command.sender)
        if not (self._transport and tensors):
            raise ValueError("it names no tensors" if self._transport else "the group has ended")
        self._sent_last[command.sender] = [] if command.is_refused else tensors
        errors: list[Exception] = []
        if not (command.is_first or self._draft):  # the front that heard of this has died
            errors.append(ValueError("earlier tensors were lost"))
        try:
            if command.is_first:
                self._draft = self._copies.begin(command.latest)
        except OSError as error:
            errors.append(error)

        def keep(name: str, tensor: torch.Tensor) -> None:
            try:
                if not (errors or command.is_refused):
                    assert self._draft
                    self._draft.add(name, tensor)
            except (OSError, SafetensorError, ValueError) as error:
                errors.append(error)

        try:
            self._transport.receive(tensors, command.sender, keep)
        except Exception:
            self._leave()
            raise
        if errors:
            self._copies.keep_only(command.latest)
            if isinstance(errors[0], ValueError):
                raise errors[0]
            raise OSError(f"no copy can be kept in {self._copies.folder}: {errors[0]}")

    def _leave(self) -> None:
        if transport := self._transport:
            self._transport = None
            transport.close()
