import pytest

from bench import batch_scale
from bench.errors import BenchError


def test_it_reports_a_small_batch_and_notices_a_wrong_answer(monkeypatch):
    [row] = batch_scale.measure_batch_scale([3000]).rows
    assert (row["Rows"], row["File"]) == ("3,000", "1 MB")
    monkeypatch.setattr(batch_scale, "answer_to", lambda *_: "other")
    with pytest.raises(BenchError, match="the right text"):
        batch_scale.measure_batch_scale([3000])
