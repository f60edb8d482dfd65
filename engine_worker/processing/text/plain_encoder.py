"""Tokenizes a prompt's pieces so that no text in them becomes a control token."""

import secrets

from tokenizers import AddedToken, Tokenizer

from engine_worker.processing.text.control_tokens import Pieces


class PlainEncoder:
    """A twin of the tokenizer, in which each control token has a secret name.

    The pieces are not tokenized apart, as a token can strip the space beside it, and some
    tokenizers put a space before the first piece alone.
    """

    def __init__(self, backend: Tokenizer, control_ids: set[int], unknown_id: int | None) -> None:
        self._twin = twin = Tokenizer(backend.model)  # the vocabulary is shared, not copied
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step) is not None:
                setattr(twin, step, getattr(backend, step))
        secret, tokens = secrets.token_hex(12), backend.get_added_tokens_decoder()
        self._names = {token: f"{secret}{token}{secret}" for token in control_ids}
        for token, added in tokens.items():
            if name := self._names.get(token):
                strips = {"lstrip": added.lstrip, "rstrip": added.rstrip}
                tokens[token] = AddedToken(name, normalized=False, **strips)
        twin.add_tokens(list(tokens.values()))
        self._real_ids = {twin.token_to_id(t.content): [token] for token, t in tokens.items()}
        # A Unigram model has its control tokens as ordinary pieces too.
        for token in control_ids - {unknown_id}:
            if name := backend.model.id_to_token(token):
                self._real_ids[token] = [t.id for c in name for t in backend.model.tokenize(c)]

    def encode(self, pieces: Pieces) -> list[int]:
        names = [*map(self._names.__getitem__, pieces.control_ids), ""]
        text = "".join([text + name for text, name in zip(pieces.texts, names, strict=True)])
        [encoding] = self._twin.encode_batch_fast([text], add_special_tokens=False)
        return [real for token in encoding.ids for real in self._real_ids.get(token, (token,))]
