"""Continues a job whose grammar, seed or penalty counts must be as they were.

vLLM has no public way to do so. But it does continue requests that it preempted itself, so a
resumed job is made to look like one of those. That costs one prefill, and no step per token.
"""

from typing import Any

import torch

from engine_worker.engines.protocol import Sampled

# The key in `SamplingParams.extra_args` under which the tokens reach the V1 model runner.
ANSWERED = "headrace_answered"


class Resumer:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._unscheduled: dict[str, tuple[Any, list[int]]] = {}

    def add(self, core_request: Any, answered: list[int]) -> None:
        request, _ = self._core.preprocess_add_request(core_request)  # it starts the compiler
        self._unscheduled[request.request_id] = request, answered

    def abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._unscheduled.pop(request_id, None)

    def schedule(self) -> list[Sampled]:
        """Pass on the requests whose grammars are compiled, and return any that cannot go on."""
        refused = []
        for request_id, (request, answered) in list(self._unscheduled.items()):
            structured = request.structured_output_request
            if structured and not structured.is_grammar_ready:
                continue
            del self._unscheduled[request_id]
            if self._catch_up(request, answered):
                self._core.add_request(request)
            else:
                refused.append(Sampled(int(request_id), [], "its grammar could not be resumed"))
        return refused

    def _catch_up(self, request: Any, answered: list[int]) -> bool:
        request.num_preemptions = 1  # or cached tokens past the prompt's end trip an assertion
        if not (structured := request.structured_output_request):
            request.append_output_token_ids(answered)
            return True
        if isinstance(structured.grammar, Exception):
            return False
        # One at a time, as they first came, so that the reasoning ends where it did then.
        for token in answered:
            request.append_output_token_ids(token)
            if not self._core.structured_output_manager.accept_tokens(request, [token]):
                return False
        return True


def teach_runner_to_resume(worker: Any) -> None:
    """The V2 runner needs nothing. V1 takes every request that is new to it for unstarted."""
    runner = worker.model_runner
    if not hasattr(runner, "input_batch"):
        return
    add_request = runner.input_batch.add_request

    def add_with_answer(state: Any) -> Any:
        extra = state.sampling_params and state.sampling_params.extra_args
        if extra and ANSWERED in extra and not state.output_token_ids:
            state.output_token_ids += extra[ANSWERED]
            if state.generator:
                _skip_draws(runner, state.generator, len(state.output_token_ids))
        return add_request(state)

    runner.input_batch.add_request = add_with_answer


def _skip_draws(runner: Any, generator: torch.Generator, count: int) -> None:
    """How much of a generator a token uses depends on the device, so the sampler itself is run."""
    logits = torch.zeros(1, runner.input_batch.vocab_size, device=runner.device)
    for _ in range(count):
        runner.sampler.topk_topp_sampler(logits, {0: generator}, None, None)
