"""The portable engine, with its resume broken on purpose."""

from msgspec.structs import replace

from engine_worker.engines.portable.load import load


def portable_engine(settings):
    """It takes the delivered tokens, but for the last, as more of the prompt."""
    engine = load(settings)
    stage = engine.stage

    def stage_without_state(seq_id, prepared, delivered_ids):
        return stage(
            seq_id, replace(prepared, prompt_ids=prepared.prompt_ids + delivered_ids[:-1]), []
        )

    engine.stage = stage_without_state
    return engine
