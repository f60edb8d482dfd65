import pytest

from bench import batch_scale
from bench.servers import BenchError


def test_it_reports_a_small_batch_and_notices_a_wrong_answer(monkeypatch):
    assert "| 3,000 | 1 MB |" in batch_scale.measure_batch_scale([3000])
    monkeypatch.setattr(batch_scale, "answer_to", lambda *_: "other")
    with pytest.raises(BenchError, match="the right text"):
        batch_scale.measure_batch_scale([3000])
