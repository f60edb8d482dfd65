"""Chats and media, through vLLM's own renderer, which knows each model's ways."""

import contextlib
import functools
import json
import threading
import time
from typing import Any

from msgspec.structs import replace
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
from engine_worker.processing.text.id_cache import NOT_CACHED, Salt
from shared.prompts import ChatPrompt, Image, Message
from shared.wire import Media, PreparedRequest

TOOL_LISTS_KEPT = 32
MAX_KEPT_TOOL_CHARS = 250_000


class Renderer:
    def __init__(self, renderer: Any, content_format: str) -> None:
        require(renderer, "mm_processor", "render_messages", "process_for_engine")
        self._renderer = renderer
        self._is_harmony = harmony.is_harmony(renderer.model_config)
        self._is_mistral = mistral.is_mistral(renderer.get_tokenizer())
        self._content_format = content_format
        self._media_lock = threading.Lock()  # vLLM's processor and its cache are for one thread
        is_plain = has_plain_templates(renderer)
        self._text_chats = TextChats(renderer, content_format, self._message) if is_plain else None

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

    def render(self, chat: ChatPrompt, salt: Salt = NOT_CACHED) -> str | list[int]:
        """Each image leaves only a marker."""
        if self._is_harmony and not chat.template:
            tools = _tools(chat.tools.definitions) if chat.tools else None
            return harmony.render(chat, list(map(self._message, chat.messages)), tools)
        if self._text_chats and is_only_text(chat):
            is_bare = not chat.tools and chat.template_kwargs == "{}"
            with contextlib.suppress(Exception):  # vLLM's own way then words the refusal
                params = None if is_bare else self._params(chat, salt)
                return self._text_chats.render(chat, params, salt)
        messages, params = list(map(self._message, chat.messages)), self._params(chat, NOT_CACHED)
        if self._is_mistral:
            mistral.check(chat)
            mistral.shorten_call_ids(messages)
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

    def _params(self, chat: ChatPrompt, salt: Salt) -> ChatParams:
        variables = template_variables(replace(chat, tools=None))
        if chat.tools:
            definitions = chat.tools.definitions
            is_kept = salt is not NOT_CACHED and len(definitions) <= MAX_KEPT_TOOL_CHARS
            variables["tools"] = _kept_tools(salt, definitions) if is_kept else _dumped(definitions)
        variables["tokenize"] = self._is_mistral  # its control tokens cannot be spelled
        return ChatParams(
            chat_template=chat.template,
            chat_template_content_format=self._content_format,
            chat_template_kwargs=variables,
            tool_choice=_tool_choice(chat),
        )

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


def _tools(definitions: str) -> list[Any]:
    return [ChatCompletionToolsParam(**tool) for tool in json.loads(definitions)]


def _dumped(definitions: str) -> list[Any]:
    return [tool.model_dump() for tool in _tools(definitions)]


@functools.lru_cache(TOOL_LISTS_KEPT)
def _kept_tools(salt: Salt, definitions: str) -> list[Any]:
    """An agent sends the same tools at each turn. The salt keeps one key's apart from another's."""
    return _dumped(definitions)


def _tool_choice(chat: ChatPrompt) -> str | None:
    """A forced call is made by the worker's own grammar, so the prompt only shows the tools."""
    if chat.tools is None:
        return None
    return "none" if chat.tools.mode == "none" else "auto"


def _image_part(image: Image) -> dict[str, Any]:
    return {"type": "image_pil", "image_pil": open_image(image)}
