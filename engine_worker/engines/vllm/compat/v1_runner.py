"""Patches to the V1 model runner, which vLLM 0.32 and 0.33 use where V2 cannot run."""

from typing import Any

import torch

from engine_worker.engines.vllm.compat.checks import VERSION, require

# The key in `SamplingParams.extra_args` under which a resumed job's tokens reach the runner.
ANSWERED = "headrace_answered"


def uses_v1_runner(config: Any) -> bool:
    return VERSION < (0, 34) and not config.use_v2_model_runner


def patch_v1_runner(worker: Any) -> None:
    """Runs in each rank."""
    runner = worker.model_runner
    require(runner, "input_batch", "sampler", "sample_tokens", "discard_request_mask")
    require(runner.input_batch, "add_request", "generators", "vocab_size")
    require(runner.sampler, "topk_topp_sampler")
    _resume_with_answers(runner)
    if runner.device.type == "cpu":
        _protect_seeded_prefills(runner)


def _resume_with_answers(runner: Any) -> None:
    """V1 takes every request that is new to it for unstarted."""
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


def _protect_seeded_prefills(runner: Any) -> None:
    """Keeps a seeded request with a long prompt from killing the runner.

    During a prefill, the runner samples the request's row anyway and then winds its generator
    back. A CPU generator cannot be wound back, and raises. So such rows sample without their
    generator, which leaves it untouched for the first real token.
    """
    sample_tokens = runner.sample_tokens

    def sample_without_unfinished_prompts(*args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators
        discarded = runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return sample_tokens(*args, **kwargs)
        finally:
            generators.update(set_aside)

    runner.sample_tokens = sample_without_unfinished_prompts
