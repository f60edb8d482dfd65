"""What the front can tell about the flags that it passes on, without the engine's own parser."""

import re

# vLLM's flags that take no value, and whose names do not show that.
_SWITCHES = re.compile(
    r"--((no|enable|disable|skip|use|trust|enforce|allow)-.*|async-scheduling|language-model-only"
    r"|fully-sharded-loras|kv-sharing-fast-prefill|interleave-mm-strings|numa-bind)"
)


def take_model(words: list[str]) -> str | None:
    """Removes the word that is no flag's value, wherever it stands."""
    values_left, has_value = 0, False
    for place, word in enumerate(words):
        if re.match(r"--?[A-Za-z]", word):
            values_left, has_value = int("=" not in word and not is_switch(word)), False
        elif values_left:
            values_left, has_value = 0, True
        elif not has_value or ("/" in word and "*" not in word):  # some flags take several values
            return words.pop(place)
    return None


def is_switch(flag: str) -> bool:
    return bool(_SWITCHES.fullmatch(flag))
