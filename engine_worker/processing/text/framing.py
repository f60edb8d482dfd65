"""Shortens a pooling model's input, and keeps the special tokens that frame it."""

from typing import Literal, NamedTuple, Self

from shared.errors import invalid


class Framed(NamedTuple):
    ids: list[int]
    owners: list[int | None]  # which text each token is from; None for the frame's
    types: list[int]  # empty unless the model tells the two texts of a pair apart by type

    @classmethod
    def of_ids(cls, ids: list[int], special_ids: frozenset[int]) -> Self:
        owners: list[int | None] = [0] * len(ids)
        for end in (0, -1) if ids else ():
            if ids[end] in special_ids:
                owners[end] = None
        return cls(ids, owners, [])

    def with_ending(self, length: int) -> Self:
        """Counts the last tokens as part of the frame."""
        return self._replace(owners=self.owners[: len(self.ids) - length] + [None] * length)

    def limited(self, limits: list[int]) -> "Framed":
        """Each text keeps its beginning. A limit of 0 keeps all of it."""
        return self._keep([limit or len(self.ids) for limit in limits], "right")

    def truncated(self, length: int, side: Literal["left", "right"]) -> "Framed":
        """Of a pair, the longer text is cut first, as sentence-transformers has it."""
        if len(self.ids) <= length:
            return self
        if (room := length - self.owners.count(None)) < 1:
            field = "truncate_prompt_tokens"
            raise invalid(field, f"`{field}` leaves room only for the model's special tokens.")
        first, second = self.owners.count(0), self.owners.count(1)
        shorter = min(first, second, room // 2)
        counts = [shorter, room - shorter]
        return self._keep(counts if first <= second else counts[::-1], side)

    def _keep(self, counts: list[int], side: Literal["left", "right"]) -> "Framed":
        dropped: set[int] = set()
        for text, count in enumerate(counts):
            places = [place for place, owner in enumerate(self.owners) if owner == text]
            dropped.update(places[count:] if side == "right" else places[::-1][count:])
        if not dropped:
            return self
        kept = [place for place in range(len(self.ids)) if place not in dropped]
        types = [self.types[place] for place in kept] if self.types else []
        return Framed([self.ids[p] for p in kept], [self.owners[p] for p in kept], types)
