"""Takes each of the engine's paths once, before it serves.

An engine that fails on one must fail here, or requests would be quarantined. And kernels that are
built on first use are built now, and not in the middle of a failover.
"""

from msgspec.structs import replace

from engine_worker.engines.protocol import Engine
from engine_worker.runtime.loop import EngineLoop, stage
from shared.errors import StartError
from shared.priority import Priority
from shared.prompts import Passages, TextPrompt, TokenPrompt
from shared.sampling import Grammar, Pooling, Sampling
from shared.wire import PreparedRequest, Run

TOKENS = 4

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
        tokens = _run(engine, loop, "sample with a seed and a grammar", Run(0, 1, stateful))
        _run(engine, loop, "resume an answer", Run(0, 2, stateful, tokens[:-1]))
    loop.stepper.end_warm_up()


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


def _run(engine: Engine, loop: EngineLoop, task: str, *runs: Run) -> list[int]:
    """Each run starts one step after the one before. Gives the tokens of all."""
    waiting, tokens = list(runs), []
    while waiting or not loop.idle:
        if waiting:
            loop.handle(stage(engine, waiting.pop(0)))
        for output in loop.step():
            if output.failure:
                raise StartError(f"the engine cannot {task}: {output.failure.message}")
            tokens += output.token_ids
    return tokens
