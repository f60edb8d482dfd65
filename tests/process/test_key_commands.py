"""`headrace keys` and `headrace usage`, on a running server and on a folder."""

import csv
import io
import json
import os
import time
import unicodedata

import pytest

from tests.support.reloading import run_headrace
from tests.support.usage import complete, labels, write_past_usage

DAY = 86_400


def succeed(*arguments, **options):
    done = run_headrace(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("place", ["--url", "--state-dir"])
def test_a_keys_whole_life(launch, tmp_path, place):
    server = launch("echo", "--state-dir", tmp_path).wait_until_ready()
    environment = os.environ | {"LC_ALL": "C"}
    target = [place, server.url if place == "--url" else tmp_path]

    def keys(*arguments):
        return succeed("keys", *arguments, *target, env=environment)

    assert "first key must be an admin" in run_headrace("keys", "add", "a", *target).stderr
    environment["HEADRACE_ADMIN_KEY"] = keys("add", "ops", "--admin")
    name = "équipe #1?"
    first = keys("add", name, "--tokens-per-day", "1.5M", "--expires", "30d").strip()
    assert [complete(server, secret).status_code for secret in ("wrong", first)] == [401, 200]
    flags = ["--tokens_per_month", "2,000", "--expires", "never", "--class", "bulk", "--json"]
    changed = json.loads(keys("set", name, *flags))
    assert (changed["tokens_per_day"], changed["expires_at"]) == (1_500_000, None)
    second = keys("rotate", name, "--grace", "1h").strip()
    heads, ops, team = keys("list").splitlines()
    assert (heads.split()[0], ops.split()) == ("NAME", ["ops", "stored", "0", "0", "admin"])
    assert team.startswith(f"{name}  stored  10 of 1,500,000  10 of 2,000 ")
    assert "class bulk; old secret works until" in team
    assert [complete(server, secret).status_code for secret in (first, second)] == [200, 200]
    decomposed = unicodedata.normalize("NFD", name)
    assert (
        "already a key" in run_headrace("keys", "add", decomposed, *target, env=environment).stderr
    )
    keys("revoke", decomposed)
    assert [complete(server, secret).status_code for secret in (first, second)] == [401, 401]


def test_usage_is_the_same_from_a_server_and_a_folder_and_names_stay_text(launch, tmp_path):
    yesterday, hostile = int(time.time()) // DAY * DAY - DAY, ['=HYPERLINK("x")', "007", "\x1b[2J"]
    rows = [
        (yesterday - 40 * DAY, labels("web"), (1, 1, 0, 1)),
        (yesterday - 1, labels("web"), (1, 10, 0, 10)),
        (yesterday, labels("web"), (2, 1000, 300, 50)),
        (yesterday + DAY - 1, labels("web", "bge", "embeddings", is_bulk=True), (1, 7, 0, 0)),
        (yesterday + DAY, labels("web"), (1, 100, 0, 100)),
        *((yesterday, labels(name), (1, 1, 0, 1)) for name in hostile),
    ]
    write_past_usage(tmp_path, rows)
    server = launch("echo", "--state-dir", tmp_path, "--admin-key", "sk-a").wait_until_ready()
    period = ["--since", "yesterday", "--until", "today"]
    for target in (["--url", server.url, "--api-key", "sk-a"], ["--state-dir", tmp_path]):
        text = succeed("usage", *period, "--by", "key,model", "--csv", *target)
        assert list(csv.reader(io.StringIO(text)))[1:] == [
            ["\x1b[2J", "echo", "1", "1", "0", "1", "2"],
            ["'007", "echo", "1", "1", "0", "1", "2"],
            ['\'=HYPERLINK("x")', "echo", "1", "1", "0", "1", "2"],
            ["web", "bge", "1", "7", "0", "0", "7"],
            ["web", "echo", "2", "1000", "300", "50", "1050"],
        ]
        table = succeed("usage", *period, *target)
        assert "\x1b" not in table
        assert table.splitlines()[-1].split() == ["(all)", "6", "1,010", "300", "53", "1,063"]
        by_day = json.loads(
            succeed("usage", "--since=60d", "--by", "day, class", "--json", *target)
        )
        assert [(day["class"], day["requests"]) for day in by_day] == [
            *(("interactive", 1), ("interactive", 1), ("bulk", 1), ("interactive", 5)),
            ("interactive", 1),
        ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("keys add a --tokens-per-day 1.000", "not a whole number"),
        ("keys add a --admin --expires 31/12/2030", "not a time"),
        ("keys add a --admin --expires 3m", "with s, min, h, d or w"),
        ("keys rotate a --grace 24", "with s, min, h, d or w"),
        ("keys rotate a --grace 400d", "from 0 to 365 days"),
        ("keys add a --token-per-day 5", "see `headrace keys add --help`"),
        (f"keys revoke hr-{'0' * 56}", "That is a key's secret"),
        ("keys set a", "name a setting"),
        ("keys rotate a", "no key named 'a'"),
        ("keys --json list", "comes first"),
        ("usage --by team", "not a list of key"),
        ("usage --since today --until yesterday", "must be after"),
        ("usage", "no server has kept usage"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_the_folder_empty(tmp_path, words, cause):
    done = run_headrace(*words.split(), "--state-dir", tmp_path)
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert cause in done.stderr
