"""vLLM's engine core, in this process.

`LLMEngine.step()` builds output objects for every token in series with the model, and would
make Headrace slower than `vllm serve`. So requests go straight to the core under it.
"""

import functools
import os
import threading
import time
from typing import Any, NoReturn

from vllm.v1.engine.llm_engine import LLMEngine

from engine_worker import log
from engine_worker.engines.protocol import Memory, Sampled, TokenBudget
from engine_worker.engines.vllm.adapter_slots import AdapterSlots
from engine_worker.engines.vllm.compat.arguments import USAGE, engine_args
from engine_worker.engines.vllm.compat.checks import require
from engine_worker.engines.vllm.compat.drafts import DraftCounter
from engine_worker.engines.vllm.compat.outputs import read_outputs
from engine_worker.engines.vllm.compat.resume import restore_answer
from engine_worker.engines.vllm.compat.token_budget import BudgetedScheduler
from engine_worker.engines.vllm.compat.v1_runner import patch_v1_runner, uses_v1_runner
from shared.priority import Priority
from shared.settings import EngineSettings


class Core:
    def __init__(self, settings: EngineSettings) -> None:
        # The worker already is the engine's own process. With a further one, a step would block
        # without a timeout and the scheduler would be out of reach.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # As under `vllm serve`. vLLM cannot bind a forked rank to its NUMA node.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        self._llm = LLMEngine.from_engine_args(engine_args(settings), usage_context=USAGE)
        self.config = config = self._llm.vllm_config
        self.renderer = self._llm.renderer
        self.input_processor = self._llm.input_processor
        self.tasks = self._llm.get_supported_tasks()
        self.is_on_cpu = config.device_config.device_type == "cpu"
        # vLLM asks for every request, and the answer takes a tokenizer from a pool.
        self.renderer.get_eos_token_id = functools.cache(self.renderer.get_eos_token_id)
        self._client = self._llm.engine_core
        require(self._client, "engine_core")
        self._core = self._client.engine_core
        require(self._core, "scheduler", "batch_queue", "structured_output_manager")
        self.grammar_manager = self._core.structured_output_manager
        self._scheduler = self._core.scheduler
        self._budget = BudgetedScheduler(self._scheduler)
        self.drafts = DraftCounter(self._scheduler) if config.speculative_config else None
        self.max_loras: int = getattr(config.lora_config, "max_loras", 0)
        self._adapter_slots = AdapterSlots[Any](self.max_loras)
        self._staging = threading.Lock()  # vLLM does this part on one thread
        self._core.model_executor.register_failure_callback(_exit_for_lost_rank)
        if is_v1 := uses_v1_runner(config):
            self._llm.collective_rpc(patch_v1_runner)
        log.info(
            "vLLM runs its %s model runner, with async scheduling %s",
            "V1" if is_v1 else "V2",
            "on" if config.scheduler_config.async_scheduling else "off",
        )

    def load_adapter(self, adapter: Any) -> None:
        self._llm.add_lora(adapter)

    def drop_adapter(self, adapter: Any) -> None:
        self._llm.remove_lora(adapter.lora_int_id)

    def stage(self, seq_id: int, checked: Any, answered: list[int]) -> Any:
        """From what the input processor made, the request that the scheduler takes."""
        checked.request_id = checked.external_req_id = str(seq_id)
        with self._staging:
            request, _ = self._core.preprocess_add_request(checked)  # it starts the compiler
        if answered:
            restore_answer(request, answered, self.grammar_manager)
        return request

    def add(self, request: Any, priority: Priority) -> None:
        request.priority = int(priority)
        if adapter := request.lora_request:
            self._adapter_slots.add(int(request.request_id), adapter.lora_int_id, priority, request)
        else:
            self._core.add_request(request)

    def abort(self, seq_ids: list[int]) -> None:
        self._adapter_slots.remove(seq_ids)
        self._client.abort_requests([str(seq_id) for seq_id in seq_ids])

    def step(self, budget: TokenBudget | None) -> list[Sampled]:
        for request in self._adapter_slots.admit():
            self._core.add_request(request)
        self._budget.set(budget)
        outputs = self._client.get_output()
        if not outputs.outputs and not self._scheduler.get_request_counts()[0]:
            time.sleep(0.001)  # all are waiting for their grammars, whose threads need the GIL
        return read_outputs(outputs)

    def memory(self) -> Memory:
        return Memory(self._scheduler.get_kv_cache_usage(), self._budget.interactive_lacks_memory)

    def cache_config(self) -> dict[str, str]:
        fields = self.config.cache_config.metrics_info()
        return {name: value for name, value in fields.items() if not name.startswith("_")}

    def call_ranks(self, method: str, *arguments: Any) -> list[Any]:
        """A method of `training.WorkerExtension`."""
        return list(self._llm.collective_rpc(method, args=arguments))

    def reset_cache(self) -> bool:
        if not self._scheduler.has_unfinished_requests():
            # Steps that overlap keep the memory of ended requests until they have been read.
            while self._scheduler.has_requests() or self._core.batch_queue:
                self._client.get_output()
            self._core.reset_encoder_cache()
        return bool(self._core.reset_prefix_cache(reset_connector=True))

    def close(self) -> None:
        self._client.shutdown()


def _exit_for_lost_rank() -> NoReturn:
    """An idle engine would look healthy until its next step. vLLM has logged which rank died."""
    os._exit(1)
