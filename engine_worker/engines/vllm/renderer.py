"""Chats and images, through vLLM's own renderer, which knows each model's ways."""

import io
import threading
import time
from typing import Any

import PIL.Image
import PIL.ImageOps
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.multimodal.image import convert_image_mode
from vllm.renderers import ChatParams

from engine_worker.conversation import plain_message, template_variables
from shared.errors import invalid
from shared.prompts import ChatPrompt, Image, Message
from shared.wire import Media, Plan

MAX_IMAGE_PIXELS = 36_000_000
MAX_PIXELS_PER_CHAT = 150_000_000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


class Renderer:
    def __init__(self, renderer: Any, content_format: str) -> None:
        self._renderer = renderer
        self._content_format = content_format
        self._image_lock = threading.Lock()  # vLLM's processor and its cache are for one thread

    def can_chat(self) -> bool:
        """vLLM looks for a template in several places, so the simplest test is to use it."""
        try:
            self.render(ChatPrompt([Message("user", ["Hello"])]))
        except (VLLMClientError, ValueError):
            return False
        return True

    def render(self, chat: ChatPrompt) -> str | list[int]:
        """Each image leaves only a marker."""
        messages = [plain_message(message, _image_part) for message in chat.messages]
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
        images = [_open(image) for image in media.images]
        if sum(image.width * image.height for image in images) > MAX_PIXELS_PER_CHAT:
            raise invalid(
                "messages", f"The images in `messages` pass {MAX_PIXELS_PER_CHAT} pixels."
            )
        with self._image_lock:
            prompt = {
                "prompt_token_ids": media.marked_ids,
                "multi_modal_data": {"image": [_decode(image) for image in images]},
            }
            # The cache that is skipped assumes that the core sees every request, in order. Here
            # a request can be refused, wait or be cancelled first. Another cache takes its place.
            return self._renderer.process_for_engine(prompt, time.time(), skip_mm_cache=True)


def _image_part(image: Image) -> dict[str, Any]:
    return {"type": "image_pil", "image_pil": _open(image)}


def _open(image: Image) -> PIL.Image.Image:
    """Reads only the header, so that the size is known before any memory is spent."""
    too_large = invalid("messages", f"An image in `messages` passes {MAX_IMAGE_PIXELS} pixels.")
    try:
        opened = PIL.Image.open(io.BytesIO(image.data), formats=IMAGE_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except OSError:
        kinds = ", ".join(IMAGE_FORMATS)
        raise invalid("messages", f"An image in `messages` is none of {kinds}.") from None
    if opened.width * opened.height > MAX_IMAGE_PIXELS:
        raise too_large
    return opened


def _decode(image: PIL.Image.Image) -> Any:
    try:
        return convert_image_mode(PIL.ImageOps.exif_transpose(image), "RGB")
    except (OSError, SyntaxError) as error:
        raise invalid("messages", f"An image in `messages` is damaged: {error}") from error
