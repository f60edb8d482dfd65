"""A client that leaves frees its place in each real engine."""

import pytest

from tests.support.asking import COMPLETIONS, ask_whole
from tests.support.readings import load, reading
from tests.support.server import wait_for
from tests.support.smollm import KIWI, SLOTS, force

# It would hold a slot for minutes.
ENDLESS = {"prompt": "Go", "max_tokens": 8000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("n", [1, 3])
def test_leaving_stops_the_generation_and_the_gauges_return_to_zero(server, stream, n):
    # More than the slots hold, so some leave while they wait.
    body = {**ENDLESS, "stream": stream, "n": n}
    leavers = [server.send_raw(COMPLETIONS, body) for _ in range(3 * SLOTS)]
    wait_for(lambda: load(server) == (SLOTS, (3 * n - 1) * SLOTS))
    for connection in leavers:
        connection.close()
    wait_for(lambda: load(server) == (0, 0))
    for gauge in ("queue_depth", "queue_tokens", "key_open_requests"):
        assert reading(server, f"headrace_{gauge}") == 0
    assert reading(server, "vllm:kv_cache_usage_perc") == 0
    made = reading(server, "vllm:generation_tokens_total")
    assert ask_whole(server, max_tokens=2, **force(KIWI)).only.text == " kiwi kiwi"
    assert reading(server, "vllm:generation_tokens_total") == made + 2
    assert "Traceback" not in server.log
