"""Finds the name that a user meant."""

from collections.abc import Iterable


def mistyped(name: str, known: Iterable[str]) -> str | None:
    """The known name that is one slip away. A looser match would catch an engine's flags."""
    slips = _with_one_letter_less(name)
    return next((other for other in known if slips & _with_one_letter_less(other)), None)


def _with_one_letter_less(name: str) -> set[str]:
    letters = name.lower().replace("-", "")
    return {letters[:place] + letters[place + 1 :] for place in range(len(letters) + 1)}
