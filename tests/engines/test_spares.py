"""Spare workers, and models that take turns, on each real engine."""

import shutil

import psutil

from engine_worker.weights.download import DownloadMeter
from tests.support.asking import ask_whole
from tests.support.batches import Batches, row
from tests.support.on_demand import config_of, states
from tests.support.readings import reading
from tests.support.reloading import Build, pids
from tests.support.server import is_gone, wait_for


def spare_of(server):
    def found():
        serving = [pid for own in pids(server)[1].values() for pid in own]
        return [worker for worker in server.workers if worker.pid not in serving]

    [spare] = wait_for(found)
    return spare


def test_a_chat_pauses_a_batch_and_each_load_takes_the_spare(launch, engine, tiny, tmp_path):
    top = 'max-loaded-models = 1\ndtype = "float32"\nmax-num-seqs = 4'
    copy = shutil.copytree(tiny.folder, tmp_path / "copy")
    names = {tiny.folder: 'served-model-name = "bulk"', str(copy): 'served-model-name = "chat"'}
    path = config_of(tmp_path, top, **names)
    server = launch("--config", path, engine=engine, has_spare=True).wait_until_ready()
    batches = Batches(server)
    rows = [row(n, 1000, model="bulk", temperature=0, ignore_eos=True) for n in range(2)]

    def texts(batch):
        lines = batches.lines(batches.end(batch).output_file_id)
        return {line["custom_id"]: line["response"]["body"]["choices"][0]["text"] for line in lines}

    spare, batch = spare_of(server), batches.start(rows)
    wait_for(lambda: reading(server, "vllm:generation_tokens_total", model_name="bulk"))
    assert (
        ask_whole(server, model="chat", max_tokens=2, ignore_eos=True).only.finish_reason
        == "length"
    )
    assert (states(server)["bulk"], pids(server)[1]["chat"]) == ("unloaded", [spare.pid])
    paused = texts(batch)
    assert reading(server, "vllm:num_preemptions_total", model_name="bulk") >= 2
    assert (len(paused), paused) == (2, texts(batches.start(rows)))


def test_a_spare_follows_a_crash_but_not_new_code_and_ends_with_the_server(launch, tiny, tmp_path):
    build = Build(tmp_path)
    server = launch(tiny.folder, engine="portable", has_spare=True, **build.options)

    def after_a_kill():
        [[pid]] = pids(server)[1].values()
        psutil.Process(pid).kill()
        ask_whole(server, max_tokens=1)
        [[pid]] = pids(server)[1].values()
        return pid

    spare = spare_of(server.wait_until_ready())
    assert after_a_kill() == spare.pid
    spare = spare_of(server)
    build.install("engine_worker/stepping/stepper.py", "import time", "import time  # new")
    assert (after_a_kill() != spare.pid, is_gone(spare)) == (True, True)
    spare = spare_of(server)
    server.process.kill()
    wait_for(lambda: is_gone(spare))


def test_a_download_is_measured_and_a_part_from_an_earlier_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (blobs := tmp_path / "models--org--name/blobs").mkdir(parents=True)
    for name in ("whole", "old.incomplete"):
        (blobs / name).write_bytes(b"1" * 2**16)
    meter = DownloadMeter("org/name")
    assert meter.read() is None
    (blobs / "new.incomplete").write_bytes(b"1" * 2**17)
    assert meter.read() == 3 * 2**16
    (blobs / "new.incomplete").rename(blobs / "new")
    assert meter.read() is None
