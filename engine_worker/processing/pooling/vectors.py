"""One attempt at a pooling job. Embeddings are cut and normalized here, alike for every engine."""

import numpy as np

from engine_worker.engines.protocol import Engine, Sampled
from engine_worker.processing.attempt import Attempt
from shared.errors import ErrorCode, Failure
from shared.outputs import Finish, Output
from shared.wire import Run

_SMALLEST_NORM = 1e-12  # torch's


class PoolingAttempt(Attempt):
    def __init__(self, run: Run, engine: Engine) -> None:
        super().__init__(run)
        pooling, pooler = run.prepared.sampling.pooling, engine.capabilities.pooler
        assert pooling
        assert pooler
        self._dimensions = pooling.dimensions
        activates = pooler.normalizes if pooling.use_activation is None else pooling.use_activation
        self._normalizes = activates and pooling.task == "embed"

    def advance(self, sampled: Sampled) -> Output:
        output = Output(self.job, self.attempt, [], "", cached_tokens=sampled.cached_tokens)
        if sampled.vector is None or not np.isfinite(sampled.vector).all():
            reason = sampled.ended if sampled.vector is None else "overflow; try another --dtype"
            message = f"The model gave no usable result ({reason})."
            output.failure = Failure(ErrorCode.ENGINE_ERROR, message)
            return output
        vector = sampled.vector[: self._dimensions]
        if self._normalizes:
            vector = vector / max(float(np.linalg.norm(vector)), _SMALLEST_NORM)
        output.vector, output.finish = vector.astype("<f4").tobytes(), Finish("stop")
        return output
