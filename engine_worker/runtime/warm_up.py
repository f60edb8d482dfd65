"""Takes each of the engine's paths once, before it serves.

An engine that fails on one must fail here, or requests would be quarantined. And kernels that are
built on first use are built now, and not in the middle of a failover.
"""

from statistics import fmean
from typing import cast

from msgspec.structs import replace

from engine_worker.engines.protocol import Engine, TrainableEngine
from engine_worker.runtime.loop import EngineLoop, stage
from shared.errors import StartError
from shared.outputs import Output
from shared.priority import Priority
from shared.prompts import Passages, TextPrompt, TokenPrompt
from shared.sampling import Grammar, Pooling, Sampling
from shared.wire import PreparedRequest, Run

TOKENS = 4
TRIAL_TOKENS = 32
TRIAL_GAP = 0.05  # some kernels add up in an order that varies

_STATE = {"seed": 0, "frequency_penalty": 0.1, "logprobs": 0}
_DIGITS = Grammar("regex", "[0-9]{99}", "structured_outputs")


def warm_up(engine: Engine, loop: EngineLoop) -> None:
    """This also shows the loop's stepper how quick a step can be."""
    pools = engine.capabilities.pooler is not None
    plain = _pooling_plan(engine) if pools else _plain_plan(engine)
    _run(engine, loop, "run the model", Run(0, 1, plain, priority=Priority.BULK))
    mixed = (
        Run(0, 1, plain, priority=Priority.BULK),
        Run(1, 1, plain, priority=Priority.INTERACTIVE),
    )
    _run(engine, loop, "run an interactive request beside bulk work", *mixed)
    if "score" in engine.capabilities.tasks:
        pair = engine.prepare(Passages(["a", "b"], [0, 0]), plain.sampling)
        _run(engine, loop, "score a pair", Run(0, 1, pair))
    if not pools:
        stateful = _stateful_plan(engine, plain)
        outputs = _run(engine, loop, "sample with a seed and a grammar", Run(0, 1, stateful))
        tokens = [token for output in outputs for token in output.token_ids]
        _run(engine, loop, "resume an answer", Run(0, 2, stateful, tokens[:-1]))
    if (trainable := engine.capabilities.trainable) and trainable.needs_trial:
        _try_update(cast(TrainableEngine, engine), loop)
    loop.stepper.end_warm_up()


def _try_update(engine: TrainableEngine, loop: EngineLoop) -> None:
    """The model's own weights, loaded as an update would be, must change nothing."""
    length = min(TRIAL_TOKENS, engine.capabilities.max_model_len - 1)
    prompt = TokenPrompt(
        [token % engine.capabilities.vocab_size for token in range(64, 64 + length)]
    )
    scoring = Run(0, 1, engine.prepare(prompt, Sampling(max_tokens=1, prompt_logprobs=0)))

    def logprobs() -> list[float]:
        outputs = _run(engine, loop, "score a prompt", scoring)
        return [place.chosen.logprob or 0 for o in outputs for place in o.prompt_logprobs or ()]

    if not engine.checkpoint.tensors.takes_parts:
        raise StartError("for this kind of model, --enable-rl needs its weights as safetensors")
    before = logprobs()
    engine.load_weights(None)
    engine.reset_cache()
    if (gap := fmean(abs(a - b) for a, b in zip(before, logprobs(), strict=True))) > TRIAL_GAP:
        raise StartError(
            "--enable-rl cannot be used with this model here: after the engine had loaded the same "
            f"weights again, its logprobs were off by {gap:.2f}. A newer vLLM may get it right"
        )


def _plain_plan(engine: Engine) -> PreparedRequest:
    tokens = min(TOKENS, engine.capabilities.max_model_len - 2)
    return engine.prepare(TokenPrompt([0, 0]), Sampling(max_tokens=tokens, ignore_eos=True))


def _pooling_plan(engine: Engine) -> PreparedRequest:
    pooling = Pooling("embed" if "embed" in engine.capabilities.tasks else "classify")
    return engine.prepare(TextPrompt("a"), Sampling(pooling=pooling))


def _stateful_plan(engine: Engine, plain: PreparedRequest) -> PreparedRequest:
    state = _STATE | ({"grammar": _DIGITS} if engine.tokenizer.grammar_tokenizer else {})
    honoured = {name: state[name] for name in state.keys() & engine.capabilities.options}
    return engine.prepare(TokenPrompt(plain.prompt_ids), replace(plain.sampling, **honoured))


def _run(engine: Engine, loop: EngineLoop, task: str, *runs: Run) -> list[Output]:
    """Each run starts one step after the one before. Gives the outputs of all."""
    waiting, outputs = list(runs), []
    while waiting or not loop.idle:
        if waiting:
            loop.handle(stage(engine, waiting.pop(0)))
        for output in loop.step():
            if output.failure:
                raise StartError(f"the engine cannot {task}: {output.failure.message}")
            outputs.append(output)
    return outputs
