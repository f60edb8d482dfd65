"""The `Engine` protocol on a transformers model that generates text."""

import logging
from argparse import Namespace
from typing import Any

from msgspec.structs import replace
from transformers import AutoTokenizer

from engine_worker.call_grammars import hermes_grammar
from engine_worker.engines.portable.chat import ChatRenderer
from engine_worker.engines.portable.constraint import Constraint
from engine_worker.engines.portable.model import Model
from engine_worker.engines.portable.options import check_length, source_of
from engine_worker.engines.portable.row import Row
from engine_worker.engines.portable.scheduler import Scheduler
from engine_worker.engines.protocol import Memory, Ration, Sampled
from engine_worker.generation_config import eos_token_ids, sampling_defaults
from engine_worker.grammars import GrammarCompiler
from engine_worker.hub import hub_commit
from engine_worker.parsing import hermes
from engine_worker.parsing.think import ThinkParser, opens_think_block
from engine_worker.planning import Planner
from engine_worker.text.rust_codec import codec_for
from engine_worker.weight_sync.link import GlooLink
from engine_worker.weight_sync.trainee import Trainee
from shared.capabilities import Capabilities, Trainable
from shared.errors import StartError
from shared.prompts import Prompt
from shared.rank import Rank
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.weight_sync import RankOrder
from shared.wire import Plan

log = logging.getLogger("headrace.worker")


class PortableEngine:
    def __init__(self, settings: EngineSettings, options: Namespace) -> None:
        self._model = model = Model(settings.model, options)
        tokenizer: Any = AutoTokenizer.from_pretrained(settings.model, **source_of(options))
        cache_tokens = options.kv_cache_memory_bytes // model.kv_bytes_per_token
        self._scheduler = Scheduler(options.max_num_batched_tokens, cache_tokens)
        eos_ids = eos_token_ids(model.generation_config, tokenizer.eos_token_id)
        self.codec = codec = codec_for(
            tokenizer, model.vocab_size, eos_ids, revision=options.revision
        )
        self._grammars = codec.grammar_tokenizer and GrammarCompiler(codec.grammar_tokenizer)
        timeout = settings.weight_sync_timeout
        self.capabilities = Capabilities(
            engine="portable",
            model=settings.model,
            revision=hub_commit(settings.model, options.revision),
            on_accelerator=options.device != "cpu",
            tasks=frozenset({"completion", "chat"} if tokenizer.chat_template else {"completion"}),
            options=OPTIONS - {"adapter", "vllm_xargs", None if self._grammars else "grammar"},
            max_model_len=_context_length(
                options.max_model_len, model.config.max_position_embeddings, cache_tokens
            ),
            max_num_seqs=options.max_num_seqs,
            max_logprobs=options.max_logprobs,
            vocab_size=model.vocab_size,
            eos_token_ids=eos_ids,
            sampling_defaults=sampling_defaults(model.generation_config),
            tokenizer_info=codec.info(),
            trainable=Trainable("gloo", [""], model.tensors) if timeout else None,
        )
        self._trainee = Trainee(0, GlooLink, model.load_tensor)
        renderer = ChatRenderer(tokenizer, settings.prompts.content_format)
        self._planner = Planner(self.capabilities, codec, settings.prompts, renderer.render)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._planner.tokenize(prompt)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> Plan:
        plan = self._planner.plan(prompt, sampling)
        if tools := plan.optional_tools:
            sampling = plan.sampling
            if self._grammars and (sampling.grammar or tools.has_strict):
                grammar = hermes_grammar(tools, sampling.grammar, self.codec)
                sampling = replace(sampling, grammar=grammar)
            if hermes.OPEN in self.codec.special_tokens:
                sampling = replace(sampling, skip_special_tokens=False)
            plan = replace(plan, sampling=sampling)
        self._constraint(plan)
        return plan

    def parser(self, plan: Plan) -> ThinkParser | None:
        if plan.parsing is None:
            return None
        is_open = opens_think_block(plan.prompt_ids, self.codec)
        calls = hermes.HermesCalls() if plan.optional_tools else None
        if plan.sampling.grammar and not is_open and not calls:
            return None  # the grammar holds from the first token, so all of it is content
        return ThinkParser(is_open, calls)

    def stage(self, key: int, plan: Plan, delivered_ids: list[int]) -> Row:
        eos_ids = self.capabilities.eos_token_ids
        bad_words = [ids for word in plan.sampling.bad_words for ids in self._spellings(word)]
        return Row(key, plan, delivered_ids, self._constraint(plan), eos_ids, bad_words)

    def add(self, staged: Row, rank: Rank) -> None:
        staged.rank = rank
        self._scheduler.add(staged)

    def abort(self, keys: list[int]) -> None:
        for key in keys:
            self._scheduler.remove(key)

    def step(self, ration: Ration | None) -> list[Sampled]:
        chunks = self._scheduler.schedule(ration)
        if not chunks:
            return []
        rows = map(self._scheduler.row, chunks)
        sampled = map(Row.advance, rows, self._model.forward(list(chunks.values())))
        return list(filter(None, sampled))

    def memory(self) -> Memory:
        return self._scheduler.memory()

    def close(self) -> None:
        """Everything that this engine holds goes with its process."""

    def tell_ranks(self, order: RankOrder) -> list[str | None]:
        return [self._trainee.obey(order)]

    def reset_cache(self) -> bool:
        """A sequence's cache ends with it, so nothing is kept."""
        return True

    def _spellings(self, word: str) -> list[list[int]]:
        """As in vLLM: at the start of a text, and after a space if that takes no further token."""
        bare, spaced = (self.codec.encode(space + word.lstrip(), False) for space in ("", " "))
        spellings = [bare, spaced] if len(spaced) <= len(bare) else [bare]
        return [ids for ids in spellings if ids and max(ids) < self.capabilities.vocab_size]

    def _constraint(self, plan: Plan) -> Constraint | None:
        if not (plan.sampling.grammar and self._grammars):
            return None
        matcher = self._grammars.matcher(plan.sampling.grammar)
        return Constraint(matcher, self.codec, plan.prompt_ids)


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
