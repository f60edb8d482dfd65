"""Keeps a seeded request with a long prompt from killing vLLM's V1 model runner on a CPU.

While a prompt is still being read, the runner samples its row anyway and then winds the
request's generator back. A CPU generator cannot be wound back, and raises. So such rows
sample without their generator, which leaves it untouched for the first real token.
"""

from typing import Any


def protect_seeded_prefills(worker: Any) -> None:
    runner = worker.model_runner
    if not hasattr(runner, "discard_request_mask"):  # the V2 runner has no generators
        return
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
