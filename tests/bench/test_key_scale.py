from bench import key_scale


def test_it_reports_a_small_server(monkeypatch):
    monkeypatch.setattr(key_scale, "REPEATS", 1)
    checks, work = key_scale.measure_key_scale(keys=20, days=2)
    assert [row["Keys"] for row in checks.rows] == ["1", "20"]
    assert work.rows[1]["Work"] == "2 days of usage, by day, key and model"
