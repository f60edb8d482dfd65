"""The real engines, but a request with `SEAMED` is dropped and resumed after every token.

A restart takes half a minute, and so could try only one seam in a test.
"""

import itertools
import pkgutil

from engine_worker.engines.choose import BUILT_IN
from shared.priority import Priority

SEAMED = {"cache_salt": "seamed"}
SEAMED_VLLM = f"{__name__}:vllm_engine"


def portable_engine(settings):
    return _Seamed(pkgutil.resolve_name(BUILT_IN["portable"])(settings))


def vllm_engine(settings):
    return _Seamed(pkgutil.resolve_name(BUILT_IN["vllm"])(settings))


class _Seamed:
    def __init__(self, engine):
        self._engine = engine
        self._jobs = {}  # by the key that the engine now knows: the loop's key, plan and tokens
        self._keys = itertools.count(10**9)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def stage(self, key, prepared, delivered_ids):
        return key, prepared, delivered_ids

    def add(self, job, priority):
        self._jobs[own_key := next(self._keys)] = job
        self._engine.add(self._engine.stage(own_key, *job[1:]), priority)

    def abort(self, keys):
        own_keys = [own_key for own_key, job in self._jobs.items() if job[0] in keys]
        self._engine.abort(own_keys)
        self._jobs = {key: job for key, job in self._jobs.items() if key not in own_keys}

    def step(self, budget):
        outputs = [sampled for sampled in self._engine.step(budget) if sampled.key in self._jobs]
        for sampled in outputs:
            key, prepared, delivered_ids = self._jobs[sampled.key]
            sampled.key = key
            if prepared.sampling.cache_salt == SEAMED["cache_salt"] and not sampled.ended:
                self.abort([key])
                self.add((key, prepared, delivered_ids + sampled.token_ids), Priority.INTERACTIVE)
        return outputs
