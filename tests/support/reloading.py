"""A server whose config file and code a test can change."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.server import ROOT, wait_for

HEADRACE = Path(sys.executable).with_name("headrace")


def keys(**secrets):
    """The `[[keys]]` of a config file. The one named admin is an admin."""
    return "".join(
        f'[[keys]]\nname = "{name}"\nkey = "{secret}"\nadmin = {str(name == "admin").lower()}\n'
        for name, secret in secrets.items()
    )


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def reload(server):
    reply = server.http.post("/admin/reload")
    assert reply.status_code == 200, reply.text
    return reply.json()


def failed_reload(server):
    error = server.http.post("/admin/reload").json()["error"]
    assert error["code"] == "reload_failed"
    return error["message"]


def run_headrace(*arguments, **options):
    return subprocess.run(
        [HEADRACE, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def pids(server):
    """Of the front, and of each model's replicas."""
    reply = server.http.get("/status")
    assert reply.status_code == 200, reply.text
    status = reply.json()
    replicas = {m["name"]: [replica["pid"] for replica in m["replicas"]] for m in status["models"]}
    return status["front"]["pid"], replicas


def kill_front(server):
    """Returns once it is dead, so that the test's next request is for another."""
    (front := server.front).kill()
    wait_for(lambda: not front.is_running())


def in_front(code, folder):
    """Options for a server whose fronts run this code first."""
    script = f"import sys\nif 'gateway.front' in sys.orig_argv:\n    exec({code!r}, {{}})"
    (folder / "sitecustomize.py").write_text(script)
    return {"env": {"PYTHONPATH": f"{folder}:{ROOT}"}}


class Build:
    """A copy of Headrace's code, which a server with `options` runs in place of the checkout."""

    def __init__(self, folder):
        self._folder = folder
        self.options = {"env": {"PYTHONPATH": f"{folder}:{ROOT}"}}
        for package in ("gateway", "engine_worker", "shared"):
            shutil.copytree(ROOT / package, folder / package)

    def install(self, file, old, new):
        text = (self._folder / file).read_text()
        assert old in text
        (self._folder / file).write_text(text.replace(old, new))
