"""Whatever the order of results, commits and crashes, each row is stored once."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gateway.batches.ledger import Ledger, Result
from gateway.batches.records import Place, Progress
from gateway.queue.usage import Usage


class Batch(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stored, self.files = Progress(), [b"", b""]
        self.ledger, self.in_flight = Ledger(self.stored), None

    @rule(count=st.integers(1, 4))
    def read(self, count):
        first = self.ledger.unread.line
        self.ledger.open([Place(first + n) for n in range(count)], Place(first + count))

    @precondition(lambda self: self.ledger.unanswered)
    @rule(data=st.data(), usage=st.sampled_from([None, Usage(2, 1, 3)]))
    def answer(self, data, usage):
        place = data.draw(st.sampled_from(list(self.ledger.unanswered)))
        self.ledger.answer(place, Result(b"%d\n" % place.line, usage))

    @precondition(lambda self: self.ledger.entry())
    @rule(is_recorded=st.booleans())
    def write(self, is_recorded):
        """An earlier commit may have failed, or have been made and never confirmed."""
        entry = self.ledger.entry()
        ends = (entry.progress.output.bytes, entry.progress.errors.bytes)
        for number, (lines, end) in enumerate(zip(entry[:2], ends, strict=True)):
            if lines:
                self.files[number] = self.files[number][: end - len(lines)] + lines
        self.in_flight = entry if is_recorded else None
        self.stored = entry.progress if is_recorded else self.stored

    @precondition(lambda self: self.in_flight)
    @rule()
    def confirm(self):
        self.ledger.confirm(self.in_flight)
        self.in_flight = None

    @rule()
    def crash(self):
        self.ledger, self.in_flight = Ledger(self.stored), None

    @invariant()
    def each_row_is_stored_or_known_to_be_open(self):
        stored = self.stored
        output = self.files[0][: stored.output.bytes].split()
        errors = self.files[1][: stored.errors.bytes].split()
        assert (len(output), len(errors)) == (stored.output.rows, stored.errors.rows)
        assert (stored.input_tokens, stored.output_tokens) == (2 * len(output), 3 * len(output))
        rows = [*map(int, output + errors), *(place.line for place in stored.unanswered)]
        assert sorted(rows) == list(range(1, stored.unread.line))


TestBatch = Batch.TestCase
