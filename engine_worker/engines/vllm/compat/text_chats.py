"""Renders a chat of nothing but text as vLLM does, with what never changes looked up once.

vLLM's renderer spends more on finding the template, its variables and a free tokenizer than on
the messages, and it does so while holding the lock that the engine's step needs.
"""

from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template
from vllm.renderers import hf

from shared.prompts import ChatPrompt


def is_only_text(chat: ChatPrompt) -> bool:
    if chat.tools or chat.template_kwargs != "{}" or chat.continue_final_message or chat.images:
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
    def __init__(self, renderer: Any, template: str | None, content_format: str) -> None:
        tokenizer, self._model = renderer.get_tokenizer(), renderer.model_config
        self._special_tokens = tokenizer.special_tokens_map
        self._template = hf.resolve_chat_template(
            tokenizer, template, None, model_config=self._model
        )
        self._content_format = hf.resolve_chat_template_content_format(
            template, None, content_format, tokenizer, model_config=self._model
        )

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        conversation, *_ = hf.parse_chat_messages(messages, self._model, self._content_format)
        rendered: Any = render_jinja_template(
            [conversation],
            chat_template=self._template,
            add_generation_prompt=add_generation_prompt,
            **self._special_tokens,
        )
        return str(rendered[0][0])
