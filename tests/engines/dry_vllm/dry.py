"""Headrace's vllm engine and vLLM's own server side by side, each with no model behind it."""

import asyncio
import copy
import json
import pickle
import re
from types import SimpleNamespace
from unittest import mock

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from engine_worker.engines.protocol import Sampled
from engine_worker.engines.vllm import engine
from engine_worker.engines.vllm.compat.checks import VERSION
from engine_worker.engines.vllm.compat.core import CoreFacts
from engine_worker.engines.vllm.compat.grammar_backend import GrammarBackend
from engine_worker.engines.vllm.compat.inputs import Inputs
from engine_worker.processing.attempt import GenerationAttempt
from gateway.api.core.chat.conversation import Conversation, add_chat_options, chat_prompt
from gateway.api.core.structured import ResponseFormat, StructuredOutputs, grammar_of
from gateway.config.load import load_config
from gateway.models.served_model import engine_settings
from shared.sampling import OPTIONS, Sampling
from shared.wire import Run


class _DryCore:
    """All of the core that comes before the scheduler, in this process."""

    def __init__(self, inputs):
        self._inputs, self.grammar_manager = inputs, StructuredOutputManager(inputs.config)

    def call(self, method, *arguments):
        return getattr(self, method)(*arguments)

    def facts(self):
        return CoreFacts(("generate",), self._inputs.config.model_config.max_model_len, 1, 0, {})

    def follow_grammars(self, *arguments):
        backend = GrammarBackend(self._inputs.config, self._inputs.renderer.get_tokenizer())
        backend.install(self.grammar_manager, *arguments)


class Dry:
    def __init__(self, folder, *flags):
        [model] = load_config([str(folder), "--dtype", "float32", *flags]).models
        self._settings, self._chat = engine_settings(model, folder), model.chat
        self.inputs = inputs = Inputs(self._settings)
        self._core = _DryCore(inputs)
        with mock.patch.object(engine, "Inputs", return_value=inputs):
            self.engine = engine.VllmEngine(self._settings, self._core)
        self.parser_names = self.engine._parsers.names
        self.tokenizer = inputs.renderer.get_tokenizer()
        dispatcher = SimpleNamespace(require_engine=lambda: self.engine.capabilities)
        self._served = SimpleNamespace(config=model, dispatcher=dispatcher, takes_images=False)

    def prepared(self, body):
        prompt = asyncio.run(chat_prompt(msgspec.convert(body, Conversation), self._served, ""))
        options = {name: body[name] for name in body.keys() & OPTIONS}
        form = msgspec.convert(body.get("response_format"), ResponseFormat | None)
        outputs = msgspec.convert(body.get("structured_outputs"), StructuredOutputs | None)
        if grammar := grammar_of(form, outputs, "response_format"):
            options["grammar"] = grammar
        add_chat_options(options, prompt, self._served, "")
        return self.engine.prepare(prompt, Sampling(**options))

    def answer(self, body, tokens, resumed_at=0):
        """Reasoning, content and calls, as the client puts them together from a stream."""
        prepared = self.prepared(body)
        sequence, outputs = GenerationAttempt(Run(0, 1, prepared), self.engine), []
        for count, token in enumerate(tokens):
            if count and count == resumed_at:
                sequence = GenerationAttempt(Run(0, 2, prepared, tokens[:count]), self.engine)
            outputs.append(sequence.advance(Sampled(0, [token])))
            if outputs[-1].finish:
                break
        assert outputs[-1].finish
        began = next((n for n, o in enumerate(outputs) if o.text.strip() or o.calls), len(outputs))
        assert not any(output.reasoning for output in outputs[began + 1 :]), "a second block"
        calls = []
        for delta in (delta for output in outputs for delta in output.calls or ()):
            assert bool(delta.id) == bool(delta.name) == (delta.index == len(calls))
            calls += [[delta.name, ""]] if delta.name else []
            calls[delta.index][1] += delta.arguments
        texts = ("".join(getattr(o, name) for o in outputs) for name in ("reasoning", "text"))
        return *texts, [(name, _parsed(arguments)) for name, arguments in calls]

    def allows(self, body, tokens):
        """Whether the core's masks would let the model say this."""
        staged, manager = self.engine.stage(0, self.prepared(body), []), self._core.grammar_manager
        request = Request.from_engine_core_request(pickle.loads(pickle.dumps(staged)).checked, None)
        manager.grammar_init(request)
        while not request.structured_output_request.is_grammar_ready:
            pass
        for token in tokens:
            [words] = manager.grammar_bitmask({"0": request}, ["0"], {})
            if not words[token // 32] >> token % 32 & 1:
                return False
            request.append_output_token_ids(token)
            assert manager.accept_tokens(request, [token])
        return True

    def encode(self, text, by_letter=False):
        """With `by_letter`, all but the markers comes one character at a time."""
        codec = self.engine.tokenizer
        markers = codec.special_tokens | self.tokenizer.get_added_vocab()
        present = sorted((marker for marker in markers if marker in text), key=len, reverse=True)
        tokens = []
        for part in re.split(f"({'|'.join(map(re.escape, present)) or '$^'})", text):
            if part in markers:
                tokens.append(markers[part])
            else:
                for piece in part if by_letter else [part]:
                    tokens += self._encode_within_text(piece)
        return tokens

    def _encode_within_text(self, text):
        """SentencePiece would put a space before each piece."""
        if not getattr(self.tokenizer, "is_spm", False):
            return self.tokenizer.encode(text, add_special_tokens=False)
        lead = self.tokenizer.encode("\x01", add_special_tokens=False)
        return self.tokenizer.encode("\x01" + text, add_special_tokens=False)[len(lead) :]

    def vllms_prompt(self, body):
        return self._through_vllm(body)[2]

    def vllms_answer(self, body, tokens):
        server, request, prompt = self._through_vllm(body)
        variables = self._chat.default_chat_template_kwargs | body.get("chat_template_kwargs", {})
        parser = server.parser(
            self.tokenizer,
            request.tools,
            chat_template_kwargs=variables,
            model_config=self.inputs.config.model_config,
        )
        parser.set_prompt_token_ids(prompt)
        pieces = self.tokenizer.convert_ids_to_tokens(tokens[:-1], request.skip_special_tokens)
        text = self.tokenizer.convert_tokens_to_string(pieces)
        reasoning, content, calls = parser.parse(text, request, True, tokens)
        return reasoning or "", content or "", [(c.name, _parsed(c.arguments)) for c in calls or ()]

    def _through_vllm(self, body):
        config, defaults = self.inputs.config, self._chat.default_chat_template_kwargs
        options = {"chat_template": None, "chat_template_content_format": "auto"}
        options["default_chat_template_kwargs"] = defaults
        if VERSION >= (0, 36):
            from vllm.renderers.online_renderer import ChatTemplateConfig

            self.inputs.renderer.chat_template_config = ChatTemplateConfig(**options)
            options = {}
        server = OnlineRenderer(
            config.model_config,
            self.inputs.renderer,
            request_logger=None,
            enable_auto_tools=True,
            tool_parser=self.parser_names[0],
            reasoning_parser=self.parser_names[1],
            **options,
        )
        request = ChatCompletionRequest(**copy.deepcopy(body))
        _, [prompt] = asyncio.run(server.render_chat(request))
        return server, request, list(prompt["prompt_token_ids"])


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
