"""Decides which waiting job goes to which replica, and with what priority."""

from collections.abc import Callable
from enum import Enum, auto

from gateway.quota import KeyCount
from gateway.scheduler.conversations import Conversations
from gateway.scheduler.fair_queue import FairQueue
from gateway.scheduler.job import Job, JobState
from gateway.scheduler.quarantine import Quarantine
from gateway.scheduler.replica import Replica, best_match, idlest
from gateway.scheduler.shared_prefixes import SharedPrefixes, may_share
from gateway.scheduler.states import JobTable
from shared.errors import ErrorCode, Failure
from shared.priority import Priority

# However many interactive jobs there are, overdue bulk work gets one slot in this many.
SLOTS_PER_OVERDUE = 16
# An interactive job and a bulk job that have waited this long are no longer held back for memory.
MEMORY_WAIT_SECONDS = (20, 120)

WEIGHTS_CHANGED = Failure(
    ErrorCode.WEIGHTS_CHANGED,
    "The answer was interrupted, and the model that began it has since been replaced.",
)


class DispatchMode(Enum):
    OPEN = auto()
    DRAINING = auto()  # only requests that have begun may run
    HELD = auto()  # none may


class Router:
    def __init__(
        self,
        jobs: JobTable,
        replicas: dict[int, Replica],
        quarantine: Quarantine,
        fail: Callable[[Job, Failure], None],
        clock: Callable[[], float],
        *,
        by_prefix: bool,
        tenants: KeyCount,
    ) -> None:
        self.mode = DispatchMode.OPEN
        self.conversations = Conversations()
        self._jobs = jobs
        self._shared = SharedPrefixes(jobs)
        self._replicas = replicas
        self._quarantine = quarantine
        self._fail = fail
        self._clock = clock
        self._by_prefix = by_prefix
        self._tenants = tenants

    def add(self, job: Job) -> None:
        priority = Priority.BULK if job.tenant_usage.is_bulk else Priority.INTERACTIVE
        is_draining = self.mode is DispatchMode.DRAINING and job.source.progress.may_finish
        self._jobs.wait(job, priority, first=is_draining)

    def route(self) -> None:
        """Unless the flow is open, prompts are still prepared, and so accepted or refused."""
        quarantine, is_open = self._quarantine, self.mode is DispatchMode.OPEN
        if is_open and (quarantine.suspects or quarantine.replica):
            self._run_suspects()
        self._shared.release()
        if usable := self._usable():
            for queue in () if self.mode is DispatchMode.HELD else self._jobs.queues:
                if len(queue):
                    self._start_from(queue, usable)
            unprepared = self._jobs.waiting[JobState.UNPREPARED]
            while unprepared:
                self._prepare(next(iter(unprepared.values())), usable)
        if is_open and quarantine.suspects and not quarantine.replica:
            self._run_suspects()

    def age(self) -> None:
        """End the holds, and the waits for memory, that have had their time."""
        self.conversations.expire(self._clock())
        for queue in self._jobs.queues:
            for job in list(filter(self._has_waited_enough, queue.deferred.values())):
                queue.set_deferred(job, False)
        self._jobs.reconsider()

    def promote_bulk(self) -> None:
        """Put a few bulk jobs before all interactive ones. Those inside a worker come first."""
        usable, queue = self._usable(), self._jobs.bulk
        wanted = sum(
            max(1, r.slots // SLOTS_PER_OVERDUE) - r.running_by_priority[Priority.OVERDUE]
            for r in usable
        )
        held = [j for r in usable for j in r.running.values() if j.priority.is_bulk and j.prepared]
        queue.reconsider()
        for _ in range(min(wanted - len(held), len(queue))):
            self._jobs.wait(queue.take_turn(), Priority.OVERDUE, first=True)
        for job in (held := held[: max(0, wanted)]):
            job.abort()
        self._jobs.wait_first(held, Priority.OVERDUE)

    def keep_overdue_slots(self) -> None:
        """While interactive jobs fill the engine, bulk work keeps the slots that it was given."""
        waiting = len(self._jobs.interactive)
        if all(replica.room(Priority.INTERACTIVE) <= waiting for replica in self._usable()):
            self.promote_bulk()

    def promote_idle_keys(self) -> None:
        """A key that was past its share when its request came must not wait for a free slot."""
        usable = self._usable() if self.mode is DispatchMode.OPEN and self._tenants() > 1 else []
        priorities = Priority.EXPRESS, Priority.EXPRESS_BULK
        for queue, priority in zip(self._jobs.queues, priorities, strict=True):
            job = queue.next_unstarted()
            if not job or job.tenant_usage.running:
                continue
            if replica := self._with_room(self._with_memory(usable, job), job, priority):
                queue.note_direct_start(job.tenant_usage)
                self._send(job, replica, priority)

    def _start_from(self, queue: FairQueue, usable: list[Replica]) -> None:
        while (self.mode is DispatchMode.OPEN or queue.has_interrupted) and (job := queue.peek()):
            if not (with_slots := [r for r in usable if r.room(job.priority) > 0]):
                return
            if is_row := may_share(job) and not queue.has_interrupted:
                replica = self._for_row(job, usable, with_slots)
            else:
                able = with_slots if queue.has_interrupted else self._with_memory(with_slots, job)
                replica = self._with_room(able, job, job.priority)
            if replica:
                if not (is_row and self._shared.hold(job, replica)):
                    self._send(queue.take_turn(), replica, job.priority)
            elif job.id in queue.deferred:
                queue.skip_tenant()
            else:
                self.conversations.release(job)
                queue.set_deferred(job, True)

    def _for_row(
        self, job: Job, usable: list[Replica], with_slots: list[Replica]
    ) -> Replica | None:
        """A row goes to its prefix even if no slot is free there, as it would wait here too."""
        homes = self._shared.homes(job, usable) if self._follows_prefixes else []
        able = self._with_memory(homes or with_slots, job)
        able = [replica for replica in able if self._shared.has_room_to_prefill(job, replica)]
        return next(iter(able), None) if homes else self._with_room(able, job, job.priority)

    def _with_memory(self, replicas: list[Replica], job: Job) -> list[Replica]:
        able = [replica for replica in replicas if replica.memory.admits(job)]
        if job.previous_turn is not None:
            able = [replica for replica in able if job.previous_turn in replica.memory] or able
        return able or (replicas if self._has_waited_enough(job) else [])

    def _has_waited_enough(self, job: Job) -> bool:
        return self._clock() - job.stats.arrived_at >= MEMORY_WAIT_SECONDS[job.tenant_usage.is_bulk]

    def _run_suspects(self) -> None:
        for job, replica in self._quarantine.next_runs():
            self._send(job, replica, job.priority)

    def _usable(self) -> list[Replica]:
        reserved = self._quarantine.replica
        return [r for r in self._replicas.values() if r.takes_jobs and r is not reserved]

    def _with_room(self, usable: list[Replica], job: Job, priority: Priority) -> Replica | None:
        if not usable or (replica := idlest(usable, priority)).room(priority) <= 0:
            return None
        adapter = job.source.sampling.adapter_key if len(usable) > 1 else None
        if not self._follows_prefixes:
            return best_match(usable, adapter, [], None, priority) if adapter else replica
        return best_match(usable, adapter, job.source.prefix_hashes, job.source.session, priority)

    @property
    def _follows_prefixes(self) -> bool:
        return self._by_prefix and len(self._replicas) > 1

    def _prepare(self, job: Job, usable: list[Replica]) -> None:
        """A prompt is prepared at once, however full the engine is. With room, it also starts."""
        usage, priority, replica = job.tenant_usage, job.priority, None
        queue = self._jobs.queues[usage.is_bulk]
        may_start = not (job.source.prepare_only or may_share(job))  # a row goes by its tokens
        if self.mode is DispatchMode.OPEN and may_start and queue.is_next(usage):
            if not usage.running and self._tenants() > 1:
                priority = Priority.EXPRESS_BULK if usage.is_bulk else Priority.EXPRESS
            # If one lacks memory, the choice waits until the prompt's tokens are known.
            fits_anywhere = len(self._with_memory(usable, job)) == len(usable)
            if fits_anywhere and (replica := self._with_room(usable, job, priority)):
                queue.note_direct_start(usage)
        self._send(job, replica or idlest(usable, priority), priority, run=replica is not None)

    def _send(self, job: Job, replica: Replica, priority: Priority, run: bool = True) -> None:
        if self._quarantine.intercepts(job, replica):
            return
        if job.is_bound_to_weights and job.weights_epoch != replica.weights_epoch:
            same = [r for r in self._replicas.values() if r.has_weights(job.weights_epoch)]
            if not same:
                self._fail(job, WEIGHTS_CHANGED)
                return
            # The quarantine replica takes it only if no other has its weights.
            replica = idlest(
                [r for r in same if r is not self._quarantine.replica] or same, priority
            )
        run = run and (job.prepared is not None or not job.source.prepare_only)
        if run and not job.attempt:
            job.stats.started_at = self._clock()
            job.tenant_usage.charge(job.prompt_length)
        if run:
            self.conversations.release(job)
        if run and len(self._replicas) > 1:
            prefix_hashes = job.source.prefix_hashes if self._by_prefix else []
            part = replica.prefixes.uncached_part(prefix_hashes)
            replica.prefills[job.id] = part * job.expected_prompt_tokens
            replica.prefixes.remember(prefix_hashes, job.source.session)
        self._jobs.send(job, replica, priority, run)
        if run and may_share(job):
            self._shared.note_start(job, replica)
