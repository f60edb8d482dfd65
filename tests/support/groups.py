"""A plugin that runs the tests of one engine together, and stops that engine after them."""

import itertools

import pytest

SHARED_SERVERS = ("smollm", "server", "scripted")

_started = []


def _group(item):
    return item.get_closest_marker("xdist_group").args


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share an engine go to one of pytest's processes, so that it starts only once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            shared = [name for name in SHARED_SERVERS if name in item.fixturenames]
            engine = item.callspec.params.get("engine", "") if hasattr(item, "callspec") else ""
            owner = shared[0] if shared else f"{item.path.parent.name}/{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(f"{owner}:{engine}"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    """Long groups start early, each beside one that mostly waits, and short ones fill the end."""
    groups = {}
    for item in session.items:
        groups.setdefault(_group(item), []).append(item)
    long, short = [], []
    for group in groups.values():
        needs = {name for item in group for name in item.fixturenames}
        (long if needs & {"engine", "cpu_vllm", "vllm_v2"} else short).append(group)
    in_turn = itertools.zip_longest(long, short, fillvalue=[])
    session.items[:] = [item for pair in in_turn for group in pair for item in group]


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname in SHARED_SERVERS and fixturedef.scope == "session":
        _started.append((fixturedef, request))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle engine still holds gigabytes, which the next group needs."""
    while _started and nextitem and _group(nextitem) != _group(item):
        fixturedef, request = _started.pop()
        fixturedef.finish(request)
