"""Replaces the front: from what is on disk at a reload, and with its own config after a crash."""

import asyncio
import contextlib
from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway import log
from gateway.supervisor import changes
from gateway.supervisor.fleet import Fleet
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.front import Front
from gateway.supervisor.fronts import Fronts
from gateway.supervisor.hosts import replace_workers
from gateway.supervisor.messages import Databases, Reload, Reloaded, Wanted
from gateway.supervisor.pool import Plan
from gateway.supervisor.rollout import Rollout
from gateway.telemetry.logs import hide_log_file
from shared.errors import StartError

MAX_DRAINING_FRONTS = 32
MAX_WAITING_RELOADS = 64
MAX_FAILED_STARTS = 10
RETRY_SECONDS = 0.2  # it doubles, up to ten times as long


class Reloader:
    def __init__(
        self,
        fleet: Fleet,
        fronts: Fronts,
        folder: PrivateFolder,
        arguments: list[str],
        databases: Databases,
    ) -> None:
        self.may_roll_back = False  # a model that has no worker left is not given up meanwhile
        self._fleet = fleet
        self._fronts = fronts
        self._folder = folder
        self._start_front = partial(fronts.start, arguments, databases)
        self._wanted: Wanted | None = None  # by the front that serves
        self._started = asyncio.Event()
        self._reloading, self._switching = asyncio.Lock(), asyncio.Lock()
        self._requests: dict[asyncio.Task[dict[str, Any]], Reload] = {}
        self._running: asyncio.Task[Any] | None = None
        self._is_closed = False

    async def start(self) -> None:
        front = await self._start_front({})
        assert front.wanted
        self._fleet.current = plan = await self._fleet.plan(front.wanted.pools)
        self._fleet.start_what_fits()
        front.use(plan, self._folder)
        await self._switch(front, plan)
        self._started.set()

    def close(self) -> None:
        self._is_closed = True
        for task in self._requests:
            task.cancel()

    async def request(self, request: Reload) -> Reloaded:
        """Equal requests that wait for a reload in progress share the next one."""
        waiting = (
            task
            for task, other in self._requests.items()
            if task is not self._running and replace(other, id=request.id) == request
        )
        if (task := next(waiting, None)) is None:
            if self._is_closed or len(self._requests) >= MAX_WAITING_RELOADS:
                return Reloaded(request.id, trouble="the server is shutting down, or is too busy")
            self._requests[task := asyncio.create_task(self._reload(request))] = request
            task.add_done_callback(self._requests.pop)
        await asyncio.wait([task])
        if task.cancelled():
            return Reloaded(request.id, trouble="the server is shutting down")
        try:
            return Reloaded(request.id, task.result())
        except StartError as error:
            return Reloaded(request.id, trouble=str(error))

    async def keep_a_front(self) -> None:
        """Until it is closed. Raises `StartError` if none can start."""
        failed_starts = 0
        while True:
            lost = self._fronts.current
            assert lost
            await asyncio.wait([lost.life], timeout=0.1)
            if self._is_closed:
                return
            if not lost.life.done() or lost is not self._fronts.current:
                continue
            if not failed_starts:
                log.error("Starting another front, as %s", lost.life.result())
            try:
                await self._start_in_place_of(lost)
                failed_starts = 0
            except StartError as error:
                if (failed_starts := failed_starts + 1) == MAX_FAILED_STARTS or self._is_closed:
                    raise
                log.error("The front did not start: %s", error)
                await asyncio.sleep(RETRY_SECONDS * min(10, 2 ** (failed_starts - 1)))

    async def _start_in_place_of(self, lost: Front) -> None:
        """It gets the files as they last were loaded, since an edit may be half done."""
        assert self._wanted
        front = await self._start_front(self._wanted.files)
        assert front.wanted
        async with self._switching:
            if self._fronts.current is not lost:  # a reload has come first
                return front.stop()
            if front.wanted.pools == self._wanted.pools:
                front.use(self._fleet.current, self._folder)
                return await self._switch(front, self._fleet.current)
        async with self._reloading:  # code has been installed that needs other workers
            await self._roll_out(front)
            return None

    async def _reload(self, request: Reload) -> dict[str, Any]:
        await self._started.wait()
        async with self._reloading:
            self._running = asyncio.current_task()
            log.info("Reloading")
            try:
                changed, rollout = await self._replace_front(request.edit)
            except StartError as error:
                log.error("The reload failed: %s", error)
                raise
            log.info("%s", ". ".join(["Reloaded", *changes.sentences(changed)]))
            if request.restarts != []:
                await self._restart(request.restarts, rollout, changed)
            return changed

    async def _replace_front(self, edit: bytes) -> tuple[dict[str, Any], Rollout]:
        before = self._wanted
        assert before
        if len(self._fronts.draining) >= MAX_DRAINING_FRONTS:
            raise StartError(f"{MAX_DRAINING_FRONTS} earlier fronts are still finishing requests")
        front = await self._start_front(before.files if edit else {}, edit)
        assert front.wanted
        try:
            rollout, troubles = await self._roll_out(front)
            if rollout.has_lost_a_model:
                log.error("Going back to the config from before, as %s", troubles[-1])
                with contextlib.suppress(StartError):
                    await self._roll_out(await self._start_front(before.files), is_checked=False)
        finally:
            self.may_roll_back = False
            self._fleet.machine.note_change()
        if troubles:
            config = "the new config" if self._wanted is front.wanted else "the earlier config"
            raise StartError("; ".join([*troubles, f"{config} is in use"]))
        return changes.describe(before, front.wanted, rollout.reasons), rollout

    async def _roll_out(self, front: Front, is_checked: bool = True) -> tuple[Rollout, list[str]]:
        assert front.wanted
        assert self._wanted
        rollout = None
        try:
            if is_checked:
                changes.require_reloadable(self._wanted, front.wanted)
            self._fleet.machine.secret_variables |= front.wanted.secret_variables
            self._fleet.next = plan = await self._fleet.plan(front.wanted.pools)
            rollout = Rollout(self._fleet, plan, self._fronts.draining_pools)
            front.use(plan, self._folder)
            await rollout.before_switch(front.life)
            async with self._switching:
                await front.until(lambda: not front.life.done())
                self.may_roll_back = (
                    bool(rollout.started) and self._running is asyncio.current_task()
                )
                await self._switch(front, plan)
        except StartError:
            front.stop()
            if rollout:
                await rollout.undo()
            raise
        finally:
            self._fleet.next = None
            self._fleet.machine.note_change()
        return rollout, await rollout.after_switch()

    async def _switch(self, front: Front, plan: Plan) -> None:
        assert front.wanted
        if front.wanted.logs_prompts:
            hide_log_file()
        await self._fronts.switch_to(front)
        self._wanted, self._fleet.current = front.wanted, plan
        log.setLevel(front.wanted.log_level.upper())

    async def _restart(
        self, models: list[str] | None, rollout: Rollout, changed: dict[str, Any]
    ) -> None:
        """Workers that the reload has just started are left alone."""
        restarts, by_outcome = [], changed["models"]
        for pool in self._fleet.current.values():
            if not (models is None or pool.name in models):
                continue
            if not (pool.has_served or pool.failure):
                log.warning("Not restarting %s, which is still loading", pool.name)
                continue
            if pool.is_on_standby:  # its next worker is new in any case
                continue
            restarts.append(replace_workers(rollout.untouched(pool)))
            if pool.name in by_outcome["kept"]:
                by_outcome["kept"].remove(pool.name)
                by_outcome["restarted"].append(pool.name)
                by_outcome["reasons"][pool.name] = "a restart was asked for"
        if troubles := "; ".join(filter(None, await asyncio.gather(*restarts))):
            raise StartError(troubles)
        await rollout.until_old_are_gone()
