"""Updates for a worker on another machine, which has folders that the front does not."""

import shutil

from tests.support.remote import wait_for_states
from tests.support.rollouts import error_of, from_disk, serves
from tests.support.server import wait_for
from tests.support.trainer import save_tiny_model, tiny_model


def test_a_folder_reaches_a_remote_worker_and_all_that_come_later(spread, tmp_path):
    base, machine = save_tiny_model(tmp_path / "base"), tmp_path / "machine"
    tiny_model(1).save_pretrained(machine / "step")

    def start_worker():
        return spread.worker(model=base, engine="portable", cwd=machine)

    front = spread.front("--enable-rl", model=base, engine=None)
    node = start_worker()
    wait_for_states(front, "ready", seconds=300)
    joining = {"host": "0.0.0.0", "port": 1, "world_size": 2}
    assert "from_disk" in front.http.post("/init_communicator/", json=joining).text
    assert "by the replica of the worker on" in from_disk(front, "elsewhere").text
    assert serves(front, tiny_model(0))
    from_disk(front, "step").raise_for_status()
    assert serves(front, tiny_model(1))

    tiny_model(2).save_pretrained(machine / "step")
    node.worker.kill()  # its machine has a copy
    assert serves(front, tiny_model(1))

    node.process.kill()  # and the next has none
    wait_for_states(front)
    node = start_worker()
    front.wait_for_log("stays stale.*step has changed since the update")
    assert error_of(front.http.get("/health")) == (503, "weights_stale")
    shutil.rmtree(machine / "step")
    tiny_model(1).save_pretrained(machine / "step")
    assert serves(front, tiny_model(1))

    front.process.terminate()  # a new server has the weights on disk
    front.process.wait(60)
    front = spread.front("--enable-rl", model=base, engine=None)
    wait_for(lambda: front.http.get("/health").is_success, 300)
    assert serves(front, tiny_model(0))
