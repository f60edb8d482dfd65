"""A client that leaves frees its place in each real engine."""

import pytest

from tests.support.asking import COMPLETIONS, ask_whole
from tests.support.smollm import KIWI, SLOTS, force

# It would hold a slot for minutes.
ENDLESS = {"prompt": "Go", "max_tokens": 8000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("n", [1, 3])
def test_leaving_frees_the_slots_and_the_queue(server, stream, n):
    # More than the slots and the window hold, so some leave while they wait.
    leavers = [
        server.send_raw(COMPLETIONS, {**ENDLESS, "stream": stream, "n": n})
        for _ in range(3 * SLOTS)
    ]
    with server.stream(COMPLETIONS, ENDLESS):  # accepted after the others
        pass
    for connection in leavers:
        connection.close()
    response = server.http.post(COMPLETIONS, json={"prompt": "Go", "max_tokens": 1}, timeout=60)
    assert response.status_code == 200
    assert ask_whole(server, max_tokens=2, **force(KIWI)).only.text == " kiwi kiwi"
    assert "Traceback" not in server.log
