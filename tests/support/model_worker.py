"""A worker as the dispatcher sees it, with no process. The test decides when each part acts."""

from collections import deque

from gateway.queue.replica import Replica
from shared.capabilities import Capabilities
from shared.outputs import Finish, Output
from shared.sampling import OPTIONS
from shared.wire import Abort, Load, Plan, Prepare, Prepared, Run, Step, Verdict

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


def answer(ids, length, epoch=0):
    ids = list(ids)
    for _ in range(length):
        ids.append(hash((epoch, *ids)) % 999)
    return ids[len(ids) - length :]


class ModelWorker:
    """A crash is a `ChildProcessError`."""

    def __init__(self, dispatcher, worker, slots, epoch=0):
        self.id = worker
        self.sequences = {}
        self._dispatcher, self._slots, self._epoch = dispatcher, slots, epoch
        self._commands, self._verdicts, self._steps, self._aborts = deque(), [], [], 0
        self.replica = Replica(slots, str(epoch), self._receive)
        dispatcher.on_hello(worker, self.replica, ENGINE)

    def _receive(self, command):
        if isinstance(command, Run):  # as the wire would, copy what the front goes on changing
            command = Run(command.job, command.attempt, command.plan, [*command.delivered_ids])
        self._commands.append(command)

    def take(self):
        while self._commands:
            command = self._commands.popleft()
            if isinstance(command, Prepare):
                if command.prompt.ids[0] == CRASHES_IN_PREPARE:
                    raise ChildProcessError
                plan = Plan(command.prompt.ids, command.sampling, command.sampling.max_tokens)
                self._verdicts.append(Verdict(command.job, plan))
                command = command.attempt and Run(command.job, command.attempt, plan)
            if isinstance(command, Abort):
                self.sequences.pop(command.job, None)
                self._aborts += 1
            elif command:
                self.sequences[command.job] = command, len(command.delivered_ids)

    def step(self):
        outputs = []
        for run, resumed_at in list(self.sequences.values())[: self._slots]:
            prompt, made = run.plan.prompt_ids, run.delivered_ids
            crashes_at = {
                CRASHES_IN_STEP: 0,
                CRASHES_AT_TOKEN_40: 40,
                CRASHES_20_TOKENS_AFTER_EACH_START: resumed_at + 20,
            }
            if len(made) == crashes_at.get(prompt[0]):
                raise ChildProcessError
            made += answer(prompt + made, 1, self._epoch)
            finish = Finish("length") if len(made) == run.plan.max_tokens else None
            outputs.append(Output(run.job, run.attempt, made[-1:], "", finish))
            if finish:
                del self.sequences[run.job]
        self._steps.append(Step(self.id, outputs, Load(0, 0.0), self._aborts))
        self._aborts = 0

    def verdicts(self):
        verdicts, self._verdicts = self._verdicts, []
        self._dispatcher.on_prepared(Prepared(self.id, verdicts))

    def steps(self):
        while self._steps:
            self._dispatcher.on_step(self._steps.pop(0))
