"""The real engines, but a request with `SEAMED` is dropped and resumed after every token.

A restart takes half a minute, and so could try only one seam in a test.
"""

import itertools
import pkgutil
from types import SimpleNamespace
from unittest import mock

from engine_worker.engines.choose import BUILT_IN
from shared.priority import Priority

SEAMED = {"cache_salt": "seamed"}
SEAMED_VLLM = f"{__name__}:vllm_engine"


def portable_engine(settings):
    engine = pkgutil.resolve_name(BUILT_IN["portable"])(settings)
    return _Seamed(engine, engine)


def vllm_engine(settings):
    """Its core is in this process, as each seam must be staged between two steps."""
    kind = pkgutil.resolve_name(BUILT_IN["vllm"])
    with mock.patch(f"{kind.core_class.__module__}.set_process_title"):  # tests find it by title
        core = kind.core_class(settings)
    here = SimpleNamespace(call=lambda name, *args: getattr(core, name)(*args), close=core.close)
    return _Seamed(kind(settings, here), core)


class _Seamed:
    core_process = None

    def __init__(self, engine, core):
        self._engine, self._core = engine, core
        self._jobs = {}  # by the id that the engine now knows: the loop's id, request and tokens
        self._seq_ids = itertools.count(10**9)

    def __getattr__(self, name):
        return getattr(self._engine if hasattr(self._engine, name) else self._core, name)

    def stage(self, seq_id, prepared, delivered_ids):
        return seq_id, prepared, delivered_ids

    def add(self, job, priority):
        self._jobs[own_id := next(self._seq_ids)] = job
        self._core.add(self._engine.stage(own_id, *job[1:]), priority)

    def abort(self, seq_ids):
        own_ids = [own_id for own_id, job in self._jobs.items() if job[0] in seq_ids]
        self._core.abort(own_ids)
        self._jobs = {seq_id: job for seq_id, job in self._jobs.items() if seq_id not in own_ids}

    def step(self, budget):
        outputs = [sampled for sampled in self._core.step(budget) if sampled.seq_id in self._jobs]
        for sampled in outputs:
            seq_id, prepared, delivered_ids = self._jobs[sampled.seq_id]
            sampled.seq_id = seq_id
            if prepared.sampling.cache_salt == SEAMED["cache_salt"] and not sampled.ended:
                self.abort([seq_id])
                self.add(
                    (seq_id, prepared, delivered_ids + sampled.token_ids), Priority.INTERACTIVE
                )
        return outputs
