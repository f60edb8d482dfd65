"""Budgets, the ledger's table and its reports, on a clock that the test sets."""

import asyncio
import contextlib
import json
import sqlite3
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.scheduler.budgets import Budgets
from gateway.telemetry.usage import DAY, HOUR, Counts, UsageCounter, periods_at
from gateway.usage.ledger import UsageLedger
from gateway.usage.report import UsageQuery, report
from gateway.usage.table import UsageTable, open_usage
from tests.support.usage import labels


def at(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


class Front:
    """A counter and its table, without the threads."""

    def __init__(self, path, kept_days=400):
        self.counter, self.table = UsageCounter(), UsageTable(path, kept_days * DAY)
        self.commit(0)

    def use(self, tokens, now):
        self.counter.add(labels("a"), Counts(1, tokens))
        self.commit(now)

    def commit(self, now):
        self.counter.confirm(self.table.commit(self.counter.collect(now), now))

    def spent(self, now):
        self.commit(now)
        return [self.counter.spent("name:a", period) for period in periods_at(now)]


@pytest.fixture
def start(tmp_path):
    fronts = []
    yield lambda **options: fronts.append(Front(tmp_path / "db", **options)) or fronts[-1]
    for front in fronts:
        front.table.close()


@pytest.mark.parametrize(
    ("now", "day", "month", "reset"),
    [
        ("2028-02-28T23:59:59", 9, 99, None),
        ("2028-02-28T23:59:59", 10, 99, "2028-02-29"),
        ("2028-02-01T00:00:00", 10, 100, "2028-03-01"),
        ("2026-12-31T12:00:00", 0, 100, "2027-01-01"),
    ],
)
def test_a_budget_resets_with_the_calendar(now, day, month, reset):
    spent = dict(zip(periods_at(at(now)), (day, month), strict=True))
    refusal = Budgets(10, 100, spent.__getitem__, lambda: at(now)).refusal()
    assert (refusal and refusal.retry_after) == (reset and at(reset) - at(now))


def test_fronts_see_each_others_tokens_and_each_period_starts_at_zero(start):
    old, new, eve = start(), start(), at("2027-01-30T23:59:59")
    old.use(5, eve)
    new.use(7, eve)
    assert old.spent(eve) == new.spent(eve) == start().spent(eve) == [12, 12]
    new.use(1, eve + 1)
    assert new.spent(eve + 1) == [1, 13]
    assert new.spent(eve + 1 + DAY) == [0, 0]


def test_old_hours_are_deleted_and_the_months_budget_is_not(start, tmp_path):
    front, first = start(kept_days=2), at("2027-01-01")
    for day in range(9):
        front.use(1, first + day * DAY)
    for _ in range(3):
        assert front.spent(first + 9 * DAY + HOUR) == [0, 9]
    with contextlib.closing(open_usage(tmp_path / "db")) as database:
        assert database.execute("SELECT hour FROM usage").fetchall() == [(first + 8 * DAY,)]


def test_usage_waits_out_a_failing_disk_and_still_counts_toward_budgets(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("disk I/O error")

    async def run():
        await (ledger := UsageLedger(tmp_path / "db", DAY)).open()
        with monkeypatch.context() as patch:
            patch.setattr(UsageTable, "_add", fail)
            for _ in range(2):
                ledger.counter.add(labels("a"), Counts(1, 5))
                await ledger.commit()
        assert ledger.counter.spent("name:a", periods_at(time.time())[1]) == 10
        page = await ledger.report("completions", UsageQuery(int(time.time()) - HOUR), "", True)
        await ledger.close()
        return [r["input_tokens"] for b in json.loads(page)["data"] for r in b["results"]]

    assert sum(asyncio.run(run())) == 10


@given(
    st.dictionaries(st.tuples(st.integers(0, 100), st.sampled_from("ab")), st.integers(1, 99)),
    st.integers(0, 50 * HOUR),
    st.integers(1, 60 * HOUR),
    st.sampled_from(["1h", "1d"]),
    st.integers(1, 31),
)
def test_pages_cover_each_hour_of_the_period_once(tokens, start, length, width, limit):
    rows = [(hour * HOUR, *labels(key), 1, n, 0, 0) for (hour, key), n in tokens.items()]
    buckets, page = [], {"has_more": True, "next_page": 0}
    with contextlib.closing(open_usage(Path(":memory:"))) as database:
        database.executemany(f"INSERT INTO usage VALUES ({', '.join('?' * 11)})", rows)
        while page["has_more"]:
            query = UsageQuery(
                start, start + length, width, limit=limit, page=int(page["next_page"])
            )
            page = json.loads(report(database, "completions", query, None, 0))
            buckets += page["data"]
    hours = [h for b in buckets for h in range(b["start_time"], b["end_time"], HOUR)]
    assert hours == list(range(start // HOUR * HOUR, start + length, HOUR))
    for bucket in buckets:
        inside = [row[8] for row in rows if bucket["start_time"] <= row[0] < bucket["end_time"]]
        assert [r["input_tokens"] for r in bucket["results"]] == [sum(inside)] * bool(inside)
