"""Network namespaces, for tests that cut links or start programs that listen everywhere."""

import contextlib
import os
import subprocess
import sys
import tempfile

import pytest

from tests.support.server import ROOT

_INSIDE = "HEADRACE_TEST_HAS_OWN_NETWORK"
_UNSHARE = ["unshare", "--map-root-user", "--net"]


def run_in_namespace(test):
    """True once another pytest has passed it there. None if this is that one."""
    if os.environ.get(_INSIDE):
        ip("link set lo up")
        return None
    probe = [*_UNSHARE, "ip", "link", "add", "type", "veth"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this kernel allows no network namespaces")
    name = test.nodeid.partition("@")[0]  # pytest-xdist adds its group
    command = [*_UNSHARE, sys.executable, "-m", "pytest", "-n0", "-p", "no:cacheprovider", name]
    environment = os.environ | {_INSIDE: "1", "PYTEST_ADDOPTS": ""}
    with tempfile.TemporaryDirectory() as folder:  # or it would tidy up after other runs
        command.append(f"--basetemp={folder}")
        inner = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert "1 passed" in inner.stdout, inner.stdout + inner.stderr
    return True


def ip(words, *prefix):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


class Machine:
    """Another namespace, with a cable to this one."""

    def __init__(self, number, holder):
        self.enter = ["nsenter", "--net", "--target", str(holder.pid)]
        self.gateway, self._cable = f"10.77.{number}.1", f"cable{number}"
        ip(f"link add {self._cable} type veth peer name eth0 netns {holder.pid}")
        ip(f"address add {self.gateway}/24 dev {self._cable}")
        ip(f"address add 10.77.{number}.2/24 dev eth0", *self.enter)
        ip("link set eth0 up", *self.enter)
        self.plug_in()

    def plug_in(self):
        ip(f"link set {self._cable} up")

    def unplug(self):
        ip(f"link set {self._cable} down")


@contextlib.contextmanager
def machine(number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes) as holder:
        holder.stdout.readline()
        yield Machine(number, holder)
