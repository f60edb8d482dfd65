"""Makes a streamed answer end up as a whole-answer parser would have it, with no text lost.

A streaming parser holds back text that may begin a call, and some never give it up. They also
announce calls that turn out to be none. So this holds back what is in doubt, and at the last token
sends whatever the whole answer has beyond what was sent.
"""

from collections.abc import Callable, Collection

from engine_worker.processing.parsing.calls import new_call_id
from engine_worker.processing.parsing.parser import Parsed, Parser
from shared.outputs import CallDelta


class Reconciled:
    def __init__(
        self,
        stream: Parser,
        parse_whole: Callable[[str, list[int]], Parsed],
        parse_without_calls: Callable[[str, list[int]], Parsed],
        tool_names: Collection[str],
        markers: Collection[str],
    ) -> None:
        """`markers` begin a call, and both parsers drop what follows one even if no call does."""
        self._stream = stream
        self._parse_whole = parse_whole
        self._parse_without_calls = parse_without_calls
        self._tool_names = tool_names
        self._markers = markers
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._unparsed = ""  # the text since the parser last gave any back
        self._is_in_doubt = False  # a marker was dropped, and no call has followed
        self._content, self._reasoning = _Text(), _Text()
        self._heads: dict[int, CallDelta] = {}  # calls that have not been sent yet
        self._places: dict[int, int] = {}  # from the parser's index of a call to the client's
        self._arguments: list[str] = []  # what was sent of each call

    def push(self, text: str, token: int, last: bool) -> Parsed:
        self._texts.append(text)
        self._tokens.append(token)
        new = self._stream.push(text, token, last)
        calls = [call for delta in new.calls for call in self._pass_on(delta)]
        if not last:
            if self._markers:
                self._look_for_dropped_marker(text, new.content or new.reasoning)
            content = self._content.push(new.content, holds=self._is_in_doubt)
            reasoning = self._reasoning.push(new.reasoning)
            if (content or calls) and self._reasoning.held:  # later, it would be a second block
                so_far = self._parse_without_calls("".join(self._texts), self._tokens)
                reasoning += self._reasoning.end("", so_far.reasoning)
            return Parsed(content, reasoning, calls)
        whole = self._whole("".join(self._texts))
        # A call that was cut off is plain text to a whole-answer parser, but it has been sent.
        is_cut = len(self._arguments) > len(whole.calls)
        return Parsed(
            self._content.end(new.content, None if is_cut else whole.content),
            self._reasoning.end(new.reasoning, whole.reasoning),
            calls + self._rest_of(whole.calls),
        )

    def _look_for_dropped_marker(self, text: str, piece: str) -> None:
        if self._arguments:
            self._is_in_doubt = False
            return
        self._unparsed += text
        if piece := piece.strip():
            dropped, _, self._unparsed = self._unparsed.rpartition(piece)
            self._is_in_doubt |= any(marker in dropped for marker in self._markers)

    def _whole(self, text: str) -> Parsed:
        whole = self._parse_whole(text, self._tokens)
        if calls := list(filter(self._is_call, whole.calls)):
            return Parsed(whole.content, whole.reasoning, calls)
        kept = whole.reasoning + whole.content
        heads = (_before_dropped(marker, text, kept) for marker in self._markers)
        if (head := min(heads, key=len, default=text)) == text:
            return Parsed(text) if whole.calls and not whole.reasoning else whole
        before = self._parse_whole(head, [])
        if not before.content.strip():
            return Parsed(text[len(head) :], before.reasoning)
        return Parsed(before.content.rstrip() + text[len(head.rstrip()) :], before.reasoning)

    def _is_call(self, call: CallDelta) -> bool:
        """An answer such as `{"name": "Bob"}` has no arguments, and names no tool."""
        has_arguments = call.arguments.strip() not in ("", "{", "{}")
        return bool(call.name) and (has_arguments or call.name in self._tool_names)

    def _pass_on(self, delta: CallDelta) -> list[CallDelta]:
        if delta.index in self._places:
            place = self._places[delta.index]
            self._arguments[place] += delta.arguments
            return [CallDelta(place, delta.arguments)] if delta.arguments else []
        head = self._heads.setdefault(delta.index, CallDelta(delta.index, ""))
        head.id, head.name = head.id or delta.id, head.name or delta.name
        head.arguments += delta.arguments
        if not (head.arguments and self._is_call(head)):
            return []
        # Those before it have ended, with no arguments.
        due = [self._heads.pop(index) for index in sorted(self._heads) if index <= delta.index]
        return [self._begin(call) for call in due if self._is_call(call)]

    def _begin(self, call: CallDelta) -> CallDelta:
        self._places[call.index] = place = len(self._arguments)
        self._arguments.append(call.arguments or "{}")
        return CallDelta(place, self._arguments[place], call.id or new_call_id(), call.name)

    def _rest_of(self, whole: list[CallDelta]) -> list[CallDelta]:
        rests = [
            CallDelta(place, call.arguments[len(sent) :])
            for place, (sent, call) in enumerate(zip(self._arguments, whole, strict=False))
            if call.arguments.startswith(sent) and call.arguments != sent
        ]
        return rests + [self._begin(call) for call in whole[len(self._arguments) :]]


def _before_dropped(marker: str, text: str, kept: str) -> str:
    """The text before the first `marker` that the parser did not keep, or all of it."""
    return marker.join(text.split(marker)[: kept.count(marker) + 1])


class _Text:
    """White space at its end is held back, as a whole-answer parser may strip that."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self.held = ""

    def push(self, piece: str, holds: bool = False) -> str:
        text = self.held + piece
        self._sent.append(sure := "" if holds else text.rstrip())
        self.held = text[len(sure) :]
        return sure

    def end(self, piece: str, whole: str | None) -> str:
        self._sent.append(rest := self._rest(piece, whole))
        self.held = ""
        return rest

    def _rest(self, piece: str, whole: str | None) -> str:
        if whole is not None:
            sent = "".join(self._sent)
            if sent:  # white space that has been sent cannot be taken back
                sent, whole = sent.lstrip(), whole.lstrip()
            if whole.startswith(sent):
                return whole[len(sent) :]
        return self.held + piece
