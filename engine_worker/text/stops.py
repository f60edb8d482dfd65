"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    def __init__(self, stops: list[str], keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._first_chars = {stop[0] for stop in stops}
        self._longest = max(map(len, stops))
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is safe to send: what might begin a stop string is held back."""
        text = self._held + piece
        found = [
            (at + len(stop), at, stop)
            for stop in (self._stops if may_stop else ())
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            # The string that is complete first wins, however the text was cut into pieces.
            end, start, self.matched = min(found)
            self._held = ""
            return text[: end if self._keep_match else start]
        safe = self._start_of_partial_match(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_partial_match(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_chars:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
