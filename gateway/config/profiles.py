"""Model profiles: the name that a chat asks for picks its template and stop strings."""

from importlib.resources import files
from typing import Annotated

from msgspec import Meta, Struct

from gateway.config.sources import read_source
from gateway.config.values import from_home
from shared.errors import StartError

# The shipped templates, with the strings that end a turn in each.
SHIPPED_STOPS = {"chatml": ["<|im_end|>", "<|im_start|>"], "vicuna": ["</s>", "USER:"]}

_Words = list[Annotated[str, Meta(min_length=1, max_length=256)]]


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    match: _Words = []  # parts of a name; with none, this is the default profile
    chat_template: str | None = None
    stop: _Words | None = None


class Profiles:
    def __init__(self, profiles: list[Profile]) -> None:
        defaults = [profile for profile in profiles if not profile.match]
        if len(defaults) > 1:
            raise StartError("only one of `profiles` may lack `match` and so be the default")
        self.all = [_loaded(profile) for profile in profiles]
        self._default = _loaded(defaults[0]) if defaults else Profile()

    def __bool__(self) -> bool:
        return bool(self.all)

    def for_name(self, name: str) -> Profile:
        name = name.casefold()
        matching = (p for p in self.all if any(part.casefold() in name for part in p.match))
        return next(matching, self._default)


def load_template(source: str) -> str:
    """`source` is a shipped template's name, a template itself, or a file."""
    if source.lower() in SHIPPED_STOPS:
        return (files("gateway.config") / "templates" / f"{source.lower()}.jinja").read_text(
            "utf-8"
        )
    if not source or "{{" in source or "{%" in source:
        return source
    try:
        return read_source(from_home(source))
    except (OSError, UnicodeDecodeError) as error:
        raise StartError(f"cannot read the chat template {source!r}: {error}") from error


def _loaded(profile: Profile) -> Profile:
    source = profile.chat_template
    if not source:
        return profile
    stop = SHIPPED_STOPS.get(source.lower()) if profile.stop is None else profile.stop
    return Profile(profile.match, load_template(source), stop)
