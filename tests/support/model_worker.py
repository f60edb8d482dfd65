"""A worker as the dispatcher sees it, with no process. The test decides when each part acts."""

import time
from collections import deque

from msgspec.structs import replace

from engine_worker.stepping.sequence import Sequence
from engine_worker.stepping.slots import SlotAllocator
from gateway.config.schema import QueueConfig
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.replica import Replica
from gateway.scheduler.tenant import QueueContext, Tenant
from shared.capabilities import Capabilities
from shared.outputs import Finish, Output
from shared.sampling import OPTIONS
from shared.wire import (
    Abort,
    Load,
    Prepare,
    PreparedRequest,
    PrepareResult,
    PrepareResults,
    Run,
    Step,
)

# The first token of a poison prompt.
CRASHES_IN_PREPARE = 90
CRASHES_IN_STEP = 91
CRASHES_AT_TOKEN_40 = 92
CRASHES_20_TOKENS_AFTER_EACH_START = 93

ENGINE = Capabilities(
    engine="test",
    model="m",
    options=OPTIONS,
    max_model_len=999,
    max_num_seqs=1,
    vocab_size=999,
    eos_token_ids=frozenset(),
)


def tenant_with(name="a", clock=time.monotonic, **limits):
    (tenant := Tenant(name, clock=clock)).set_limits(**limits)
    return tenant


QUEUE_CONTEXT = QueueContext(Tenant("anyone"))


def new_dispatcher(
    max_jobs=1000, max_tokens=10**9, resume_timeout=600, tenants=1, clock=time.monotonic, **config
):
    config = QueueConfig(max_jobs, max_tokens, resume_timeout, **config)
    return Dispatcher(config, lambda: tenants, clock=clock)


def answer(ids, length, epoch=0):
    ids = list(ids)
    for _ in range(length):
        ids.append(hash((epoch, *ids)) % 999)
    return ids[len(ids) - length :]


class ModelWorker:
    """A crash is a `ChildProcessError`."""

    def __init__(self, dispatcher, worker, slots, epoch=0, kv_tokens=0):
        self.id = worker
        self.slots, self.sequences = SlotAllocator(slots), {}  # the second: those that have a slot
        self._dispatcher, self._epoch = dispatcher, epoch
        self._commands, self._results, self._steps, self._aborts = deque(), [], [], 0
        self.replica = Replica(
            slots, str(epoch), self._receive, max_adapters=1, kv_tokens=kv_tokens
        )
        dispatcher.on_hello(worker, self.replica, ENGINE)

    def _receive(self, command):
        if isinstance(command, Run):  # as the wire would, copy what the front goes on changing
            command = replace(command, delivered_ids=[*command.delivered_ids])
        self._commands.append(command)

    def take(self):
        while self._commands:
            command = self._commands.popleft()
            if isinstance(command, Prepare):
                if command.prompt.ids[0] == CRASHES_IN_PREPARE:
                    raise ChildProcessError
                prepared = PreparedRequest(
                    command.prompt.ids, command.sampling, command.sampling.max_tokens
                )
                self._results.append(PrepareResult(command.job, prepared))
                job, attempt = command.job, command.attempt
                command = attempt and Run(job, attempt, prepared, [], command.priority)
            if command:
                self._forget(command.job)
            if isinstance(command, Abort):
                self._aborts += 1
            elif command:
                staged = command, len(command.delivered_ids)
                self.slots.join(Sequence(command.job, command.priority, staged))

    def _forget(self, job):
        self.slots.leave(job)
        self.sequences.pop(job, None)

    def step(self):
        preempted, started = self.slots.rearrange(keeps_spare=False)
        runs = [self.sequences.pop(each.seq_id)[0] for each in preempted]
        outputs = [Output(run.job, run.attempt, [], "", is_preempted=True) for run in runs]
        self.sequences.update({each.seq_id: each.staged for each in started})
        for run, resumed_at in list(self.sequences.values()):
            prompt, made = run.prepared.prompt_ids, run.delivered_ids
            crashes_at = {
                CRASHES_IN_STEP: 0,
                CRASHES_AT_TOKEN_40: 40,
                CRASHES_20_TOKENS_AFTER_EACH_START: resumed_at + 20,
            }
            if len(made) == crashes_at.get(prompt[0]):
                raise ChildProcessError
            made += answer(prompt + made, 1, self._epoch)
            finish = Finish("length") if len(made) == run.prepared.max_tokens else None
            outputs.append(Output(run.job, run.attempt, made[-1:], "", finish))
            if finish:
                self._forget(run.job)
        self._steps.append(Step(self.id, outputs, Load(0, 0.0), self._aborts))
        self._aborts = 0

    def results(self):
        results, self._results = self._results, []
        self._dispatcher.on_prepared(PrepareResults(self.id, results))

    def steps(self):
        while self._steps:
            self._dispatcher.on_step(self._steps.pop(0))

    def turn(self):
        for action in (self.take, self.results, self.step, self.steps):
            action()
