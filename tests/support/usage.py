"""Makes keys at run time, and reads the usage ledger."""

import contextlib
import time
from collections import Counter

from gateway.supervisor.state_folder import USAGE
from gateway.telemetry.usage import Counts, Labels
from gateway.usage.table import UsageTable
from tests.support.asking import COMPLETIONS
from tests.support.reloading import bearer

FIELDS = ("num_model_requests", "input_tokens", "input_cached_tokens", "output_tokens")


def add_key(server, name, **settings):
    """Gives its secret."""
    reply = server.http.post("/admin/keys", json={"name": name, **settings})
    assert reply.status_code == 200, reply.text
    return reply.json()["key"]


def become_admin(server):
    secret = add_key(server, "ops", admin=True)
    server.http.headers.update(bearer(secret))
    return secret


def complete(server, secret, **options):
    body = {"prompt": "abc", "max_tokens": 7, **options}
    return server.http.post(COMPLETIONS, json=body, headers=bearer(secret))


def results(server, kind="completions", headers=None, **query):
    query.setdefault("start_time", int(time.time()) - 86_400)
    reply = server.http.get(f"/v1/organization/usage/{kind}", params=query, headers=headers)
    assert reply.status_code == 200, reply.text
    return [result for bucket in reply.json()["data"] for result in bucket["results"]]


def used(server, **query):
    """Requests, and input, cached and output tokens."""
    found = results(server, **query)
    return tuple(sum(result[field] for result in found) for field in FIELDS)


def requests_by(server, group, **query):
    counts = Counter()
    for result in results(server, group_by=group, **query):
        counts[result[group]] += result["num_model_requests"]
    return counts


def sum_of(usages):
    """Of OpenAI's `usage` objects, as `used` gives it."""
    rows = [
        (1, u["prompt_tokens"], u["prompt_tokens_details"]["cached_tokens"], u["completion_tokens"])
        for u in usages
    ]
    return tuple(map(sum, zip(*rows, strict=True)))


def labels(key, model="echo", kind="completions", is_bulk=False, is_batch=False):
    """Of a key in the config file."""
    return Labels(f"name:{key}", key, model, kind, is_bulk, is_batch)


def write_past_usage(state_folder, rows):
    """Each row is a time, labels and four counts."""
    (path := state_folder / USAGE).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(UsageTable(path, 10**10)) as table:
        by_hour = {(int(at) // 3600 * 3600, by): Counts(*counts) for at, by, counts in rows}
        table.commit(by_hour, time.time())
