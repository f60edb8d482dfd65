from bench.chaos import FAULTS, FORGETFUL, run_chaos
from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.asking import ask_whole


def test_nothing_is_lost_in_a_short_storm():
    report = run_chaos(SIMULATED, requests=1200, faults=12, seed=0)
    assert (report.requests, report.faults) == (1200, dict.fromkeys(FAULTS, 2))
    assert report.problems == {}


def test_the_ledger_equals_what_clients_got_through_worker_kills_and_reloads():
    report = run_chaos(SIMULATED, requests=600, faults=6, seed=0, kinds=["worker kill", "reload"])
    assert (report.problems, report.ledger["num_model_requests"]) == ({}, 600)
    assert report.ledger == report.told


def test_the_checker_fails_when_resume_is_broken():
    assert run_chaos(FORGETFUL, requests=400, faults=6, seed=0).problems.keys() == {"wrong tokens"}


def test_the_simulated_engine_heeds_every_id_and_caches_prefixes(launch):
    server = launch("simulated", engine=SIMULATED).wait_until_ready()
    prompts = ["a" + "." * 40, "a" + "." * 40, "b" + "." * 40]
    answers = [ask_whole(server, prompt=prompt) for prompt in prompts]
    assert [answer.only.text for answer in answers] == [answer_to(p, 16) for p in prompts]
    assert answers[0].only.text != answers[2].only.text
    assert [answer.cached_tokens for answer in answers] == [0, 32, 0]
