"""Makes batch files, and runs them through OpenAI's own client."""

import json

import openai

from bench.simulated import answer_to
from tests.support.asking import COMPLETIONS
from tests.support.server import wait_for

ENDED = {"completed", "failed", "expired", "cancelled"}


def row(name, max_tokens=4, url=COMPLETIONS, **body):
    body = {"prompt": f"row {name}", "max_tokens": max_tokens, **body}
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


def jsonl(rows):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in rows).encode()


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]


def assert_each_is_answered_once(rows, results):
    """As the simulated engine answers."""
    expected = [
        (r["custom_id"], answer_to(r["body"]["prompt"], r["body"]["max_tokens"])) for r in rows
    ]
    assert sorted((r["custom_id"], text_of(r)) for r in results) == sorted(expected)


class Batches:
    def __init__(self, server, key="none"):
        self.sdk = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=server.http
        )

    def upload(self, rows, name="in.jsonl", **options):
        content = rows if isinstance(rows, bytes) else jsonl(rows)
        return self.sdk.files.create(file=(name, content), purpose="batch", **options)

    def create(self, file_id, endpoint=COMPLETIONS, completion_window="24h", **options):
        return self.sdk.batches.create(
            input_file_id=file_id, endpoint=endpoint, completion_window=completion_window, **options
        )

    def start(self, rows, **options):
        return self.create(self.upload(rows).id, **options)

    def until(self, batch, condition):
        def look():
            now = self.sdk.batches.retrieve(batch.id)
            is_met = condition(now)
            assert is_met or now.status not in ENDED, now
            return is_met and now

        return wait_for(look, 300)

    def completed(self, batch, count):
        return self.until(batch, lambda now: now.request_counts.completed >= count)

    def end(self, batch):
        return self.until(batch, lambda now: now.status in ENDED)

    def run(self, rows, **options):
        return self.end(self.start(rows, **options))

    def lines(self, file_id):
        content = self.sdk.files.content(file_id).content if file_id else b""
        assert content[-1:] in (b"", b"\n")
        return [json.loads(line) for line in content.split(b"\n")[:-1]]
