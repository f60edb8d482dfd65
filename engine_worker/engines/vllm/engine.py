"""The `Engine` protocol on vLLM: all the work on text. The model is in `VllmCore`."""

import contextlib
import functools
import itertools
import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from msgspec.structs import replace
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest

from engine_worker.engines.model_files import eos_token_ids, hub_commit
from engine_worker.engines.vllm.compat.core import CoreFacts, Staged, VllmCore
from engine_worker.engines.vllm.compat.grammars import Grammars
from engine_worker.engines.vllm.compat.inputs import Inputs
from engine_worker.engines.vllm.compat.media import MediaError
from engine_worker.engines.vllm.compat.mistral import MistralCommonTokenizer, is_mistral
from engine_worker.engines.vllm.compat.parser_choice import choose_parsers
from engine_worker.engines.vllm.compat.parsers import Parsers
from engine_worker.engines.vllm.compat.pooling import describe_pooler, pooling_params, usable_length
from engine_worker.engines.vllm.compat.renderer import Renderer
from engine_worker.engines.vllm.params import sampling_params
from engine_worker.processing.parsing.parser import Parser
from engine_worker.processing.parsing.samples import Samples
from engine_worker.processing.pooling.prepare import PoolingPreparer
from engine_worker.processing.pooling.settings import saved_settings
from engine_worker.processing.prepare import Preparer, field_of
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from engine_worker.processing.thinking import ReasoningFormat
from engine_worker.stepping.core_process import CoreProcess
from engine_worker.weights.checkpoint import Checkpoint, Source
from engine_worker.weights.lora import read_tensors, require_fit
from engine_worker.weights.tensors import build_empty, shapes_of
from shared.capabilities import Capabilities, Trainable
from shared.errors import RequestError, StartError, invalid
from shared.prompts import Prompt, TextPrompt, TokenPrompt
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.wire import Media, PreparedRequest

_REFUSALS = VLLMClientError, ValueError, TemplateError, MediaError
# xgrammar begins an error with the time, and a place in its own source.
_XGRAMMAR_STAMP = re.compile(r"\[\d\d:\d\d:\d\d\] \S+:\d+: ")


