"""Whatever the order of results, commits and crashes, each row is stored once."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gateway.batches.progress import ProgressTracker, RowResult
from gateway.requests.generation import TokenUsage
from gateway.storage.schema import Place, Progress


class Batch(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stored, self.files = Progress(), [b"", b""]
        self.tracker, self.in_flight = ProgressTracker(self.stored), None

    @rule(count=st.integers(1, 4))
    def read(self, count):
        first = self.tracker.unread.line
        self.tracker.open([Place(first + n) for n in range(count)], Place(first + count))

    @precondition(lambda self: self.tracker.unanswered)
    @rule(data=st.data(), usage=st.sampled_from([None, TokenUsage(2, 1, 3)]))
    def answer(self, data, usage):
        place = data.draw(st.sampled_from(list(self.tracker.unanswered)))
        self.tracker.answer(place, RowResult(b"%d\n" % place.line, usage))

    @precondition(lambda self: self.tracker.commit())
    @rule(is_recorded=st.booleans())
    def write(self, is_recorded):
        """An earlier commit may have failed, or have been made and never confirmed."""
        commit = self.tracker.commit()
        ends = (commit.progress.output.bytes, commit.progress.errors.bytes)
        for number, (lines, end) in enumerate(zip(commit[:2], ends, strict=True)):
            if lines:
                self.files[number] = self.files[number][: end - len(lines)] + lines
        self.in_flight = commit if is_recorded else None
        self.stored = commit.progress if is_recorded else self.stored

    @precondition(lambda self: self.in_flight)
    @rule()
    def confirm(self):
        self.tracker.confirm(self.in_flight)
        self.in_flight = None

    @rule()
    def crash(self):
        self.tracker, self.in_flight = ProgressTracker(self.stored), None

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
