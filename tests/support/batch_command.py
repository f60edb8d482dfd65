"""Runs `headrace batch` in a folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from bench.servers import SIMULATED
from tests.support.batches import assert_each_is_answered_once
from tests.support.server import ROOT, is_gone, wait_for

QUICK = ("--step-seconds", "0.001")
OWN = ("--engine", SIMULATED, *QUICK)


class Command:
    def __init__(self, folder, source="in.jsonl", output="out.jsonl"):
        self.folder, self.input, self.output = folder, folder / source, folder / output
        self.environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}

    def start(self, *flags, files=None):
        files = files or (self.input.name, "-o", self.output.name)
        return subprocess.Popen(
            [Path(sys.executable).with_name("headrace"), "batch", *files, *flags],
            cwd=self.folder,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *flags, **options):
        return self.finish(self.start(*flags, **options))

    def finish(self, process):
        self.said = process.communicate(timeout=300)[0]
        assert "Traceback" not in self.said, self.said
        return process.returncode

    def interrupt(self, how, *flags):
        """Once it has stored some results."""
        process = self.start(*flags)
        wait_for(lambda: len(list(self.folder.glob("*.headrace/batches/files/*"))) > 1)
        size = self.stored_bytes()
        wait_for(lambda: self.stored_bytes() > size)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        status = self.finish(process)
        wait_for(lambda: all(map(is_gone, workers)))
        return status

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.folder.glob("*.headrace/batches/files/*"))

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def assert_whole(self, rows):
        assert [r["custom_id"] for r in self.results()] == [r["custom_id"] for r in rows]
        assert_each_is_answered_once(rows, self.results())
        assert not list(self.folder.glob("*.headrace"))
