"""A server or the bare engine, started and ready to be measured."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import psutil

from bench.compare.servers import Launcher
from bench.compare.setup import Setup
from bench.errors import BenchError
from bench.load.run import run_load
from bench.load.script import write_script
from bench.load.summary import NO_GOAL, LoadRun, summarize
from bench.load.target import Target
from bench.load.workloads import Workload
from bench.servers import started
from bench.usage import ProcessUsage, UsageWatch


@dataclass(frozen=True)
class Measurement:
    run: LoadRun
    processes: list[ProcessUsage]


Measure = Callable[[Workload, int], Measurement]  # the number is a seed


@dataclass(frozen=True)
class Contender:
    label: str
    start: Callable[[], contextlib.AbstractContextManager[Measure]]


def server(launcher: Launcher, setup: Setup, processes: int) -> Contender:
    @contextlib.contextmanager
    def start() -> Iterator[Measure]:
        with launcher.start(setup) as live:
            yield partial(measure, Target(live.url, setup.model), live.root, processes)

    return Contender(launcher.label, start)


def measure(
    target: Target, root: psutil.Process, processes: int, workload: Workload, seed: int
) -> Measurement:
    watch = UsageWatch(root)
    run = run_load(target, workload, seed, processes, look=watch.look)
    return Measurement(run, watch.look())


def bare_engine(setup: Setup, workloads: list[Workload]) -> Contender:
    for one in workloads:
        if (
            one.route != "chat"
            or one.rate
            or one.replay
            or one.chats_beside
            or (one.turns or 1) > 1
        ):
            raise BenchError("the bare engine runs only one-turn chats, in a closed loop")
    return Contender("bare engine", partial(_start_bare_engine, setup))


@contextlib.contextmanager
def _start_bare_engine(setup: Setup) -> Iterator[Measure]:
    link, its_end = multiprocessing.Pipe()

    def measure_bare(workload: Workload, seed: int) -> Measurement:
        script = write_script(workload, setup.model, seed)
        link.send((workload.name, [c.turns[0] for c in script], workload.concurrency))
        link.recv()
        watch = UsageWatch(psutil.Process(process.pid))
        link.send("go")
        return Measurement(
            summarize(workload, setup.model, seed, [link.recv()], NO_GOAL), watch.look()
        )

    command = ["python", "-m", "bench.compare.bare_engine", str(its_end.fileno()), setup.model]
    with (
        link,
        started([*command, *setup.flags], setup.bin_dir, setup.environment, its_end.fileno()) as (
            process,
            fatal_error,
        ),
    ):
        its_end.close()
        try:
            link.recv()
            yield measure_bare
        except EOFError:
            raise BenchError(f"the bare engine stopped:\n{fatal_error()}") from None
