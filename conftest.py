"""Has `uv run pytest` install the tests' libraries, which `uv run headrace` need not wait for."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent
ENVIRONMENT = ROOT / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")

uv = os.environ.get("UV")  # which `uv run` sets
is_ours = Path(sys.prefix).resolve() == ENVIRONMENT.resolve()
if uv and is_ours and "PYTEST_XDIST_WORKER" not in os.environ:
    subprocess.run([uv, "sync", "--quiet", "--inexact", "--group", "checks"], cwd=ROOT, check=True)
