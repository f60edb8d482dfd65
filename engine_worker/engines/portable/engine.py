"""The `Engine` protocol on a transformers model that generates text."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers import AutoTokenizer

from engine_worker import log
from engine_worker.engines.model_files import eos_token_ids, hub_commit, sampling_defaults
from engine_worker.engines.portable.chat import ChatRenderer
from engine_worker.engines.portable.constraint import Constraint
from engine_worker.engines.portable.formats import check_formats
from engine_worker.engines.portable.model import PackedModel
from engine_worker.engines.portable.options import check_length, source_of
from engine_worker.engines.portable.scheduler import Scheduler
from engine_worker.engines.portable.sequence import PortableSequence
from engine_worker.engines.protocol import Memory, Sampled, TokenBudget
from engine_worker.processing.grammars.calls import hermes_grammar
from engine_worker.processing.grammars.compiler import GrammarCompiler
from engine_worker.processing.parsing import hermes
from engine_worker.processing.parsing.answer import TURNED_OFF, cannot_call, with_parsed_calls
from engine_worker.processing.parsing.samples import Samples
from engine_worker.processing.parsing.think import ThinkParser, opens_think_block
from engine_worker.processing.prepare import Preparer
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from engine_worker.processing.thinking import THINK_TAGS, ReasoningFormat
from engine_worker.weights.checkpoint import Checkpoint, Source
from shared.capabilities import Capabilities, Trainable
from shared.errors import StartError
from shared.priority import Priority
from shared.prompts import Prompt, ToolUse
from shared.sampling import OPTIONS, Sampling
from shared.settings import NO_PARSER, EngineSettings
from shared.wire import PreparedRequest

_ANY_RANK = 2**16


class PortableEngine:
    def __init__(self, settings: EngineSettings, options: Namespace) -> None:
        self._model = model = PackedModel(settings.model, options)
        hf_tokenizer: Any = AutoTokenizer.from_pretrained(settings.model, **source_of(options))
        cache_tokens = options.kv_cache_memory_bytes // model.kv_bytes_per_token
        max_loras = (options.max_loras or options.max_num_seqs) if options.enable_lora else 0
        self._scheduler = Scheduler(
            options.max_num_batched_tokens, cache_tokens, max_loras, options.enable_prefix_caching
        )
        eos_ids = eos_token_ids(model.generation_config, hf_tokenizer.eos_token_id)
        self.tokenizer = tokenizer = wrap_tokenizer(
            hf_tokenizer, model.vocab_size, eos_ids, revision=options.revision
        )
        self._grammars = tokenizer.grammar_tokenizer and GrammarCompiler(
            tokenizer.grammar_tokenizer
        )
        self._logprobs_mode = options.logprobs_mode
        self.capabilities = Capabilities(
            engine="portable",
            model=settings.model,
            revision=hub_commit(settings.model, options.revision),
            on_accelerator=options.device != "cpu",
            tasks=frozenset(
                {"completion", "chat"} if hf_tokenizer.chat_template else {"completion"}
            ),
            options=OPTIONS - {"vllm_xargs", None if self._grammars else "grammar"},
            max_model_len=_context_length(
                options.max_model_len, model.config.max_position_embeddings, cache_tokens
            ),
            max_num_seqs=options.max_num_seqs,
            max_logprobs=options.max_logprobs,
            vocab_size=model.vocab_size,
            eos_token_ids=eos_ids,
            sampling_defaults=sampling_defaults(model.generation_config),
            tokenizer_info=tokenizer.info(),
            trainable=self._trainable(settings, options) if settings.weight_sync_timeout else None,
            max_loras=max_loras,
            prefix_cache_tokens=cache_tokens if options.enable_prefix_caching else 0,
        )
        renderer = ChatRenderer(hf_tokenizer, settings.prompts.content_format)
        self._preparer = Preparer(self.capabilities, tokenizer, settings.prompts, renderer.render)
        self._parses_calls = settings.parsers.tool_call_parser != NO_PARSER
        self._parses_reasoning = settings.parsers.reasoning_parser != NO_PARSER
        self._writes_hermes = check_formats(
            Samples(renderer.render, tokenizer, eos_ids, settings), settings.parsers
        )

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._preparer.tokenize(prompt)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> PreparedRequest:
        prepared = self._preparer.prepare(prompt, sampling)
        tools = prepared.callable_tools
        if prepared.optional_tools and not self._parses_calls:
            raise cannot_call(TURNED_OFF)
        if tools and self._grammars and self._needs_hermes_grammar(tools, prepared.sampling):
            content = None if tools.is_forced else prepared.sampling.grammar
            prepared = with_parsed_calls(prepared, hermes_grammar(tools, content, self.tokenizer))
        if prepared.parsed_tools and hermes.OPEN in self.tokenizer.special_tokens:
            sampling = replace(prepared.sampling, skip_special_tokens=False)
            prepared = replace(prepared, sampling=sampling)
        self._constraint(prepared)
        return prepared

    def parser(self, prepared: PreparedRequest) -> ThinkParser | None:
        if prepared.parsing is None:
            return None
        calls = hermes.HermesCalls() if prepared.parsed_tools else None
        if not self._parses_reasoning:
            return ThinkParser(False, calls, may_open=False) if calls else None
        is_open = self._starts_in_reasoning(prepared)
        if prepared.sampling.grammar and not is_open and not calls:
            return None  # the grammar holds from the first token, so all of it is content
        return ThinkParser(is_open, calls)

    def reasoning_format(self, prepared: PreparedRequest) -> ReasoningFormat | None:
        return THINK_TAGS if self._parses_reasoning or not prepared.sampling.grammar else None

    def stage(
        self, seq_id: int, prepared: PreparedRequest, delivered_ids: list[int]
    ) -> PortableSequence:
        eos_ids = self.capabilities.eos_token_ids
        bad_words = [ids for word in prepared.sampling.bad_words for ids in self._spellings(word)]
        return PortableSequence(
            *(seq_id, prepared, delivered_ids, self._constraint(prepared), eos_ids, bad_words),
            logprobs_mode=self._logprobs_mode,
        )

    def add(self, staged: PortableSequence, priority: Priority) -> None:
        staged.priority = priority
        self._scheduler.add(staged)

    def abort(self, seq_ids: list[int]) -> None:
        for seq_id in seq_ids:
            self._scheduler.remove(seq_id)

    def step(self, budget: TokenBudget | None) -> list[Sampled]:
        chunks = self._scheduler.schedule(budget)
        if not chunks:
            return []
        sequences = map(self._scheduler.sequence, chunks)
        sampled = map(
            PortableSequence.advance, sequences, self._model.forward(list(chunks.values()))
        )
        return list(filter(None, sampled))

    def memory(self) -> Memory:
        return self._scheduler.memory()

    def close(self) -> None:
        """Everything that this engine holds goes with its process."""

    def load_adapter(self, key: str, folder: Path) -> None:
        assert self._model.adapters
        self._model.adapters.load(key, folder)

    def drop_adapter(self, key: str) -> None:
        assert self._model.adapters
        self._model.adapters.drop(key)

    def load_weights(self, copy: Path | None) -> None:
        self._model.load_weights(dict(self.checkpoint.read(copy)))

    def reset_cache(self) -> bool:
        self._scheduler.forget_prefixes()
        return True

    def _trainable(self, settings: EngineSettings, options: Namespace) -> Trainable:
        if getattr(self._model.config, "quantization_config", None):
            raise StartError("on the portable engine, --enable-rl takes no quantized model")
        self.checkpoint = Checkpoint(Source(settings.model, **source_of(options)))
        rank = options.max_lora_rank or _ANY_RANK
        tensors, dtype = self.checkpoint.tensors, self._model.dtype
        return Trainable("gloo", [""], tensors, dtype, options.logprobs_mode, rank)

    def _starts_in_reasoning(self, prepared: PreparedRequest) -> bool:
        return self._parses_reasoning and opens_think_block(prepared.prompt_ids, self.tokenizer)

    def _needs_hermes_grammar(self, tools: ToolUse, sampling: Sampling) -> bool:
        if tools.is_forced:
            return self._writes_hermes
        return bool(sampling.grammar or tools.has_strict)

    def _spellings(self, word: str) -> list[list[int]]:
        """As in vLLM: at the start of a text, and after a space if that takes no further token."""
        bare, spaced = (self.tokenizer.encode(space + word.lstrip(), False) for space in ("", " "))
        spellings = [bare, spaced] if len(spaced) <= len(bare) else [bare]
        return [ids for ids in spellings if ids and max(ids) < self.capabilities.vocab_size]

    def _constraint(self, prepared: PreparedRequest) -> Constraint | None:
        if not (prepared.sampling.grammar and self._grammars):
            return None
        matcher = self._grammars.matcher(prepared.sampling.grammar)
        return Constraint(matcher, self.tokenizer, self._starts_in_reasoning(prepared))


def _context_length(wanted: int | None, trained: int, cache_tokens: int) -> int:
    check_length(wanted, trained)
    if (wanted or 2) > cache_tokens:
        raise StartError(
            f"--kv-cache-memory-bytes holds only {cache_tokens} tokens: raise it, or lower "
            "--max-model-len"
        )
    if not wanted and cache_tokens < trained:
        log.info(
            "The context is %d tokens, which is what --kv-cache-memory-bytes holds", cache_tokens
        )
    return wanted or min(trained, cache_tokens)
