"""Started by the front as `python -P -m engine_worker SETTINGS_FILE`."""

import sys
from pathlib import Path

import msgspec

from engine_worker.lifeline import die_with_front
from engine_worker.worker import run_worker
from shared.settings import WorkerSettings

if __name__ == "__main__":
    settings = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WorkerSettings)
    die_with_front(settings.socket_dir)
    sys.exit(run_worker(settings))
