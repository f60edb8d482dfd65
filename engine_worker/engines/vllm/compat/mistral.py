"""Mistral's own tokenizer, from `mistral_common`, which has no tokenizer.json form."""

import re
from typing import Any

from vllm.tokenizers.mistral import MistralTokenizer

from engine_worker.processing.text.tokenizer import Tokenizer
from shared.errors import unsupported
from shared.prompts import ChatPrompt

PARSER = "mistral"  # of both kinds
THINK = "[THINK]"


def is_mistral(hf_tokenizer: Any) -> bool:
    return isinstance(hf_tokenizer, MistralTokenizer)


def llg_tokenizer(hf_tokenizer: Any) -> Any:
    """None for any but Mistral's Tekken."""
    is_tekken = is_mistral(hf_tokenizer) and hf_tokenizer.is_tekken
    return hf_tokenizer.llg_tokenizer if is_tekken else None


def check(chat: ChatPrompt) -> None:
    if chat.template:
        raise unsupported(
            "chat_template",
            "Mistral's own tokenizer takes no `chat_template`. For one, start the server with "
            "--tokenizer-mode hf.",
        )


def shorten_call_ids(messages: list[dict[str, Any]]) -> None:
    """Its prompts take ids of nine characters, and clients send back longer ones."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = call["id"][-9:]
        if "tool_call_id" in message:
            message["tool_call_id"] = message["tool_call_id"][-9:]


class MistralCommonTokenizer(Tokenizer):
    def __init__(self, hf_tokenizer: Any) -> None:
        super().__init__(hf_tokenizer)
        self.control_tokens = Tokenizer.control_tokens  # none: no text can spell one
        self._inner = hf_tokenizer.tokenizer
        self._is_tekken = hf_tokenizer.is_tekken
        # vLLM leaves the markers of calls and reasoning in the text, and its parsers rely on that.
        self._skipped = frozenset(
            token
            for token in self.special_ids
            if not hf_tokenizer.convert_ids_to_tokens([token], skip_special_tokens=True)
        )
        self.grammar_tokenizer = llg_tokenizer(hf_tokenizer)

    def decode(self, ids: list[int]) -> str:
        return self.decode_with_special([token for token in ids if token not in self._skipped])

    def decode_with_special(self, ids: list[int]) -> str:
        """Asked to keep special tokens, SentencePiece would give its pieces in place of text."""
        known = [token for token in ids if token in self._names]
        text = b"".join(map(self.piece, known)).decode(errors="replace")
        has_dummy_space = known and not self._is_tekken and self._names[known[0]].startswith("▁")
        return text[1:] if has_dummy_space else text

    def piece(self, token: int) -> bytes:
        name = self._names.get(token, "")
        if not name or token in self.special_ids:
            return name.encode()
        if self._is_tekken:
            return bytes(self._inner.id_to_byte_piece(token))
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()
