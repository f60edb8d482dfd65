"""Decides which models are loaded, when they are idle or do not all fit. It does no I/O."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

# Against work of its own class, a model stays loaded for this many times as long as it took to
# load. Four fifths of the time then go to serving.
TURN_PER_LOAD = 4
SHORTEST_TURN_SECONDS = 1
LONGEST_TURN_SECONDS = 300  # a first load may have included a download
# Bulk work that has had no whole turn for this long gets one, as if it were interactive.
OVERDUE_SECONDS = 60
OVERDUE_TURNS = 4
# A shorter gap between two requests does not make a model idle.
GAP_SECONDS = 1
_WHOLE = 1.000001  # shares such as 0.1 do not add up exactly

Shares = Mapping[str, float]  # of each limited thing, such as a GPU, from 0 to 1


class Demand(IntEnum):
    NONE = 0
    BULK = 1
    INTERACTIVE = 2


class Stage(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()  # it finishes its interactive jobs, and starts none


class ModelView(NamedTuple):
    stage: Stage
    demand: Demand
    shares: Shares
    idle_timeout: float | None = None


class Moves(NamedTuple, Generic[K]):
    loads: list[K]
    unloads: dict[K, K | None]  # with the model that needs the room, if one does
    idle: list[K]  # those of them that have passed their timeout


@dataclass(eq=False)
class _Model:
    view: ModelView
    since: float  # it has been at this stage
    used_at: float
    interactive_at: float = -math.inf
    load_seconds: float = 0
    waiting_since: float | None = None
    unpaid_since: float | None = None  # it has had work, and no whole turn

    @property
    def turn_seconds(self) -> float:
        turn = TURN_PER_LOAD * self.load_seconds
        return min(max(turn, SHORTEST_TURN_SECONDS), LONGEST_TURN_SECONDS)

    def note(self, view: ModelView, now: float) -> None:
        before, self.view = self.view, view
        if view.stage is not before.stage:
            if (before.stage, view.stage) == (Stage.LOADING, Stage.LOADED):
                self.load_seconds, self.used_at = now - self.since, now
            self.since = now
        if demand := max(before.demand, view.demand):
            self.used_at = now
        if demand is Demand.INTERACTIVE:
            self.interactive_at = now
        is_waiting = bool(view.demand) and view.stage is Stage.UNLOADED
        self.waiting_since = _since(self.waiting_since, now, is_waiting)
        is_unpaid = bool(view.demand) and not self.has_had_its_turn(now)
        self.unpaid_since = _since(self.unpaid_since, now, is_unpaid)

    def has_had_its_turn(self, now: float) -> bool:
        return self.view.stage is Stage.LOADED and now - self.since >= self.turn_seconds

    def claim(self, now: float, gap_seconds: float = 0) -> Demand:
        """Work that ended within `gap_seconds` still counts."""
        patience = max(OVERDUE_SECONDS, OVERDUE_TURNS * self.turn_seconds)
        is_overdue = self.unpaid_since is not None and now - self.unpaid_since >= patience
        if is_overdue or now - self.interactive_at < gap_seconds:
            return Demand.INTERACTIVE
        return max(self.view.demand, Demand(now - self.used_at < gap_seconds))

    def claim_against(self, rival: Demand, now: float) -> Demand:
        """Bulk work can wait to see whether a chat goes on, for as long as a swap would take."""
        longer = self.turn_seconds / TURN_PER_LOAD if rival is Demand.BULK else 0
        return self.claim(now, max(GAP_SECONDS, longer))

    def yields_to(self, rival: Demand, now: float) -> bool:
        own = self.claim_against(rival, now)
        return own < rival or (own == rival and self.has_had_its_turn(now))


class Residency(Generic[K]):
    def __init__(self) -> None:
        self._models: dict[K, _Model] = {}

    def decide(self, views: Mapping[K, ModelView], now: float) -> Moves[K]:
        """The caller must begin each move before it asks again."""
        self._models = models = {
            key: self._models.get(key) or _Model(view, now, now) for key, view in views.items()
        }
        for key, view in views.items():
            models[key].note(view, now)
        idle = [key for key, model in models.items() if _is_idle(model, now)]
        moves = Moves[K]([], dict.fromkeys(idle), idle)
        present = [key for key, view in views.items() if view.stage is not Stage.UNLOADED]
        staying = [k for k in present if views[k].stage is not Stage.UNLOADING]
        staying = [key for key in staying if key not in moves.unloads]

        def make_room(waiter: K | None, claim: Demand, needed: Iterable[str]) -> None:
            for victim in self._victims(staying, claim, set(needed), now):
                staying.remove(victim)
                moves.unloads[victim] = waiter

        # A reload may have left less room than is in use.
        make_room(None, Demand.INTERACTIVE, _overfull(views[key].shares for key in staying))
        waiting = [key for key, model in models.items() if model.waiting_since is not None]
        for key in sorted(waiting, key=lambda k: (-models[k].claim(now), models[k].waiting_since)):
            # Even if it must wait, it holds its place, so that no smaller model passes it for ever.
            present.append(key)
            staying.append(key)
            if _overfull(views[other].shares for other in present).isdisjoint(views[key].shares):
                moves.loads.append(key)
            else:
                make_room(key, models[key].claim(now), views[key].shares)
        return moves

    def _victims(self, staying: list[K], claim: Demand, needed: set[str], now: float) -> list[K]:
        """None, unless together they make enough room."""
        models = self._models

        def lacking(victims: list[K]) -> set[str]:
            return needed & _overfull(models[k].view.shares for k in staying if k not in victims)

        willing = [
            key
            for key in staying
            if models[key].view.stage is not Stage.UNLOADED and models[key].yields_to(claim, now)
        ]
        willing.sort(key=lambda key: (models[key].claim_against(claim, now), models[key].used_at))
        victims: list[K] = []
        for key in willing:
            if not lacking(victims).isdisjoint(models[key].view.shares):
                victims.append(key)
        if lacking(victims):
            return []
        for key in victims[::-1]:  # a large one may have made a small one's room needless
            if not lacking(fewer := [other for other in victims if other != key]):
                victims = fewer
        return victims


def fit_together(models: Iterable[Shares]) -> bool:
    return not _overfull(models)


def _overfull(models: Iterable[Shares]) -> set[str]:
    used = Counter[str]()
    for shares in models:
        used.update(shares)
    return {name for name, share in used.items() if share > _WHOLE}


def _is_idle(model: _Model, now: float) -> bool:
    timeout = model.view.idle_timeout
    return model.view.stage is Stage.LOADED and now - model.used_at >= (timeout or math.inf)


def _since(start: float | None, now: float, holds: bool) -> float | None:
    return (now if start is None else start) if holds else None
