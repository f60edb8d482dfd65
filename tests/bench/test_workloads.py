"""What the harness would send, and how it judges a run, with no server."""

import argparse
import json
import random
from dataclasses import replace
from itertools import pairwise
from statistics import mean, stdev
from types import SimpleNamespace

import pytest

from bench.errors import BenchError
from bench.load.client import Outcome
from bench.load.exchange import Record
from bench.load.flags import add_workload_flags, chosen_workloads
from bench.load.lengths import Lengths
from bench.load.script import write_script
from bench.load.summary import summarize
from bench.load.sweep import highest_rate, sweep
from bench.load.workloads import WORKLOADS, Workload

CHAT = {"messages": [{"role": "user", "content": "雪\u2028"}], "max_tokens": 3}
SHARED = {
    "conversations": [
        {"from": speaker, "value": value}
        for speaker, value in [
            ("gpt", "unasked"),
            ("human", "One"),
            ("gpt", "a" * 40),
            ("human", "Two"),
            ("gpt", "b"),
            ("human", "unanswered"),
        ]
    ]
}


def replayed(tmp_path, text, encoding="utf-8"):
    (file := tmp_path / "recorded").write_bytes(text.encode(encoding))
    return write_script(Workload("test", None, replay=str(file), stream=False), "m", 0)


@pytest.mark.parametrize(("name", "tier"), [("mixed", "flex"), ("stream", None)])
def test_a_warm_up_is_in_the_class_of_its_workload(name, tier):
    script = write_script(WORKLOADS[name].as_warm_up(2), "m", 0)
    assert [chat.turns[0].get("service_tier") for chat in script] == [tier, tier]


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_the_seed_decides_everything_and_the_rate_no_prompt(workload):
    workload = replace(workload, requests=20, rate=5)
    script = write_script(workload, "m", 1)
    assert script == write_script(workload, "m", 1) != write_script(workload, "m", 2)
    faster = write_script(replace(workload, rate=9), "m", 1)
    assert [one.turns for one in faster] == [one.turns for one in script]


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_arrivals_have_their_rate_and_burstiness(burstiness):
    script = write_script(Workload("test", 20_000, rate=50, burstiness=burstiness), "m", 0)
    gaps = [b.start - a.start for a, b in pairwise(script)]
    assert mean(gaps) == pytest.approx(1 / 50, rel=0.05)
    assert stdev(gaps) / mean(gaps) == pytest.approx(burstiness, abs=0.15)


@pytest.mark.parametrize("burstiness", [0, 1, 20])
def test_a_short_run_has_exactly_its_rate(burstiness):
    script = write_script(Workload("test", 20, rate=5, burstiness=burstiness), "m", 0)
    assert script[-1].start == pytest.approx(4)


@pytest.mark.parametrize(
    ("text", "middle", "deviation"), [("7", 7, 0), ("10-30", 20, 6.06), (" 200 ~ 80", 200, 80)]
)
def test_lengths_have_their_mean_and_deviation(text, middle, deviation):
    dice = random.Random(0)
    drawn = [Lengths.parse(text).draw(dice) for _ in range(10_000)]
    assert (mean(drawn), stdev(drawn)) == pytest.approx((middle, deviation), rel=0.03)


def test_prompts_share_the_asked_number_of_prefixes():
    workload = Workload("test", 60, route="completion", prefix_words=20, prefixes=3)
    prompts = [one.turns[0]["prompt"].split() for one in write_script(workload, "m", 0)]
    assert len({tuple(words[:20]) for words in prompts}) == 3
    assert len({tuple(words[20:]) for words in prompts}) == 60


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n\r\n"])
def test_bodies_and_batch_rows_are_replayed_on_their_routes(tmp_path, start, end):
    rows = [
        {**CHAT, "model": "old", "stream": True},
        {"url": "/v1/embeddings", "body": {"input": "a"}},
    ]
    text = start + end.join(json.dumps(row, ensure_ascii=False) for row in rows) + end
    assert {one.path: one.turns for one in replayed(tmp_path, text)} == {
        "/chat/completions": [{**CHAT, "model": "m"}],
        "/embeddings": [{"input": "a", "model": "m"}],
    }


@pytest.mark.parametrize("text", [json.dumps([SHARED], indent=1), json.dumps(SHARED)])
def test_sharegpt_gives_turns_with_the_recorded_lengths(tmp_path, text):
    [conversation] = replayed(tmp_path, text)
    turns = [(turn["messages"][0]["content"], turn["max_tokens"]) for turn in conversation.turns]
    assert turns == [("One", 10), ("Two", 1)]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("", "utf-8", "no requests"),
        ('{"prompt": "a"}\n{"prompt": ', "utf-8", "line 2"),
        ('[{"prompt": "a"}, {"text": "a"}]', "utf-8", "entry 2: it has no `messages`"),
        ('{"url": "/v1/responses", "body": {"input": "a"}}', "utf-8", "only chats"),
        ('{"prompt": "a"}', "utf-16", "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, encoding, cause):
    with pytest.raises(BenchError, match=cause):
        replayed(tmp_path, text, encoding)


def test_a_warm_up_leaves_no_replayed_prompt_in_a_cache(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"input": "recorded"}')
    add_workload_flags(parser := argparse.ArgumentParser(), "chats")
    [workload] = chosen_workloads(parser.parse_args(["--replay", str(file)]), [])
    [warm_up] = write_script(workload.as_warm_up(1), "m", 0)
    assert warm_up.path == "/embeddings"
    assert "recorded" not in str(warm_up.turns)


@pytest.mark.parametrize(("longest", "met"), [(0.09, 0), (0.11, 1)])
def test_an_unstreamed_reply_is_held_to_a_goal_for_each_token(longest, met):
    outcome = Outcome(0, [Record("test", 0, 1, completion_tokens=10)])
    run = summarize(Workload("test", 1), "m", 0, [outcome], {"per_token": longest})
    assert run.main.within_goal == met


def test_a_speaker_is_known_in_any_case_or_refused(tmp_path):
    def said_by(speaker):
        sayings = [{"from": speaker, "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
        return replayed(tmp_path, json.dumps({"conversations": sayings}))

    assert said_by(" Human") == said_by("human")
    with pytest.raises(BenchError, match=r"line 1: `from` must be .* not 'humna'"):
        said_by("humna")


@pytest.mark.parametrize(
    ("cpu_share", "delay", "warns"), [(0.3, 0.001, False), (0.97, 0.001, True), (0.3, 0.1, True)]
)
def test_a_busy_or_late_client_is_warned_of(cpu_share, delay, warns):
    outcome = Outcome(0, [Record("test", 0, 1)], cpu_share, [delay] * 10)
    assert bool(summarize(Workload("test", 1), "m", 0, [outcome], {}).warning) == warns


@pytest.mark.parametrize("capacity", [0.01, 0.3, 37, 200])
def test_a_sweep_closes_in_from_either_side(capacity):
    def run_at(rate):
        return SimpleNamespace(
            main=SimpleNamespace(sent=1, succeeded=1, within_goal=rate <= capacity)
        )

    found = highest_rate(sweep(run_at, first_rate=1, share=0.95))
    assert found is None if capacity == 0.01 else capacity / 1.05 <= found <= capacity


def test_a_sweep_that_loses_its_server_ends_with_no_result():
    def run_at(rate):
        record = Record("test", 0, 1, error="no connection" if rate > 1 else None)
        return summarize(Workload("test", 1), "m", 0, [Outcome(0, [record])], {})

    trials = sweep(run_at, first_rate=1, share=0.95)
    assert ([trial.passed for trial in trials], highest_rate(trials)) == ([True, False], None)
