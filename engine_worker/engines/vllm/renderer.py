"""Chats and media, through vLLM's own renderer, which knows each model's ways."""

import contextlib
import functools
import threading
import time
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.renderers import ChatParams

from engine_worker.conversation import plain_message, template_variables
from engine_worker.engines.vllm.media import MediaError, decode_media, open_image
from engine_worker.engines.vllm.text_chats import TextChats, has_plain_templates, is_only_text
from shared.prompts import ChatPrompt, Image, Message
from shared.wire import Media, Plan

TEMPLATES_KEPT = 16


class Renderer:
    def __init__(self, renderer: Any, content_format: str) -> None:
        self._renderer = renderer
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
        model = self._renderer.model_config
        if not model.is_multimodal_model:
            return set()
        known = self._renderer.get_mm_processor().info.supported_mm_limits
        takes_audio = "audio" in known and model.multimodal_config.enable_mm_embeds
        return ({"images"} if "image" in known else set()) | ({"audio"} if takes_audio else set())

    def render(self, chat: ChatPrompt) -> str | list[int]:
        """Each image leaves only a marker."""
        messages = [plain_message(message, _image_part) for message in chat.messages]
        if self._has_plain_templates and is_only_text(chat):
            with contextlib.suppress(Exception):  # vLLM's own way then words the refusal
                return self._text_chats(chat.template).render(messages, chat.add_generation_prompt)
        params = ChatParams(
            chat_template=chat.template,
            chat_template_content_format=self._content_format,
            chat_template_kwargs=template_variables(chat),
        )
        _, prompt = self._renderer.render_messages(messages, params)
        rendered: str | list[int] = prompt.get("prompt_token_ids") or prompt["prompt"]
        return rendered

    def expanded_ids(self, media: Media) -> list[int]:
        return list(self._process(media)["prompt_token_ids"])

    def engine_input(self, plan: Plan, delivered_ids: list[int]) -> Any:
        ids = plan.prompt_ids + delivered_ids
        prompt = (
            {**self._process(plan.media), "prompt_token_ids": ids}
            if plan.media
            else tokens_input(ids)
        )
        if plan.sampling.cache_salt:
            prompt["cache_salt"] = plan.sampling.cache_salt
        return prompt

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


def _image_part(image: Image) -> dict[str, Any]:
    return {"type": "image_pil", "image_pil": open_image(image)}
