"""The rules that end an answer. The worker applies them to samples, and the front to beams."""

from collections.abc import Mapping

from shared.outputs import Finish
from shared.sampling import Sampling


def stop_tokens(
    sampling: Sampling, eos_token_ids: frozenset[int], special_tokens: Mapping[str, int]
) -> dict[int, Finish]:
    # A stop string that is a special token would never be seen in text that skips those.
    named = {special_tokens[s]: Finish("stop", s) for s in sampling.stop if s in special_tokens}
    listed = {token: Finish("stop", token) for token in sampling.stop_token_ids}
    return (
        named | listed | dict.fromkeys(() if sampling.ignore_eos else eos_token_ids, Finish("stop"))
    )


class StopChecker:
    """Follows one answer. For each token, call `check_token` and then `check_text`."""

    def __init__(self, sampling: Sampling, max_tokens: int) -> None:
        self.finish: Finish | None = None
        self.count = 0
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._first_chars = {stop[0] for stop in sampling.stop}
        self._longest = max(map(len, sampling.stop), default=0)
        self._held = ""

    @property
    def may_stop(self) -> bool:
        return self.count > self._sampling.min_tokens

    def check_token(self, stop: Finish | None) -> bool:
        """`stop` is the token's entry in `stop_tokens`. False if its text is left out."""
        self.count += 1
        if stop and (self.may_stop or not isinstance(stop.stop_reason, str)):
            self.finish = stop
            return self._sampling.include_stop_str_in_output
        if self.count == self._max_tokens:
            self.finish = Finish("length")
        return True

    def skipped_stop_text(self) -> str:
        """The stop string to keep, where it is a special token that decoding has skipped."""
        sampling, finish = self._sampling, self.finish
        is_kept = sampling.include_stop_str_in_output and sampling.skip_special_tokens
        if is_kept and finish and finish.reason == "stop" and isinstance(finish.stop_reason, str):
            return finish.stop_reason
        return ""

    def check_text(self, piece: str) -> str:
        """The text that is safe to send: what might begin a stop string is held back."""
        if not (stops := self._sampling.stop):
            return piece
        text, held, self._held = self._held + piece, len(self._held), ""
        found = [
            (at + len(stop), at, stop)
            for stop in (stops if self.may_stop else ())
            if (at := text.find(stop, max(0, held - len(stop) + 1))) >= 0
        ]
        if found:
            # The string that is complete first wins, however the text was cut into pieces.
            end, start, stop = min(found)
            self.finish = Finish("stop", stop)
            return text[: end if self._sampling.include_stop_str_in_output else start]
        for start in () if self.finish else range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_chars and any(s.startswith(text[start:]) for s in stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
