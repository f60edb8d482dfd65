"""Renders a chat of nothing but text as vLLM does, without the work that it has done before.

vLLM's renderer finds the template and converts every message and tool again for each request. For
an agent's turn that takes twice as long as the template itself.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import msgspec
from cachetools import LRUCache
from transformers.utils.chat_template_utils import render_jinja_template
from vllm.renderers import ChatParams, hf

from engine_worker.processing.text.id_cache import NOT_CACHED, Salt
from shared.prompts import ChatPrompt, Message

TEMPLATES_KEPT = 16
MAX_BYTES = 64 * 2**20
ENTRY_BYTES = 1000  # beside its text
BYTES_PER_BYTE = 3  # of a message: its key, its text, and its calls' arguments as objects
# A shorter chat is converted sooner than it is looked up.
FEWEST_MESSAGES = 4

_Key = tuple[Salt, str, bytes]


def is_only_text(chat: ChatPrompt) -> bool:
    if chat.continue_final_message or chat.images:
        return False
    return all(message.role != "developer" for message in chat.messages)


def has_plain_templates(renderer: Any) -> bool:
    """Some models have a renderer of their own, and a tokenizer can have its own way too."""
    if type(renderer) is not hf.HfRenderer or renderer.model_config.enable_prompt_embeds:
        return False
    kinds = type(renderer.get_tokenizer()).__mro__
    owners = [kind.__module__ for kind in kinds if "apply_chat_template" in vars(kind)]
    return set(owners) <= {"vllm.tokenizers.hf", "transformers.tokenization_utils_base"}


class TextChats:
    def __init__(
        self, renderer: Any, content_format: str, as_sent: Callable[[Message], dict[str, Any]]
    ) -> None:
        """`as_sent` gives a message as vLLM's server would have it."""
        self._tokenizer, self._model = renderer.get_tokenizer(), renderer.model_config
        self._special_tokens = self._tokenizer.special_tokens_map
        self._wanted_format = content_format
        self._as_sent = as_sent
        self._resolved = functools.lru_cache(TEMPLATES_KEPT)(self._resolve)
        # Templates run in a sandbox that lets them change nothing, so entries can be shared.
        self._converted = LRUCache[_Key, tuple[Any, int]](MAX_BYTES, lambda entry: entry[1])
        self._lock = threading.Lock()

    def render(self, chat: ChatPrompt, params: ChatParams | None, salt: Salt) -> str:
        """There are no `params` for a chat that has neither tools nor variables."""
        template, content_format = self._resolved(chat.template, chat.tools is not None)
        conversation = self._conversation(chat.messages, content_format, salt)
        if params:
            variables = params.get_apply_chat_template_kwargs()
            return str(
                hf.safe_apply_chat_template(self._model, self._tokenizer, conversation, **variables)
            )
        rendered: Any = render_jinja_template(
            [conversation],
            chat_template=template,
            add_generation_prompt=chat.add_generation_prompt,
            **self._special_tokens,
        )
        return str(rendered[0][0])

    def _resolve(self, template: str | None, has_tools: bool) -> tuple[str, str]:
        tools: list[Any] | None = [] if has_tools else None  # a model may have a template for them
        return (
            hf.resolve_chat_template(self._tokenizer, template, tools, model_config=self._model),
            hf.resolve_chat_template_content_format(
                template, tools, self._wanted_format, self._tokenizer, model_config=self._model
            ),
        )

    def _conversation(self, messages: list[Message], content_format: str, salt: Salt) -> list[Any]:
        if salt is NOT_CACHED or len(messages) < FEWEST_MESSAGES:
            return self._convert(messages, content_format)
        keys = [(salt, content_format, msgspec.msgpack.encode(message)) for message in messages]
        with self._lock:
            entries = {key: self._converted[key] for key in keys if key in self._converted}
        new = {key: m for key, m in zip(keys, messages, strict=True) if key not in entries}
        converted = self._convert(list(new.values()), content_format) if new else []
        with self._lock:
            for key, message in zip(new, converted, strict=True):
                entries[key] = message, (size := ENTRY_BYTES + BYTES_PER_BYTE * len(key[2]))
                if size <= MAX_BYTES:
                    self._converted[key] = entries[key]
        return [entries[key][0] for key in keys]

    def _convert(self, messages: list[Message], content_format: str) -> list[Any]:
        sent = list(map(self._as_sent, messages))
        return list(hf.parse_chat_messages(sent, self._model, content_format)[0])
