"""What needs settings of its own, and no sense in the answers, on each real engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.asking import COMPLETIONS, Choice, ask_whole
from tests.support.readings import reading
from tests.support.server import Server, is_gone, wait_for
from tests.support.smollm import force
from tests.support.tiny_model import END, write_tiny_model

A, SECOND_END = b"a."
DEFAULTS = {"do_sample": True, "top_k": 1, "max_new_tokens": 5, "eos_token_id": [END, SECOND_END]}
# Either has room for about 4,000 tokens.
SMALL_CACHE = {
    "vllm": ["--num-gpu-blocks-override", "32", "--block-size", "128"],
    "portable": ["--kv-cache-memory-bytes", "4M"],
}


@pytest.fixture(scope="module")
def small(engine, tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("small"), "llama")
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS))
    flags = ["--dtype", "float32", "--max-model-len", "2K", "--max-num-batched-tokens", "256"]
    with Server(folder, *flags, "--max-num-seqs=8", *SMALL_CACHE[engine], engine=engine) as server:
        yield server.wait_until_ready()


def test_defaults_come_from_the_generation_config(small):
    greedy = ask_whole(small, ignore_eos=True)
    assert greedy.usage["completion_tokens"] == 5
    assert ask_whole(small, ignore_eos=True, temperature=None) == greedy
    assert ask_whole(small, ignore_eos=True, temperature=None, top_k=-1, seed=1) != greedy
    assert ask_whole(small, **force(SECOND_END)).only == Choice("", "stop")
    assert small.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048


def test_a_seed_with_a_prompt_that_takes_several_steps(small):
    """The second time, vLLM has most of the prompt cached, and takes fewer."""
    options = {"prompt": "rain and sun, " * 50, "temperature": 2, "top_k": -1, "seed": 1}
    first, second = (ask_whole(small, **options, return_token_ids=True) for _ in range(2))
    assert first == second


def test_a_chat_gets_memory_that_bulk_work_holds(small):
    options = {"max_tokens": 800, "service_tier": "flex", **force(A)}
    bodies = [{"prompt": [token] * 1100, **options} for token in (1, 2)]
    started = reading(small, "vllm:time_to_first_token_seconds_count")
    with ThreadPoolExecutor() as pool:
        bulk = [pool.submit(ask_whole, small, **body) for body in bodies]
        wait_for(lambda: reading(small, "vllm:time_to_first_token_seconds_count") == started + 2)
        ask_whole(small, prompt=[3] * 2000, max_tokens=1)
        assert not any(answer.done() for answer in bulk)
    assert [answer.result().only.text for answer in bulk] == ["a" * 800] * 2


def test_a_killed_front_takes_a_real_engine_with_it(small):
    """This comes last, as it ends the server."""
    family = psutil.Process(small.process.pid).children(recursive=True)
    with small.stream(COMPLETIONS, {"prompt": "Go", "max_tokens": 1000, **force(A)}) as events:
        next(events)
        small.process.kill()
    wait_for(lambda: all(map(is_gone, family)), 5)
