"""Times the queue's own work, with no sockets or engine, at a short and a long backlog."""

import gc
import random
import time

from bench.report.report import Table
from gateway.config.schema import QueueConfig
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.job import Job, PromptSource
from gateway.scheduler.replica import Replica
from gateway.scheduler.tenant import QueueContext, Tenant
from shared.capabilities import Capabilities
from shared.outputs import Finish, Output
from shared.prompts import TokenPrompt
from shared.sampling import NEUTRAL
from shared.wire import Load, PreparedRequest, PrepareResult, PrepareResults, Step

TENANTS = 100
REPEATS = 20_000
DEEDS = ("Join", "Cancel", "Finish one, start the next")
_PLAN = PreparedRequest([1] * 100, NEUTRAL, 1)
_ENGINE = Capabilities(
    engine="none",
    model="none",
    options=frozenset(),
    max_model_len=1000,
    max_num_seqs=16,
    vocab_size=2,
    eos_token_ids=frozenset(),
)


def measure_queue_cost() -> Table:
    rows = []
    for depth in (1000, 100_000):
        costs = [f"{seconds * 1e6:.1f} µs" for seconds in _Queue(depth).time()]
        rows.append({"Waiting": f"{depth:,}", **dict(zip(DEEDS, costs, strict=True))})
    return Table("The queue's own work", rows, labels=0)


class _Queue:
    def __init__(self, depth: int) -> None:
        self._random = random.Random(0)
        self._tenants = [Tenant(str(number)) for number in range(TENANTS)]
        self._dispatcher = Dispatcher(QueueConfig(10**9, 10**12), tenants=lambda: TENANTS)
        self._replica = Replica(_ENGINE.max_num_seqs, "", lambda command: None)
        self._dispatcher.on_hello(0, self._replica, _ENGINE)
        for _ in range(depth):
            self._join()

    def time(self) -> list[float]:
        """The depth holds steady. Keys, classes and priorities are drawn by chance."""
        joining = cancelling = finishing = 0.0
        gc.collect()
        for _ in range(REPEATS):
            started = time.perf_counter()
            self._join()
            job = self._join()
            joined = time.perf_counter()
            self._dispatcher.cancel([job])
            cancelled = time.perf_counter()
            self._finish_one()
            joining += (joined - started) / 2
            cancelling += cancelled - joined
            finishing += time.perf_counter() - cancelled
        return [seconds / REPEATS for seconds in (joining, cancelling, finishing)]

    def _join(self) -> Job:
        draw = self._random
        queue_context = QueueContext(
            draw.choice(self._tenants), draw.random() < 0.5, draw.randrange(100)
        )
        job = Job(PromptSource(queue_context, TokenPrompt(_PLAN.prompt_ids)), lambda event: None)
        self._dispatcher.admit(queue_context, 1)
        self._dispatcher.submit([job])
        self._dispatcher.on_prepared(PrepareResults(0, [PrepareResult(job.id, _PLAN)]))
        return job

    def _finish_one(self) -> None:
        job = next(iter(self._replica.running.values()))
        output = Output(job.id, job.attempt, [1], "", Finish("length"))
        self._dispatcher.on_step(Step(0, [output], Load(0, 0.0), len(self._replica.aborting)))
