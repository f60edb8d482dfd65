"""vLLM's engine core, in this process. Only this file and its helpers reach into it.

`LLMEngine.step()` builds output objects for every token in series with the model, and would
make Headrace slower than `vllm serve`. So requests go straight to the core under it.
"""

import functools
import os
import time
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from engine_worker.engines.flags import parse_flags
from engine_worker.engines.protocol import Memory, Ration, Sampled, Scores
from engine_worker.engines.vllm.cpu_seeds import protect_seeded_prefills
from engine_worker.engines.vllm.rationing import Rationing
from engine_worker.engines.vllm.resume import Resumer, teach_runner_to_resume
from engine_worker.pooling.settings import saved_activation
from shared.errors import StartError
from shared.rank import Rank
from shared.settings import EngineSettings


class Core:
    def __init__(self, settings: EngineSettings) -> None:
        # The worker already is the engine's own process. With a further one, a step would block
        # without a timeout and the scheduler would be out of reach.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # The usage context gives the same default batch sizes as `vllm serve`.
        self._llm = LLMEngine.from_engine_args(
            _engine_args(settings), usage_context=UsageContext.OPENAI_API_SERVER
        )
        self.config = self._llm.vllm_config
        self.renderer = self._llm.renderer
        # vLLM asks for every request, and the answer takes a tokenizer from a pool.
        self.renderer.get_eos_token_id = functools.cache(self.renderer.get_eos_token_id)
        self.tasks = self._llm.get_supported_tasks()
        self._client = self._llm.engine_core
        self._scheduler = self._client.engine_core.scheduler
        self._rationing = Rationing(self._scheduler)
        self._resumer = Resumer(self._client.engine_core)
        self._llm.collective_rpc(teach_runner_to_resume)
        self.is_on_cpu = self.config.device_config.device_type == "cpu"
        if self.is_on_cpu:
            self._llm.collective_rpc(protect_seeded_prefills)

    def load_adapter(self, adapter: Any) -> None:
        self._llm.add_lora(adapter)

    def make_request(self, key: int, prompt: Any, params: Any, adapter: Any) -> Any:
        """Runs all of vLLM's own checks, and changes nothing in the engine."""
        request = self._llm.input_processor.process_inputs(
            str(key), prompt, params, supported_tasks=self.tasks, lora_request=adapter
        )
        return named(request, key)

    def add(self, request: Any, answered: list[int], rank: Rank) -> None:
        request.priority = int(rank)
        if answered:
            self._resumer.add(request, answered)
        else:
            self._client.add_request(request)

    def abort(self, keys: list[int]) -> None:
        request_ids = [str(key) for key in keys]
        self._resumer.abort(request_ids)
        self._client.abort_requests(request_ids)

    def step(self, ration: Ration | None) -> list[Sampled]:
        refused = self._resumer.schedule()
        self._rationing.apply(ration)
        outputs = self._client.get_output().outputs
        if not outputs and not self._scheduler.get_request_counts()[0]:
            time.sleep(0.001)  # all are waiting for their grammars, whose threads need the GIL
        return [*refused, *map(_sampled, outputs)]

    def memory(self) -> Memory:
        return Memory(self._scheduler.get_kv_cache_usage(), self._rationing.chat_lacks_memory)

    def call_ranks(self, method: str, *arguments: Any) -> list[Any]:
        """A method of `training.WorkerExtension`."""
        return list(self._llm.collective_rpc(method, args=arguments))

    def reset_cache(self) -> bool:
        core = self._client.engine_core
        if not self._scheduler.has_unfinished_requests():
            # Steps that overlap keep the memory of ended requests until they have been read.
            while self._scheduler.has_requests() or core.batch_queue:
                self._client.get_output()
            core.reset_encoder_cache()
        return bool(core.reset_prefix_cache(reset_connector=True))

    def close(self) -> None:
        self._client.shutdown()


def named(request: Any, key: int) -> Any:
    request.request_id = request.external_req_id = str(key)
    return request


def _sampled(output: Any) -> Sampled:
    ended = None if output.finish_reason is None else str(output.finish_reason)
    sampled = Sampled(int(output.request_id), output.new_token_ids, ended)
    if output.prefill_stats:
        sampled.cached_tokens = output.prefill_stats.num_cached_tokens
    if output.pooling_output is not None:
        sampled.vector = output.pooling_output.float().numpy()
    if output.new_logprobs:
        sampled.scores = _scores(output.new_logprobs)
    if output.new_prompt_logprobs_tensors:
        sampled.prompt_scores = _scores(output.new_prompt_logprobs_tensors)
    return sampled


def _scores(arrays: Any) -> list[Scores]:
    token_ids, logprobs, ranks = (array.tolist() for array in arrays[:3])
    return list(map(Scores, token_ids, logprobs, ranks))


def _engine_args(settings: EngineSettings) -> EngineArgs:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=settings.model, scheduling_policy="priority")
    args = EngineArgs.from_cli_args(parse_flags("vllm", parser, settings.flags))
    if args.data_parallel_size > 1:
        raise StartError("--data-parallel-size is not supported: use --replicas")
    if args.scheduling_policy != "priority":
        raise StartError("--scheduling-policy must be priority, which puts chats before bulk work")
    if args.skip_tokenizer_init:
        raise StartError("--skip-tokenizer-init is not supported: answers are sent as text")
    if settings.adapters:
        args.enable_lora = True
    activation = saved_activation(settings.model, args.revision)
    if activation and isinstance(args.hf_overrides, dict):  # vLLM looks only in config.json
        args.hf_overrides.setdefault("sentence_transformers", {"activation_fn": activation})
    if settings.weight_sync_timeout:
        if args.worker_extension_cls or args.enable_lora:
            raise StartError("--enable-rl cannot be used with adapters or --worker-extension-cls")
        args.worker_extension_cls = "engine_worker.engines.vllm.training.WorkerExtension"
    args.reasoning_parser = settings.parsers.reasoning_parser or ""
    # The core keeps the first grammar back end that a request picks, so none may pick. llguidance
    # compiles in bounded time, but the grammars that tool parsers write need xgrammar.
    if args.structured_outputs_config.backend == "auto":
        has_parser = settings.parsers.tool_call_parser is not None
        args.structured_outputs_config.backend = "xgrammar" if has_parser else "guidance"
        args.structured_outputs_config.disable_any_whitespace = True  # see `source_for_guidance`
    args.disable_log_stats = True  # only `LLMEngine.step()` would read them
    return args
