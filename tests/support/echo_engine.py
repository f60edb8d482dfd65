"""An engine with no model, for tests of everything round it. Tokens are bytes.

It answers by repeating its prompt for ever. Some prompts make it misbehave.
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.simulated import ByteTokenizer
from engine_worker.engines.flags import parse_flags
from engine_worker.engines.protocol import Memory, Sampled
from engine_worker.processing.parsing.hermes import HermesCalls
from engine_worker.processing.parsing.think import ThinkParser
from engine_worker.processing.prepare import Preparer
from shared.capabilities import Capabilities
from shared.sampling import OPTIONS


def _last_message(chat, salt):
    parts = chat.messages[-1].content
    return "".join(part if isinstance(part, str) else part.data.decode() for part in parts)


def _die():
    time.sleep(0.2)  # for the last step's report to leave
    os.kill(os.getpid(), signal.SIGKILL)


def _spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def _pause_in(folder):
    (folder / "begun").touch()
    while not (folder / "may end").exists():
        time.sleep(0.02)
    (folder / "ended").touch()


def _compile():
    spin = "import time; end = time.time() + 3\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", spin], check=True)


SLOW_GRAMMAR_SECONDS = 0.05
LONG_TO_READ = "long to read" + "." * 100
_IN_STEP = {
    b"fault in step": lambda: 1 / 0,
    b"abort in step": os.abort,
    b"stuck in step": lambda: time.sleep(600),
    b"spin": lambda: _spin(600),
    b"compile": _compile,
    b"slow grammar": lambda: time.sleep(SLOW_GRAMMAR_SECONDS),
    LONG_TO_READ.encode(): lambda: _spin(3),
}


class EchoEngine:
    tokenizer = ByteTokenizer()

    def __init__(self, settings):
        parser = argparse.ArgumentParser()
        parser.add_argument("--max-num-seqs", type=int, default=64)
        parser.add_argument("--step-seconds", type=float, default=0.001)
        parser.add_argument("--gate", type=Path, help="loading waits until this file exists")
        parser.add_argument("--child", action="count", help="twice: also one outside the group")
        parser.add_argument("--fail-if", type=Path, help="loading fails if this file exists")
        parser.add_argument("--fail-on-gpu", help="loading fails on this device")
        parser.add_argument("--on-accelerator", action="store_true")
        parser.add_argument("--cannot-step", action="store_true")
        self._flags = parse_flags("echo", parser, settings.flags)
        if self._flags.child:
            self._children = [
                subprocess.Popen(["sleep", "600"], start_new_session=leaves_group)
                for leaves_group in (False, True)[: self._flags.child]
            ]
        is_on_bad_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "") == self._flags.fail_on_gpu
        if is_on_bad_gpu or (self._flags.fail_if and self._flags.fail_if.exists()):
            raise OSError("the weights are gone")
        while self._flags.gate and not self._flags.gate.exists():
            time.sleep(0.02)
        self.capabilities = Capabilities(
            engine="echo",
            model=settings.model,
            on_accelerator=self._flags.on_accelerator,
            options=OPTIONS - {"min_p", "logprobs", "prompt_logprobs"} | {"images"},
            max_model_len=1_000_000,
            max_num_seqs=self._flags.max_num_seqs,
            vocab_size=256,
            eos_token_ids=frozenset({0}),
            sampling_defaults={"min_p": 0.1, "top_k": 20},
        )
        self._preparer = Preparer(
            self.capabilities, self.tokenizer, settings.prompts, _last_message
        )
        self.answers = {}
        self._late = []

    def tokenize(self, prompt):
        return self._preparer.tokenize(prompt)

    def parser(self, prepared):
        return ThinkParser(False, HermesCalls()) if prepared.optional_tools else None

    def prepare(self, prompt, sampling):
        prepared = self._preparer.prepare(prompt, sampling)
        text = bytes(prepared.prompt_ids)
        if text == b"fault in prepare":
            raise RuntimeError("on purpose")
        if text == b"crash in prepare":
            os.abort()
        if text.startswith(b"slow to prepare"):
            time.sleep(600)
        return prepared

    def stage(self, seq_id, prepared, delivered_ids):
        prompt = bytes(prepared.prompt_ids)
        if prompt == b"fault in stage":
            raise RuntimeError("on purpose")
        if prompt.startswith(b"stage in "):
            _pause_in(Path(prompt.splitlines()[0].removeprefix(b"stage in ").decode()))
        tokens = itertools.islice(itertools.cycle(prompt), len(delivered_ids), None)
        # With `cache_salt: "die at 3"`, the worker is killed when it has sent three tokens.
        seam = int((prepared.sampling.cache_salt or "").partition("die at ")[2] or 0)
        if len(delivered_ids) < seam:
            tokens = itertools.chain(itertools.islice(tokens, seam), iter(_die, None))
        return seq_id, prompt, tokens

    def add(self, staged, priority):
        seq_id, prompt, tokens = staged
        if prompt == b"fault in add":
            raise RuntimeError("on purpose")
        self.answers[seq_id] = (prompt, tokens)

    def abort(self, seq_ids):
        # Real engines can report a token after an abort. This one always does.
        self._late += [
            Sampled(seq_id, [33]) for seq_id in seq_ids if self.answers.pop(seq_id, None)
        ]

    def step(self, budget):
        if self._flags.cannot_step:
            raise RuntimeError("on purpose")
        is_warm_up = not any(any(prompt) for prompt, _ in self.answers.values())
        time.sleep(0 if is_warm_up else self._flags.step_seconds)
        sampled, self._late = self._late, []
        for seq_id, (prompt, tokens) in self.answers.items():
            _IN_STEP.get(prompt, bool)()
            if prompt != b"never scheduled":
                ended = "error" if prompt == b"give up" else None
                sampled.append(Sampled(seq_id, [next(tokens)], ended))
            if prompt == b"slow grammar":
                sampled[-1].slow_grammar_seconds = SLOW_GRAMMAR_SECONDS
        return sampled

    def memory(self):
        return Memory(0.0)

    def close(self):
        pass


class _EchoCore(EchoEngine):
    is_speculative = False

    def __init__(self, settings):
        super().__init__(settings)
        self.max_num_seqs = self.capabilities.max_num_seqs

    def add(self, staged, priority):
        super().add(self.stage(*staged), priority)

    def step(self, budget):
        samples = super().step(budget)
        for sampled in samples:  # only its first step is a prefill, and may take so long
            if self.answers.get(sampled.seq_id, [None])[0] == LONG_TO_READ.encode():
                sampled.ended = "length"
        return samples

    def pid(self):
        return os.getpid()


class SplitEchoEngine(EchoEngine):
    """Its steps are in a process of their own, as vLLM's are."""

    core_class = _EchoCore

    def __init__(self, settings, core_process):
        self.core_process, self.close = core_process, core_process.close
        print("The core has the pid", core_process.call("pid"), flush=True)
        super().__init__(settings)

    def stage(self, seq_id, prepared, delivered_ids):
        return seq_id, prepared, delivered_ids
