"""Two ranks, with n-gram speculation."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import ask_whole
from tests.support.readings import reading, samples
from tests.support.seamed_engines import SEAMED, SEAMED_VLLM
from tests.support.server import Server, is_gone, wait_for
from tests.support.stateful import STATEFUL, A
from tests.support.tiny_model import greedy

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


@pytest.fixture(scope="module")
def ranks(vllm_v2, tiny):
    flags = ["--dtype", "float32", "--max-num-seqs", "4", "--tensor-parallel-size", "2"]
    flags += ["--speculative-config", json.dumps(NGRAM)]
    with Server(tiny.folder, *flags, engine=SEAMED_VLLM, vllm=vllm_v2) as server:
        yield server.wait_until_ready()


def rank_processes(server):
    """The worker's other children have one thread each."""
    ranks = [child for child in server.worker.children(True) if child.num_threads() > 1]
    assert len(ranks) == 2, server.log
    return ranks


def test_an_answer_equals_transformers(ranks, tiny):
    assert "V2 model runner" in ranks.log
    answer = ask_whole(ranks, prompt="abcabcab", max_tokens=16, return_token_ids=True)
    assert answer.only.token_ids == greedy(tiny.model, list(b"abcabcab"), 16)


def test_a_step_gives_several_tokens_and_none_passes_a_stop_string(ranks):
    gaps = reading(ranks, "vllm:inter_token_latency_seconds_count")
    options = {"prompt": "a" * 9, "max_tokens": 30, "allowed_token_ids": [A], "stop": "a" * 15}
    assert ask_whole(ranks, **options).usage["completion_tokens"] == 15
    assert reading(ranks, "vllm:inter_token_latency_seconds_count") < gaps + 10


def test_drafts_are_counted_and_the_cache_is_described_as_vllm_does(ranks):
    def counts():
        names = ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
        return [reading(ranks, f"vllm:spec_decode_num_{name}_total") for name in names]

    options = {"prompt": "a" * 9, "max_tokens": 29, "allowed_token_ids": [A]}
    ask_whole(ranks, **options)
    before = counts()
    ask_whole(ranks, **options)
    drafts, drafted, accepted, by_position = (n - m for n, m in zip(counts(), before, strict=True))
    assert 7 <= drafts < accepted == by_position <= drafted <= 3 * drafts
    [info] = [s.labels for s in samples(ranks) if s.name == "vllm:cache_config_info"]
    assert int(info["block_size"]) * int(info["num_gpu_blocks"]) > 0


def test_answers_that_are_resumed_at_every_step_are_the_same(ranks):
    def answers(seams):
        short = {"max_tokens": 8, "return_token_ids": True, **seams}
        bodies = [STATEFUL[state] | short for state in ("none", "seed", "penalties", "grammar")]
        with ThreadPoolExecutor() as clients:
            return list(clients.map(lambda body: ask_whole(ranks, **body), bodies))

    assert answers(SEAMED) == answers({})


def test_ranks_are_spawned(ranks):
    """A forked one would have its stack at the same address as the worker."""

    def stack(process):
        return next(m.addr.split("-")[0] for m in process.memory_maps(False) if m.path == "[stack]")

    assert len({stack(process) for process in (ranks.worker, *rank_processes(ranks))}) == 3


def test_the_death_of_an_idle_rank_is_noticed(ranks):
    worker, (dead, other) = ranks.worker, rank_processes(ranks)
    dead.kill()
    wait_for(lambda: ranks.http.get("/health").status_code == 503, 15)
    wait_for(lambda: is_gone(worker) and is_gone(other))
