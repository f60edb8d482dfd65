"""An engine with no model, for tests of everything round it. Tokens are bytes.

It answers by repeating its prompt for ever. Some prompts make it misbehave.
"""

import argparse
import itertools
import subprocess
import time
from pathlib import Path

from engine_worker.engines.flags import parse_flags
from engine_worker.engines.protocol import Sampled
from engine_worker.parsing.hermes import HermesCalls
from engine_worker.parsing.think import ThinkParser
from engine_worker.planning import Planner
from shared.capabilities import Capabilities
from shared.sampling import OPTIONS
from shared.wire import Load


class ByteCodec:
    longest_token = 1
    special_ids = frozenset({0})
    special_tokens = {"\0": 0}

    def encode(self, text, add_special_tokens):
        return list(text.encode())

    def decode(self, ids):
        return self.spell(filter(None, ids))

    def spell(self, ids):
        return bytes(ids).decode(errors="replace")


def _last_message(chat):
    parts = chat.messages[-1].content
    return "".join(part if isinstance(part, str) else part.data.decode() for part in parts)


class EchoEngine:
    codec = ByteCodec()

    def __init__(self, settings):
        parser = argparse.ArgumentParser()
        parser.add_argument("--max-num-seqs", type=int, default=64)
        parser.add_argument("--step-seconds", type=float, default=0.001)
        parser.add_argument("--gate", type=Path, help="loading waits until this file exists")
        parser.add_argument("--child", action="store_true", help="start a process, as vLLM may")
        self._flags = parse_flags("echo", parser, settings.flags)
        if self._flags.child:
            self._child = subprocess.Popen(["sleep", "600"])
        while self._flags.gate and not self._flags.gate.exists():
            time.sleep(0.02)
        self.capabilities = Capabilities(
            engine="echo",
            model=settings.model,
            options=OPTIONS - {"min_p", "logprobs", "prompt_logprobs"} | {"images"},
            max_model_len=1_000_000,
            max_num_seqs=self._flags.max_num_seqs,
            vocab_size=256,
            eos_token_ids=frozenset({0}),
            sampling_defaults={"min_p": 0.1, "top_k": 20},
        )
        self._planner = Planner(self.capabilities, self.codec, settings.prompts, _last_message)
        self._answers = {}
        self._late = []

    def tokenize(self, prompt):
        return self._planner.tokenize(prompt)

    def parser(self, plan):
        return ThinkParser(False, HermesCalls()) if plan.optional_tools else None

    def prepare(self, prompt, sampling):
        plan = self._planner.plan(prompt, sampling)
        text = bytes(plan.prompt_ids)
        if text == b"fault in prepare":
            raise RuntimeError("on purpose")
        if text.startswith(b"slow to prepare"):
            time.sleep(600)
        return plan

    def stage(self, key, plan, delivered_ids):
        prompt = bytes(plan.prompt_ids)
        if prompt == b"fault in stage":
            raise RuntimeError("on purpose")
        if prompt.startswith(b"slow to stage"):
            time.sleep(1)
        return key, prompt, itertools.islice(itertools.cycle(prompt), len(delivered_ids), None)

    def add(self, staged):
        key, prompt, tokens = staged
        if prompt == b"fault in add":
            raise RuntimeError("on purpose")
        self._answers[key] = (prompt, tokens)

    def abort(self, keys):
        # Real engines can report a token after an abort. This one always does.
        self._late += [Sampled(key, [33]) for key in keys if self._answers.pop(key, None)]

    def step(self):
        time.sleep(self._flags.step_seconds)
        sampled, self._late = self._late, []
        for key, (prompt, tokens) in list(self._answers.items())[: self._flags.max_num_seqs]:
            if prompt == b"fault in step":
                raise RuntimeError("on purpose")
            if prompt == b"stuck in step":
                time.sleep(600)
            sampled.append(Sampled(key, [next(tokens)], "error" if prompt == b"give up" else None))
        return sampled

    def load(self):
        return Load(max(0, self._flags.max_num_seqs - len(self._answers)), 0.0)

    def close(self):
        pass
