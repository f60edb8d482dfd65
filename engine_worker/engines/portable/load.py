"""Finds out what kind of model it is, and loads the portable engine for that kind."""

import os

import torch

from engine_worker import log
from engine_worker.engines.portable.engine import PortableEngine
from engine_worker.engines.portable.options import parse_options
from engine_worker.engines.portable.poolers import pooling_model
from engine_worker.engines.portable.pooling import PoolingEngine
from engine_worker.engines.protocol import Engine
from shared.errors import StartError
from shared.settings import EngineSettings


def load(settings: EngineSettings) -> Engine:
    options = parse_options(settings)
    if "OMP_NUM_THREADS" not in os.environ:
        # Compute threads wait for each other, so one that shares a core with the front would
        # slow them all many times over.
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    log.info("The portable engine runs on %s", options.device)
    try:
        if model := pooling_model(settings.model, options):
            return PoolingEngine(settings, options, model)
        return PortableEngine(settings, options)
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"{settings.model!r} does not fit in the free memory of {options.device}. To run it "
            "on the CPU, pass --device cpu"
        ) from error
