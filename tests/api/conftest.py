"""Here `echo` and `launch` give servers that run in the test's own process."""

import contextlib

import pytest

from tests.support.in_process import InProcessServer


@pytest.fixture(scope="session")
def echo():
    with InProcessServer("echo") as running:
        yield running


@pytest.fixture
def launch():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(InProcessServer(*args, **options))
