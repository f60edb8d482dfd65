"""Current TRL's `GRPOTrainer` trains against a server whose workers are killed."""

import json
import os
import subprocess

import pytest
from transformers import AutoModelForCausalLM

from bench.servers import STAY_LOCAL
from tests.support.readings import reading
from tests.support.rollouts import TOLERANCE, largest_gap, rl_flags, serves, status, wait_until_up
from tests.support.server import ROOT, wait_for
from tests.support.trainer import save_tiny_model, tiny_model

PROCESSED = "--logprobs-mode", "processed_logprobs"


def train(python, server, folder, faults, *options):
    """Calls each fault after a step, with what lets the trainer go on. Gives the trained model."""
    script, url = ROOT / "tests/trainers/grpo.py", str(server.http.base_url)
    arguments = [url, folder / "base", folder / "trained", str(len(faults)), *options]
    environment = {"PYTHONPATH": str(ROOT), "no_proxy": "*", "OMP_NUM_THREADS": "1"}
    with (
        (folder / "trainer.log").open("w") as log,
        subprocess.Popen(
            [python, "-P", script, *arguments],
            env={**os.environ, **STAY_LOCAL, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as trainer,
    ):
        try:
            gaps = []
            for line in trainer.stdout:
                if line.startswith("STEP"):
                    gaps.append(json.loads(line[4:])["gap"])
                    faults[len(gaps) - 1](server, lambda: print(file=trainer.stdin, flush=True))
            assert trainer.wait() == 0, (folder / "trainer.log").read_text()[-6000:]
        finally:
            trainer.kill()
    # TRL compares each served logprob with its own model's, so one stale token would show.
    assert len(gaps) == len(faults)
    assert max(gaps) < TOLERANCE, gaps
    return AutoModelForCausalLM.from_pretrained(folder / "trained")


def no_fault(server, go_on):
    go_on()


def kill_between_steps(server, go_on):
    server.workers[0].kill()
    go_on()


def kill_in_a_rollout(server, go_on):
    wait_until_up(server)
    workers = server.workers
    go_on()
    wait_for(lambda: all(replica["running"] for replica in status(server)["replicas"]), 120)
    workers[-1].kill()


@pytest.mark.parametrize(("engine", "replicas"), [("vllm", 2), ("portable", 1)])
def test_a_run_outlives_its_workers(launch, cpu_vllm, trl, tmp_path, engine, replicas):
    base = save_tiny_model(tmp_path / "base")
    server = launch(base, *rl_flags(replicas), *PROCESSED, engine=engine).wait_until_ready()
    faults = [no_fault, kill_between_steps, no_fault, kill_in_a_rollout, no_fault]
    trained = train(trl, wait_until_up(server), tmp_path, faults)
    assert sum(restarts for _, restarts in wait_until_up(server).replicas) == 2
    assert reading(server, "headrace_resumes_total") > 0
    assert serves(server, trained, temperature=0.8)
    assert largest_gap(server, tiny_model(0)) > 100 * TOLERANCE


def test_a_run_that_sends_adapters_outlives_its_worker(launch, trl, tmp_path):
    base, flags = save_tiny_model(tmp_path / "base"), [*rl_flags(1), *PROCESSED, "--enable-lora"]
    server = launch(base, *flags, engine="portable").wait_until_ready()
    trained = train(trl, server, tmp_path, [no_fault, kill_between_steps, no_fault], "lora")
    assert serves(server, trained, model="trl-policy-v4")
    assert serves(server, tiny_model(0))
    assert not serves(server, trained)
