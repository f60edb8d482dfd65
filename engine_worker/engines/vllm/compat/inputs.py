"""All of vLLM that comes before its core: the settings, the renderer and a request's checks."""

import functools
import logging
from typing import Any

from vllm.reasoning import ReasoningParserManager
from vllm.renderers import renderer_from_config
from vllm.v1.engine.input_processor import InputProcessor

from engine_worker.engines.vllm.compat.arguments import USAGE, engine_args
from shared.settings import EngineSettings


class Inputs:
    def __init__(self, settings: EngineSettings) -> None:
        logging.disable(logging.WARNING)  # the core's process does the same work, and logs it
        try:
            self.config = config = engine_args(settings).create_engine_config(USAGE)
            self.renderer = renderer_from_config(config)
        finally:
            logging.disable(logging.NOTSET)
        self.processor: Any = InputProcessor(config, self.renderer)
        # vLLM asks for every request, and the answer takes a tokenizer from a pool.
        self.renderer.get_eos_token_id = functools.cache(self.renderer.get_eos_token_id)
        if plugin := config.structured_outputs_config.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(plugin)
