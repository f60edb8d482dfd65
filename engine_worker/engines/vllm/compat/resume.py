"""Continues a job whose grammar, seed or penalty counts must be as they were.

vLLM has no public way to do so. But it does continue requests that it preempted itself, so a
resumed job is made to look like one of those. That costs one prefill, and no step per token.
"""

import time
from typing import Any

from engine_worker.engines.vllm.compat.checks import require

POLL_SECONDS = 0.001


def restore_answer(request: Any, answered: list[int], grammar_manager: Any) -> None:
    """Call off the loop's thread, as it waits for the request's grammar to be compiled."""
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
