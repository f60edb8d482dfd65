"""The versions, the devices and each check's result, as lines or as JSON."""

import contextlib
import json
import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable
from importlib import metadata
from pathlib import Path
from typing import Literal

_PACKAGES = ("headrace", "vllm", "torch", "transformers", "llguidance", "xgrammar")

Status = Literal["passed", "failed", "skipped"]


class CheckError(Exception):
    """The message is the cause."""


class NotApplicableError(Exception):
    """The message says why the check can show nothing here."""


class DoctorReport:
    def __init__(self, model: str, log: Path | None, is_json: bool) -> None:
        self._model, self._log, self._is_json = model, log, is_json
        self._checks: list[dict[str, str]] = []
        self._versions = _versions()
        self.say("Versions: " + ", ".join(map(" ".join, self._versions.items())))
        self._devices = _devices()
        self.say("Devices: " + "; ".join(self._devices))
        self.say(f"Starting {model}. While it runs, its log is in {log}\n")

    @property
    def has_failed(self) -> bool:
        return any(check["status"] == "failed" for check in self._checks)

    def add(self, name: str, status: Status, detail: str) -> None:
        detail = " ".join(detail.split())
        self._checks.append({"name": name, "status": status, "detail": detail})
        self.say(f"{'FAILED' if status == 'failed' else status:8} {name:22} {detail}")

    async def run(self, name: str, check: Awaitable[str]) -> None:
        """A check that passes says what it saw."""
        try:
            self.add(name, "passed", await check)
        except NotApplicableError as reason:
            self.add(name, "skipped", str(reason))
        except CheckError as cause:
            self.add(name, "failed", str(cause))

    def end(self) -> None:
        counts = Counter(check["status"] for check in self._checks)
        summary = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped"))
        self.say(f"\n{summary}." + (f" The log is in {self._log}" if self.has_failed else ""))
        if self._is_json:
            facts = {"model": self._model, "versions": self._versions, "devices": self._devices}
            log = str(self._log) if self.has_failed else None
            outcome = {"checks": self._checks, "passed": not self.has_failed, "log": log}
            print(json.dumps(facts | outcome, indent=2))

    def say(self, line: str) -> None:
        if not self._is_json:
            print(line, flush=True)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _devices() -> list[str]:
    """Another process asks torch, so that this one holds no memory of a GPU."""
    command = [sys.executable, "-P", "-m", "engine_worker.engines.devices"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return [f"unknown ({done.stderr.strip().rpartition(chr(10))[2]})"]
    return list(json.loads(done.stdout.splitlines()[-1]))
