"""Chats and media, through vLLM's own renderer, which knows each model's ways."""

import contextlib
import functools
import json
import threading
import time
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.renderers import ChatParams

from engine_worker.engines.vllm.compat import harmony, mistral
from engine_worker.engines.vllm.compat.checks import require
from engine_worker.engines.vllm.compat.media import MediaError, decode_media, open_image
from engine_worker.engines.vllm.compat.text_chats import (
    TextChats,
    has_plain_templates,
    is_only_text,
)
from engine_worker.processing.conversation import plain_message, template_variables
from shared.prompts import ChatPrompt, Image, Message
from shared.wire import Media, PreparedRequest

TEMPLATES_KEPT = 16


class Renderer:
    def __init__(self, renderer: Any, content_format: str) -> None:
        require(renderer, "mm_processor", "render_messages", "process_for_engine")
        self._renderer = renderer
        self._is_harmony = harmony.is_harmony(renderer.model_config)
        self._is_mistral = mistral.is_mistral(renderer.get_tokenizer())
        self._content_format = content_format
        self._media_lock = threading.Lock()  # vLLM's processor and its cache are for one thread
        self._has_plain_templates = has_plain_templates(renderer)
        self._text_chats = functools.lru_cache(TEMPLATES_KEPT)(
            lambda template: TextChats(renderer, template, content_format)
        )

    def can_chat(self) -> bool:
        """vLLM looks for a template in several places, so the simplest test is to use it."""
        try:
            self.render(ChatPrompt([Message("user", ["Hello"])]))
        except (VLLMClientError, ValueError):
            return False
        return True

    def media_kinds(self) -> set[str]:
        """The operator can turn off each kind that a model has, or all of them."""
        if (processor := self._renderer.mm_processor) is None:
            return set()
        options = self._renderer.model_config.multimodal_config
        takes = {
            "images": processor.info.allowed_mm_limits.get("image"),
            "audio": "audio" in processor.info.supported_mm_limits and options.enable_mm_embeds,
        }
        return {kind for kind in takes if takes[kind]}

    def render(self, chat: ChatPrompt) -> str | list[int]:
        """Each image leaves only a marker."""
        messages = list(map(self._message, chat.messages))
        if self._is_harmony and not chat.template:
            return harmony.render(chat, messages, _tools(chat))
        if self._has_plain_templates and is_only_text(chat):
            with contextlib.suppress(Exception):  # vLLM's own way then words the refusal
                return self._text_chats(chat.template).render(messages, chat.add_generation_prompt)
        variables = template_variables(chat)
        if tools := _tools(chat):
            variables["tools"] = [tool.model_dump() for tool in tools]
        if self._is_mistral:
            mistral.check(chat)
            mistral.shorten_call_ids(messages)
            variables["tokenize"] = True  # its control tokens cannot be spelled
        params = ChatParams(
            chat_template=chat.template,
            chat_template_content_format=self._content_format,
            chat_template_kwargs=variables,
            tool_choice=_tool_choice(chat),
        )
        _, prompt = self._renderer.render_messages(messages, params)
        rendered: str | list[int] = prompt.get("prompt_token_ids") or prompt["prompt"]
        return rendered

    def expanded_ids(self, media: Media) -> list[int]:
        return list(self._process(media)["prompt_token_ids"])

    def engine_input(self, prepared: PreparedRequest, delivered_ids: list[int]) -> Any:
        ids = prepared.prompt_ids + delivered_ids
        prompt = (
            {**self._process(prepared.media), "prompt_token_ids": ids}
            if prepared.media
            else tokens_input(ids)
        )
        if prepared.sampling.cache_salt:
            prompt["cache_salt"] = prepared.sampling.cache_salt
        return prompt

    def _message(self, message: Message) -> dict[str, Any]:
        """As vLLM's server would have it, since some renderers read it with no conversion."""
        plain = plain_message(message, _image_part)
        match message.content:
            case [""] if message.tool_calls:
                plain["content"] = None
            case [str(text)]:
                plain["content"] = text
        for call, past in zip(plain.get("tool_calls", ()), message.tool_calls, strict=True):
            arguments = past.arguments if call["function"]["arguments"] else "{}"
            # A template may print these whole, so their keys are in vLLM's order.
            call["function"] = {"arguments": arguments, "name": past.name}
            call["type"] = call.pop("type")
        return plain

    def _process(self, media: Media) -> Any:
        with self._media_lock:
            data = decode_media(media, self._renderer.model_config.dtype)
            prompt = {"prompt_token_ids": media.marked_ids, "multi_modal_data": data}
            try:
                # The cache that is skipped assumes that the core sees every request, in order.
                # Here one can be refused, wait or be cancelled first. Another takes its place.
                return self._renderer.process_for_engine(prompt, time.time(), skip_mm_cache=True)
            except (RuntimeError, AssertionError) as error:  # how vLLM tells of a missing marker
                raise MediaError(f"media that the prompt has no place for: {error}") from error


def _tools(chat: ChatPrompt) -> list[Any] | None:
    if chat.tools is None:
        return None
    return [ChatCompletionToolsParam(**tool) for tool in json.loads(chat.tools.definitions)]


def _tool_choice(chat: ChatPrompt) -> str | None:
    """A forced call is made by the worker's own grammar, so the prompt only shows the tools."""
    if chat.tools is None:
        return None
    return "none" if chat.tools.mode == "none" else "auto"


def _image_part(image: Image) -> dict[str, Any]:
    return {"type": "image_pil", "image_pil": open_image(image)}