class VllmEngine:
    core_class = VllmCore

    def __init__(self, settings: EngineSettings, core_process: CoreProcess) -> None:
        self.core_process = core_process
        self._inputs = inputs = Inputs(settings)
        config, hf_tokenizer = inputs.config, inputs.renderer.get_tokenizer()
        model, vocab_size = config.model_config, config.model_config.get_vocab_size()
        generates = model.runner_type == "generate"
        eos_ids = eos_token_ids(
            model.try_get_generation_config(), inputs.renderer.get_eos_token_id()
        )
        self.tokenizer = (
            MistralCommonTokenizer(hf_tokenizer)
            if is_mistral(hf_tokenizer)
            else wrap_tokenizer(
                hf_tokenizer, vocab_size, eos_ids, generates, model.tokenizer_revision
            )
        )
        self._renderer = Renderer(inputs.renderer, settings.prompts.content_format)
        self._grammars = Grammars(config, hf_tokenizer, self.tokenizer)
        build = functools.partial(
            Parsers,
            hf_tokenizer=hf_tokenizer,
            tokenizer=self.tokenizer,
            model_config=model,
            can_nest_grammars=self._grammars.can_nest,
        )
        samples = Samples(self._renderer.render, self.tokenizer, eos_ids, settings)
        self._parsers = (
            choose_parsers(settings.parsers, config, hf_tokenizer, samples, build)
            if generates
            else build(None, None)
        )
        facts: CoreFacts = core_process.call("facts")  # all before this ran beside the load
        self._tasks, model.max_model_len = facts.tasks, facts.max_model_len
        tasks, pooler, context = {"completion"}, None, model.max_model_len
        if "generate" in facts.tasks:
            vocabulary = self.tokenizer.grammar_tokenizer and self.tokenizer.grammar_vocabulary()
            core_process.call("follow_grammars", vocabulary, eos_ids, self._parsers.names[1])
        else:
            tasks, pooler = describe_pooler(model, facts.tasks)
            context = usable_length(model, hf_tokenizer)
        self._adapters: dict[str, LoRARequest] = {}
        self._adapter_ids = itertools.count(1)
        self.capabilities = Capabilities(
            engine="vllm",
            model=settings.model,
            revision=hub_commit(settings.model, model.revision),
            on_accelerator=not _is_on_cpu(config),
            tasks=frozenset(tasks | ({"chat"} if self._renderer.can_chat() else set())),
            options=OPTIONS | self._renderer.media_kinds(),
            max_model_len=context,
            max_num_seqs=facts.max_num_seqs,
            max_logprobs=vocab_size if model.max_logprobs == -1 else model.max_logprobs,
            vocab_size=vocab_size,
            eos_token_ids=eos_ids,
            sampling_defaults=model.get_diff_sampling_param(),
            tokenizer_info=self.tokenizer.info(),
            pooler=pooler,
            trainable=self._trainable(config)
            if settings.weight_sync_timeout and not pooler
            else None,
            is_speculative=bool(config.speculative_config),
            max_loras=getattr(config.lora_config, "max_loras", 0),
            prefix_cache_tokens=facts.prefix_cache_tokens if generates else 0,
            cache_config=facts.cache_config,
        )
        # The last prepared request, with vLLM's request that was made to check it. Its start
        # usually comes next. Holding it keeps its id its own.
        self._checked: dict[int, tuple[PreparedRequest, Any]] = {}
        preparer = self.capabilities, self.tokenizer, settings.prompts, self._renderer.render
        self._preparer = (
            Preparer(*preparer)
            if generates
            else PoolingPreparer(*preparer, saved=saved_settings(settings.model, model.revision))
        )

    def tokenize(self, prompt: Prompt) -> list[int]:
        try:
            if media := self._media(prompt):
                return self._expanded_ids(media)
            return self._preparer.tokenize(prompt)
        except _REFUSALS as error:
            raise _refusal(field_of(prompt), error) from error

    def prepare(self, prompt: Prompt, sampling: Sampling) -> PreparedRequest:
        field: str | None = _media_field(prompt) or field_of(prompt, sampling)
        try:
            if media := self._media(prompt):
                ids = self._expanded_ids(media)
                prepared = replace(self._preparer.prepare(prompt, sampling, ids), media=media)
                if len(prepared.prompt_ids) < len(ids):
                    raise invalid(field, f"A prompt cannot be truncated when `{field}` has media.")
            else:
                prepared = self._preparer.prepare(prompt, sampling)
            field = "tools"
            prepared = self._parsers.for_answer(prepared).adjust(prepared)
            field = prepared.sampling.grammar.field if prepared.sampling.grammar else None
            self._checked = {id(prepared): (prepared, self._check(prepared, [], []))}
        except _REFUSALS as error:
            raise _refusal(field, error) from error
        return prepared

    def parser(self, prepared: PreparedRequest) -> Parser | None:
        return self._parsers.for_answer(prepared).parser(prepared)

    def reasoning_format(self, prepared: PreparedRequest) -> ReasoningFormat | None:
        return self._parsers.for_answer(prepared).reasoning_format(prepared)

    def stage(self, seq_id: int, prepared: PreparedRequest, delivered_ids: list[int]) -> Staged:
        # The plain way to go on is a longer prompt, but vLLM starts some state at a prompt's end.
        answered = delivered_ids if _has_state(prepared.sampling) else []
        if not delivered_ids and (kept := self._checked.pop(id(prepared), None)):
            checked = kept[1]
        else:
            checked = self._check(prepared, [] if answered else delivered_ids, answered)
        checked.request_id = checked.external_req_id = str(seq_id)
        return Staged(checked, answered)

    def close(self) -> None:
        self.core_process.close()

    def load_adapter(self, key: str, folder: Path) -> None:
        """One that first failed to load inside a step would take the engine with it."""
        require_fit(read_tensors(folder), self._shapes)
        # The prefix cache goes by this name, so other weights never meet its entries.
        request = LoRARequest(key, next(self._adapter_ids), str(folder))
        self.core_process.call("load_adapter", request)
        self._adapters[key] = request

    def drop_adapter(self, key: str) -> None:
        self.core_process.call("drop_adapter", self._adapters.pop(key))

    @functools.cached_property
    def _shapes(self) -> dict[str, list[int]]:
        model = self._inputs.config.model_config
        with contextlib.suppress(Exception):  # transformers does not know every model of vLLM's
            return shapes_of(build_empty(model.hf_config))
        return {}

    def load_weights(self, copy: Path | None) -> None:
        self.core_process.call("load_weights", self._source, copy)

    def reset_cache(self) -> bool:
        return bool(self.core_process.call("reset_cache"))

    def _trainable(self, config: Any) -> Trainable:
        model = config.model_config
        described = getattr(model.hf_config, "quantization_config", None) or {}
        if model.quantization and described.get("format") != "int-quantized":
            raise StartError(
                "the only quantized models that --enable-rl takes are compressed-tensors' "
                "int-quantized, as no other kind is known to be right after an update"
            )
        if model.quantization and _is_on_cpu(config) and not model.enforce_eager:
            raise StartError("for a quantized model on a CPU, --enable-rl needs --enforce-eager")
        is_recurrent = model.is_hybrid or model.is_attention_free
        repacks = model.quantization or model.is_moe or model.is_deepseek_mla or is_recurrent
        self._source = Source(model.model, model.revision, model.trust_remote_code)
        self.checkpoint = Checkpoint(self._source)
        return Trainable(
            "gloo" if _is_on_cpu(config) else "nccl",
            self.core_process.call("gpu_uuids"),
            self.checkpoint.tensors,
            str(model.dtype),
            model.logprobs_mode,
            getattr(config.lora_config, "max_lora_rank", 0),
            model.quantization,
            needs_trial=bool(repacks),
        )

    def _check(self, prepared: PreparedRequest, in_prompt: list[int], answered: list[int]) -> Any:
        """Runs all of vLLM's own checks, and changes nothing in the engine."""
        sampling = prepared.sampling
        checked = self._inputs.processor.process_inputs(
            "unnamed",
            self._renderer.engine_input(prepared, in_prompt),
            pooling_params(prepared)
            if sampling.pooling
            else sampling_params(prepared, len(in_prompt), answered),
            supported_tasks=self._tasks,
            lora_request=self._adapters[key] if (key := sampling.adapter_key) else None,
        )
        if sampling.grammar:
            self._grammars.attach(sampling.grammar, checked)
            self._parsers.for_answer(prepared).say_where_grammar_starts(prepared, checked)
        return checked

    def _expanded_ids(self, media: Media) -> list[int]:
        """For some models vLLM decodes the prompt, puts the images in, and tokenizes it again."""
        ids = self._renderer.expanded_ids(media)
        if self._spelled_count(ids) < self._spelled_count(media.marked_ids):
            raise MediaError("images beside the name of a control token, which this model refuses")
        return ids

    def _spelled_count(self, ids: list[int]) -> int:
        control = self.tokenizer.control_tokens
        real = set(control.ids.values())
        return len(
            control.pattern.findall(
                self.tokenizer.decode_with_special([t for t in ids if t not in real])
            )
        )

    def _media(self, prompt: Prompt) -> Media | None:
        images, audio = getattr(prompt, "images", []), getattr(prompt, "audio", None)
        return Media(images, self._preparer.tokenize(prompt), audio) if images or audio else None


def _is_on_cpu(config: Any) -> bool:
    return bool(config.device_config.device_type == "cpu")


def _media_field(prompt: Prompt) -> str | None:
    if isinstance(prompt, TokenPrompt) and prompt.audio:
        return "prompt_embeds"
    return "images" if isinstance(prompt, TextPrompt) and prompt.images else None


def _has_state(sampling: Sampling) -> bool:
    counts = sampling.presence_penalty or sampling.frequency_penalty or sampling.bad_words
    return bool(sampling.grammar or counts or sampling.vllm_xargs or sampling.seed is not None)


def _refusal(field: str | None, error: Exception) -> RequestError:
    """Turns vLLM's ways of refusing a request into ours."""
    if isinstance(error, MediaError):
        return invalid(field, f"`{field}` has {error}.")
    field = field or getattr(error, "parameter", None)
    what = f"`{field}`" if field else "the request"
    reason = _XGRAMMAR_STAMP.sub("", str(error)[:500]).strip()
    return invalid(field, f"vLLM refused {what}: {reason}")
