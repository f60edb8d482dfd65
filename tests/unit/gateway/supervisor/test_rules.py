"""The pool's decisions that need no process."""

import os

import msgspec
import pytest

from gateway.supervisor.backoff import LONGEST_DELAY_SECONDS, Backoff
from gateway.supervisor.devices import assign_devices
from gateway.supervisor.weights import stamp_weights
from shared.settings import EngineSettings


def test_deaths_back_off_until_a_worker_proves_itself():
    backoff = Backoff()
    delays = [backoff.after_death(1, has_finished_a_job=False) for _ in range(10)]
    assert (delays[:4], delays[-1]) == ([0, 0.1, 0.2, 0.4], LONGEST_DELAY_SECONDS)
    assert backoff.after_death(1, has_finished_a_job=True) == 0
    assert backoff.after_death(60, has_finished_a_job=False) == 0


def test_only_what_has_once_started_is_tried_again():
    backoff = Backoff()
    assert backoff.after_failed_start() is None
    backoff.on_start()
    assert [backoff.after_failed_start() for _ in range(5)] == [1, 2, 4, 8, None]


@pytest.mark.parametrize(
    ("replicas", "visible", "assigned"),
    [
        (2, "0,1,2,3", ["0,1", "2,3"]),
        (2, "4, 6 ,7", ["4", "6"]),
        (3, "GPU-a,GPU-b", ["GPU-a", "GPU-b", "GPU-a"]),
        (2, "", [None, None]),
        (1, "0,1", [None]),
    ],
)
def test_gpus_are_shared_out(replicas, visible, assigned):
    [given] = assign_devices([(replicas, [])], {"CUDA_VISIBLE_DEVICES": visible})
    assert [usage.environment.get("CUDA_VISIBLE_DEVICES") for usage in given] == assigned


@pytest.mark.parametrize(
    ("wants", "assigned"),
    [
        ([(1, []), (1, [])], [["0,1"], ["2,3"]]),
        ([(1, ["0", "1"]), (2, [])], [["0,1"], ["2", "3"]]),
        ([(2, ["3"])], [["3", "3"]]),
    ],
)
def test_models_that_name_no_gpus_share_the_rest(wants, assigned):
    given = assign_devices(wants, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert [[usage.gpus for usage in of_model] for of_model in given] == assigned


def test_without_a_list_the_driver_is_asked(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert [usage.gpus for usage in assign_devices([(2, [])], {"PATH": str(tmp_path)})[0]] == [
        "0",
        "1",
    ]


def test_only_weights_change_the_stamp(tmp_path):
    engine = msgspec.to_builtins(EngineSettings(str(tmp_path)))
    (tmp_path / "model.safetensors").write_bytes(b"one")
    stamp = stamp_weights(engine)
    (tmp_path / "training.log").write_text("step 1")
    assert stamp_weights(engine) == stamp
    os.utime(tmp_path / "model.safetensors", (0, 0))
    assert stamp_weights(engine) != stamp
