"""Continues a job whose grammar, seed or penalty counts must be as they were.

vLLM has no public way to do so. But it does continue requests that it preempted itself, so a
resumed job is made to look like one of those. That costs one prefill, and no step per token.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from engine_worker import log
from engine_worker.engines.protocol import Sampled
from engine_worker.engines.vllm.compat.checks import require

POLL_SECONDS = 0.001
THREADS = 3  # so that one slow grammar holds up no other


class Resumer:
    """Replays answers beside the steps, as a grammar must first be compiled and can be slow."""

    def __init__(self, grammar_manager: Any) -> None:
        self._grammar_manager = grammar_manager
        self._threads = ThreadPoolExecutor(THREADS, "resume")
        self._replays: dict[int, tuple[Any, Future[None]]] = {}  # by sequence id

    def begin(self, request: Any, answered: list[int]) -> None:
        replay = self._threads.submit(_restore_answer, request, answered, self._grammar_manager)
        self._replays[int(request.request_id)] = request, replay

    def remove(self, seq_ids: list[int]) -> None:
        for seq_id in self._replays.keys() & seq_ids:
            self._replays.pop(seq_id)[1].cancel()

    def take_done(self) -> tuple[list[Any], list[Sampled]]:
        """The requests that can go on, and the ends of those that cannot."""
        restored, failed = [], []
        for seq_id, (request, replay) in list(self._replays.items()):
            if not replay.done():
                continue
            del self._replays[seq_id]
            if error := replay.exception():
                log.error("An answer could not be resumed", exc_info=error)
                failed.append(Sampled(seq_id, [], "it could not be resumed"))
            else:
                restored.append(request)
        return restored, failed


def _restore_answer(request: Any, answered: list[int], grammar_manager: Any) -> None:
    require(request, "num_preemptions")
    request.num_preemptions = 1  # or cached tokens past the prompt's end trip an assertion
    if not (structured := request.structured_output_request):
        request.append_output_token_ids(answered)
        return
    while not structured.is_grammar_ready:
        time.sleep(POLL_SECONDS)
    if isinstance(structured.grammar, Exception):
        raise structured.grammar
    # One at a time, as they first came, so that the reasoning ends where it did then.
    for token in answered:
        request.append_output_token_ids(token)
        if not grammar_manager.accept_tokens(request, [token]):
            raise ValueError("the grammar rejects the tokens that were delivered")
