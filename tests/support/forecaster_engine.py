"""The portable engine, made to say a script: call `get_weather`, and then give a typed result.

Its template, grammars and parsers are the real ones, so a request fails if they forbid the script.
"""

import json

import torch

from engine_worker.engines.portable.load import load
from tests.support.tiny_model import END

FORECASTER = f"{__name__}:forecaster_engine"
FORECAST = {"city": "Oslo", "is_cold": True}


def _script(prompt):
    if "Snow" not in prompt:
        call = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    elif "final_result" in prompt:
        call = {"name": "final_result", "arguments": FORECAST}
    else:
        return json.dumps(FORECAST)
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def forecaster_engine(settings):
    engine = load(settings)
    stage = engine.stage

    def stage_with_script(seq_id, prepared, delivered_ids):
        sequence = stage(seq_id, prepared, delivered_ids)
        if prepared.parsing:
            text = _script(engine.tokenizer.decode(prepared.prompt_ids))
            tokens = iter([*engine.tokenizer.encode(text, False), END][len(delivered_ids) :])
            sequence._allowed = lambda logits: logits.where(
                torch.arange(len(logits)) == next(tokens, END), -torch.inf
            )
        return sequence

    engine.stage = stage_with_script
    return engine
