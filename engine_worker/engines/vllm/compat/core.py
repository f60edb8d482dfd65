"""vLLM's engine core, in the process that the worker has forked for it.

`LLMEngine.step()` builds output objects for every token in series with the model, and would
make Headrace slower than `vllm serve`. So requests go straight to the core under it.
"""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from vllm.utils.system_utils import set_process_title
from vllm.v1.engine.llm_engine import LLMEngine

from engine_worker import log
from engine_worker.engines.protocol import Memory, Sampled, TokenBudget
from engine_worker.engines.vllm.adapter_slots import AdapterSlots
from engine_worker.engines.vllm.compat.arguments import USAGE, engine_args
from engine_worker.engines.vllm.compat.checks import require
from engine_worker.engines.vllm.compat.drafts import DraftCounter
from engine_worker.engines.vllm.compat.grammar_backend import GrammarBackend
from engine_worker.engines.vllm.compat.outputs import read_outputs
from engine_worker.engines.vllm.compat.resume import Resumer
from engine_worker.engines.vllm.compat.token_budget import BudgetedScheduler
from engine_worker.engines.vllm.compat.v1_runner import patch_v1_runner, uses_v1_runner
from engine_worker.processing.text.tokenizer import GrammarVocabulary
from shared.priority import Priority
from shared.settings import EngineSettings
from shared.wire import Drafts


class Staged(NamedTuple):
    checked: Any  # what vLLM's input processor made
    answered: list[int]  # the tokens that it continues after, if they are not in its prompt


class CoreFacts(NamedTuple):
    """What is known only once the model is loaded."""

    tasks: tuple[str, ...]
    max_model_len: int
    max_num_seqs: int
    prefix_cache_tokens: int
    cache_config: dict[str, str]


class VllmCore:
    def __init__(self, settings: EngineSettings) -> None:
        set_process_title("EngineCore")  # as under `vllm serve`, for top and nvidia-smi
        self._llm = LLMEngine.from_engine_args(engine_args(settings), usage_context=USAGE)
        self._config = config = self._llm.vllm_config
        self.max_num_seqs: int = config.scheduler_config.max_num_seqs
        self.is_speculative = bool(config.speculative_config)
        self._client = self._llm.engine_core
        require(self._client, "engine_core")
        self._core = self._client.engine_core
        require(self._core, "scheduler", "batch_queue", "structured_output_manager")
        self._grammars = GrammarBackend(config, self._llm.renderer.get_tokenizer())
        self._resumer = Resumer(self._core.structured_output_manager)
        self._scheduler = self._core.scheduler
        self._budget = BudgetedScheduler(self._scheduler)
        self._drafts = DraftCounter(self._scheduler) if self.is_speculative else None
        self._adapter_slots = AdapterSlots[Any](getattr(config.lora_config, "max_loras", 0))
        self._core.model_executor.register_failure_callback(_exit_for_lost_rank)
        if is_v1 := uses_v1_runner(config):
            self._llm.collective_rpc(patch_v1_runner)
        log.info(
            "vLLM runs its %s model runner, with async scheduling %s",
            "V1" if is_v1 else "V2",
            "on" if config.scheduler_config.async_scheduling else "off",
        )

    def facts(self) -> CoreFacts:
        cache = self._config.cache_config
        return CoreFacts(
            tuple(self._llm.get_supported_tasks()),
            self._config.model_config.max_model_len,
            self.max_num_seqs,
            (cache.kv_cache_size_tokens or 0) if cache.enable_prefix_caching else 0,
            {name: text for name, text in cache.metrics_info().items() if not name.startswith("_")},
        )

    def follow_grammars(
        self,
        vocabulary: GrammarVocabulary | None,
        eos: frozenset[int],
        reasoning_parser: str | None,
    ) -> None:
        manager = self._core.structured_output_manager
        self._grammars.install(manager, vocabulary, eos, reasoning_parser)

    def add(self, staged: Staged, priority: Priority) -> None:
        request, _ = self._core.preprocess_add_request(staged.checked)  # it starts the compiler
        request.priority = int(priority)
        if staged.answered:
            self._resumer.begin(request, staged.answered)
        else:
            self._admit(request)

    def abort(self, seq_ids: list[int]) -> None:
        self._resumer.remove(seq_ids)
        self._adapter_slots.remove(seq_ids)
        self._client.abort_requests([str(seq_id) for seq_id in seq_ids])

    def step(self, budget: TokenBudget | None) -> list[Sampled]:
        restored, failed = self._resumer.take_done()
        for request in restored:
            self._admit(request)
        for request in self._adapter_slots.admit():
            self._core.add_request(request)
        self._budget.set(budget)
        outputs = self._client.get_output()
        if not outputs.outputs and not self._scheduler.get_request_counts()[0]:
            time.sleep(0.001)  # all are waiting for their grammars, whose threads need the GIL
        samples = read_outputs(outputs)
        self._grammars.charge(samples)
        return samples + failed

    def memory(self) -> Memory:
        return Memory(self._scheduler.get_kv_cache_usage(), self._budget.interactive_lacks_memory)

    def drafts(self) -> Drafts:
        assert self._drafts
        return self._drafts.totals()

    def load_adapter(self, adapter: Any) -> None:
        try:
            self._llm.add_lora(adapter)
        except Exception:
            self.drop_adapter(adapter)
            raise

    def drop_adapter(self, adapter: Any) -> None:
        self._llm.remove_lora(adapter.lora_int_id)

    def gpu_uuids(self) -> list[str]:
        """This and the next call `training.WorkerExtension`."""
        return list(self._llm.collective_rpc("gpu_uuid"))

    def load_weights(self, source: Any, copy: Path | None) -> None:
        self.reset_cache()  # no step may still be under way
        self._llm.collective_rpc("load_copy", args=(source, copy))

    def reset_cache(self) -> bool:
        if not self._scheduler.has_unfinished_requests():
            # Steps that overlap keep the memory of ended requests until they have been read.
            while self._scheduler.has_requests() or self._core.batch_queue:
                self._client.get_output()
            self._core.reset_encoder_cache()
        return bool(self._core.reset_prefix_cache(reset_connector=True))

    def close(self) -> None:
        self._client.shutdown()

    def _admit(self, request: Any) -> None:
        if adapter := request.lora_request:
            seq_id, priority = int(request.request_id), Priority(request.priority)
            self._adapter_slots.add(seq_id, adapter.lora_int_id, priority, request)
        else:
            self._core.add_request(request)


def _exit_for_lost_rank() -> NoReturn:
    """An idle engine would look healthy until its next step. vLLM has logged which rank died."""
    os._exit(1)
