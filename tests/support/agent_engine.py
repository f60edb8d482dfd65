"""An engine with a context of 32,000 real tokens, which plays a coding agent's model by a script.

It runs `sh step.sh` until that prints the last step, and writes a summary when it is asked for one.
"""

import argparse
import json
import re
import time
from pathlib import Path

from transformers import AutoTokenizer

from engine_worker.engines.flags import parse_flags
from engine_worker.engines.protocol import Memory, Sampled
from engine_worker.processing.parsing.hermes import HermesCalls
from engine_worker.processing.parsing.think import ThinkParser
from engine_worker.processing.prepare import Preparer
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from shared.capabilities import Capabilities
from shared.errors import RequestError
from shared.sampling import OPTIONS
from tests.support.smollm import END, MODEL

AGENT_ENGINE = f"{__name__}:AgentEngine"
CONTEXT = 32_000
DONE = "Every step has run."
_SHELLS = {"Bash": "command", "exec_command": "cmd"}
_ASKS_FOR_SUMMARY = re.compile("create a detailed summary|CONTEXT CHECKPOINT COMPACTION")
_TURN = "\n=== "


def _render(chat, salt):
    turns = [chat.tools.definitions] if chat.tools else []
    for message in chat.messages:
        calls = [call.name + call.arguments for call in message.tool_calls]
        turns.append(" ".join([message.role, message.reasoning or "", *message.content, *calls]))
    return _TURN.join(turns)


class AgentEngine:
    def __init__(self, settings):
        parser = argparse.ArgumentParser()
        parser.add_argument("--folder", type=Path, help="for its journal, and its pauses")
        self._folder = parse_flags("agent", parser, settings.flags).folder
        hf_tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tokenizer = wrap_tokenizer(hf_tokenizer, len(hf_tokenizer), frozenset({END}))
        self.capabilities = Capabilities(
            engine="agent",
            model=settings.model,
            options=OPTIONS,
            max_model_len=CONTEXT,
            max_num_seqs=8,
            vocab_size=len(hf_tokenizer),
            eos_token_ids=frozenset({END}),
        )
        self._preparer = Preparer(self.capabilities, self.tokenizer, settings.prompts, _render)
        self.tokenize = self._preparer.tokenize
        self._answers = {}

    def prepare(self, prompt, sampling):
        try:
            return self._preparer.prepare(prompt, sampling)
        except RequestError as error:
            self._note(kind="refusal", tokens=error.failure.tokens[0])
            raise

    def parser(self, prepared):
        return ThinkParser(False, HermesCalls() if prepared.optional_tools else None)

    def stage(self, seq_id, prepared, delivered_ids):
        prompt, tools = self.tokenizer.decode(prepared.prompt_ids), prepared.optional_tools
        names = (
            [tool["function"]["name"] for tool in json.loads(tools.definitions)] if tools else []
        )
        steps = [tuple(map(int, pair)) for pair in re.findall(r"STEP (\d+) of (\d+)", prompt)]
        step, last = max(steps, default=(0, None))
        if _ASKS_FOR_SUMMARY.search(prompt.rpartition(_TURN)[2]):
            kind, text = "summary", f"<summary>It has come to STEP {step} of {last}.</summary>"
        elif step == last:
            kind, text = "end", DONE
        elif shell := next(filter(_SHELLS.get, names), None):
            call = {"name": shell, "arguments": {_SHELLS[shell]: f"sh step.sh {step + 1}"}}
            kind, text = "call", f"<think>On.</think><tool_call>{json.dumps(call)}</tool_call>"
        else:
            kind, text = "other", "Hello there, and welcome."
        self._note(kind=kind, step=step, tokens=len(prepared.prompt_ids), after=len(delivered_ids))
        ids = [*self.tokenizer.encode(text, False), END][len(delivered_ids) :]
        return seq_id, ids, self._folder / f"pause-{step}"

    def add(self, staged, priority):
        self._answers[staged[0]] = staged[1:]

    def abort(self, seq_ids):
        self._answers = {key: self._answers[key] for key in self._answers.keys() - seq_ids}

    def step(self, budget):
        """While a step's pause file exists, its call stops short of its last tokens."""
        time.sleep(0.001)
        sampled = []
        for seq_id, (ids, pause) in self._answers.items():
            if len(ids) == 9 and pause.exists():
                pause.with_suffix(".reached").touch()
            elif ids:
                sampled.append(Sampled(seq_id, [ids.pop(0)]))
        return sampled

    def memory(self):
        return Memory(0.0)

    def close(self):
        pass

    def _note(self, **facts):
        with (self._folder / "journal").open("a") as journal:
            journal.write(json.dumps(facts) + "\n")
