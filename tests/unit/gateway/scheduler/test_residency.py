"""Which models are loaded, under any order of work, loads and unloads."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gateway.scheduler.residency import Demand, ModelView, Residency, Stage, fit_together

TICK = 0.25
ALONE = {"models": 1}


@dataclass
class Model:
    shares: dict
    load_seconds: float = 2
    drain_seconds: float = 0  # that its interactive jobs take to finish
    idle_timeout: float | None = None
    demand: Demand = Demand.NONE
    stage: Stage = Stage.UNLOADED
    due: float = 0
    served_seconds: float = 0
    loads: int = 0


class Machine:
    def __init__(self, *models):
        self.models, self.now, self.residency = models, 0, Residency()

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.tick()

    def tick(self):
        self.now += TICK
        for model in self.models:
            model.served_seconds += TICK * (model.stage is Stage.LOADED and bool(model.demand))
            if self.now >= model.due:
                after = {Stage.LOADING: Stage.LOADED, Stage.UNLOADING: Stage.UNLOADED}
                model.stage = after.get(model.stage, model.stage)
        views = [ModelView(m.stage, m.demand, m.shares, m.idle_timeout) for m in self.models]
        moves = self.residency.decide(dict(enumerate(views)), self.now)
        for model in map(self.models.__getitem__, moves.unloads):
            assert model.stage in (Stage.LOADING, Stage.LOADED)
            has_streams = (model.stage, model.demand) == (Stage.LOADED, Demand.INTERACTIVE)
            model.stage, model.due = Stage.UNLOADING, self.now + has_streams * model.drain_seconds
        for model in map(self.models.__getitem__, moves.loads):
            assert (model.stage, bool(model.demand)) == (Stage.UNLOADED, True)
            model.stage, model.due = Stage.LOADING, self.now + model.load_seconds
            model.loads += 1
        assert fit_together(m.shares for m in self.models if m.stage is not Stage.UNLOADED)

    def seconds_until_loaded(self, model, most=1000):
        started = self.now
        while model.stage is not Stage.LOADED:
            assert self.now - started < most
            self.tick()
        return self.now - started


SHARES = st.dictionaries(st.sampled_from("xy"), st.sampled_from([0.3, 0.5, 1]), min_size=1)
MODELS = st.builds(
    Model, SHARES, st.sampled_from([0.5, 3]), st.sampled_from([0, 2]), st.sampled_from([None, 3])
)


class ResidencyMachine(RuleBasedStateMachine):
    @initialize(models=st.lists(MODELS, min_size=2, max_size=4))
    def start(self, models):
        self.machine, self.served_at = Machine(*models), [0] * len(models)

    @rule(pick=st.integers(0, 11), demand=st.sampled_from(Demand))
    def work_comes_or_goes(self, pick, demand):
        self.machine.models[pick % len(self.served_at)].demand = demand

    @rule(seconds=st.sampled_from([0.25, 1, 5, 70]))
    def time_passes(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.machine.tick()
            for place, model in enumerate(self.machine.models):
                if model.stage is Stage.LOADED or not model.demand:
                    self.served_at[place] = self.machine.now

    @invariant()
    def no_model_starves(self):
        """It is overdue after 60 s, and then waits for at most one turn of each other model."""
        assert self.machine.now - min(self.served_at) <= 60 + 4 * (3 + 12 + 2 + 1)

    def teardown(self):
        models = getattr(self, "machine", Machine()).models
        for model in models:
            model.demand = Demand.NONE
        if models:
            self.machine.run(10)
        assert all(model.stage is Stage.UNLOADED for model in models if model.idle_timeout)


TestResidency = ResidencyMachine.TestCase
TestResidency.settings = settings(max_examples=100, stateful_step_count=30)


def test_busy_models_take_equal_turns_that_pay_for_their_loads():
    for demand in (Demand.BULK, Demand.INTERACTIVE):
        machine = Machine(*(Model(ALONE, demand=demand) for _ in range(3)))
        machine.run(600)
        served = [model.served_seconds for model in machine.models]
        assert sum(served) >= 0.75 * 600
        assert max(served) - min(served) <= 10


def test_bulk_work_gives_way_at_once_and_comes_back_when_the_chat_has_ended():
    machine = Machine(bulk := Model(ALONE, demand=Demand.BULK), chat := Model(ALONE))
    machine.seconds_until_loaded(bulk)
    chat.demand = Demand.INTERACTIVE
    assert machine.seconds_until_loaded(chat) == chat.load_seconds + 2 * TICK
    chat.demand = Demand.NONE
    assert machine.seconds_until_loaded(bulk) <= chat.load_seconds + bulk.load_seconds + 3 * TICK


def test_bulk_work_gets_whole_turns_beside_chats_that_never_end():
    chat = Model(ALONE, demand=Demand.INTERACTIVE)
    Machine(bulk := Model(ALONE, demand=Demand.BULK), chat).run(600)
    assert bulk.served_seconds >= 7 * 8
    assert chat.served_seconds >= 0.75 * 600


def test_a_short_gap_between_requests_does_not_lose_a_model_its_turn():
    machine = Machine(first := Model(ALONE), second := Model(ALONE))
    for number in range(200):
        first.demand = second.demand = Demand.INTERACTIVE
        for model in (m for m in machine.models if m.stage is Stage.LOADED and number % 2):
            model.demand = Demand.NONE
        machine.run(0.5)
    assert first.loads + second.loads <= 11


def test_the_least_recently_used_idle_model_goes_and_no_other():
    models = [Model({"gpu": 0.3}) for _ in range(4)]
    machine = Machine(*models)
    for place in (0, 1, 2, 0, 3):
        models[place].demand = Demand.INTERACTIVE
        machine.run(5)
        models[place].demand = Demand.NONE
        machine.run(5)
    assert [model.stage is Stage.LOADED for model in models] == [True, False, True, True]
