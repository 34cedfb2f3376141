"""The table of a run's states: enforced, fully used, and written to from one module."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from ngnd.core.fleet import ClaimResult
from ngnd.core.task import FileTarget, Retry, Task
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.engine import lifecycle
from ngnd.engine.lifecycle import TRANSITIONS, IllegalTransitionError, Lifecycle
from ngnd.engine.state import RunState
from tests.engine.test_simulation import FaultInjector
from tests.support import SOAK
from tests.support.simulation import Simulation

ENGINE = Path(lifecycle.__file__).parent
ARCHITECTURE = Path(__file__).parents[2] / "man/ngn-architecture.7.md"
JOB = Task(key="job", timing=ManualTrigger(), target=FileTarget(("true",)))
RESULTS = [
    *[ClaimResult("won")] * 5,
    ClaimResult("taken"),
    ClaimResult("wait"),
    ClaimResult("wait", 'lock "a" is held'),
    ClaimResult("skip", "previous run still in progress"),
]


class RandomCoordinator:
    """Gives any answer after any delay, and notes the fires that it has granted."""

    def __init__(self, sim):
        self.sim, self.granted, self.released = sim, set(), set()

    def delay(self, key, scheduled_for):
        return self.sim.random.choice([0, 0, 30])

    def claim(self, requests, done):
        def answer():
            results = [self.sim.random.choice(RESULTS) for _ in requests]
            for request, result in zip(requests, results, strict=True):
                if result.kind == "won":
                    self.granted.add(request.run_id)
            done(results)

        self.sim.later(self.sim.random.choice([1, 20, 900]), answer)

    def release(self, task, run, outcome):
        self.released.add(run.retry_of or run.id)

    def report_skipped(self, task, run):
        pass

    def read_upstream(self, follower, keys, done):
        self.sim.later(self.sim.random.choice([1, 20, 900]), lambda: done(()))


class FleetFaultInjector(FaultInjector):
    """The same faults under a coordinator, which may give any fire to another host."""

    def start(self):
        self.coordinator = self.coordinator or RandomCoordinator(self)
        return super().start()

    def check_start(self, start):
        assert (start.task.key, start.fire, start.attempt) not in self.seen, "a fire ran twice"
        self.seen.add((start.task.key, start.fire, start.attempt))


def run_faults(sim, count=200):
    for _ in range(count):
        sim.act()
    sim.engine.stop(cancel_waiting=True)
    sim.advance(10_000)


def kill_a_recovered_run():
    """Kill a waiting retry after the engine has recovered it, but before the engine starts."""
    sim = Simulation()
    sim.behave = lambda start: (10, False)
    sim.define(replace(JOB, retry=Retry(2, 5000)))
    sim.start().engine.trigger("job")
    sim.advance(1000)
    sim.crash()
    sim.recover()
    sim.engine.kill(key="job", detail="killed from another host")
    sim.engine.start()
    sim.advance(10_000)
    return sim


def test_a_recovered_run_can_be_killed_before_the_engine_starts():
    assert [row.status for row in kill_a_recovered_run().rows()] == ["failure", "skipped"]


def lose_a_supervisor_at_the_tick():
    """The engine starts a job, and only then hears that its supervisor had died."""
    sim = Simulation()
    sim.define(replace(JOB, timing=IntervalTrigger(1000)))
    sim.start().advance(999)
    [job] = sim.jobs.values()
    job.gone = True
    sim.advance(2)
    job.events.prepare_failed(job.run.id)
    sim.advance(500)
    return sim


def test_a_run_whose_supervisor_died_at_the_tick_still_runs_once():
    sim = lose_a_supervisor_at_the_tick()
    assert [row.status for row in sim.rows()] == ["success"] and len(sim.starts) == 1


def test_an_illegal_transition_is_refused_and_changes_nothing():
    sim = Simulation()
    sim.define(JOB)
    sim.start().engine.trigger("job")
    sim.advance(50)
    [attempt] = sim.engine.open_attempts
    with pytest.raises(IllegalTransitionError, match="run 1 of job cannot go from RUNNING to ADM"):
        Lifecycle(sim.engine.context).admit(attempt)
    assert attempt.state is RunState.RUNNING


def test_only_the_lifecycle_sets_a_state_or_a_status():
    assignment = re.compile(r"\.(state|status)(, [\w.]+)* = ")
    writers = [path.name for path in ENGINE.glob("*.py") if assignment.search(path.read_text())]
    assert writers == ["lifecycle.py"]


def test_the_manual_shows_every_state():
    assert set(TRANSITIONS) == set(RunState)
    assert [state for state in RunState if state.name not in ARCHITECTURE.read_text()] == []


@pytest.mark.parametrize("seed", range(200 if SOAK else 4))
def test_every_run_closes_whatever_the_coordinator_answers(seed):
    sim = FleetFaultInjector(seed)
    run_faults(sim)
    assert not sim.engine.open_attempts and not sim.disk.ledger
    assert all(row.over for row in sim.rows())
    started = {row.retry_of or row.id for row in sim.rows() if row.started_at}
    assert started and started <= sim.coordinator.granted & sim.coordinator.released


def test_every_transition_in_the_table_can_happen(monkeypatch):
    taken, move = Counter(), Lifecycle.move

    def counting_move(self, attempt, state):
        taken[attempt.state, state] += 1
        move(self, attempt, state)

    monkeypatch.setattr(Lifecycle, "move", counting_move)
    for seed in range(4):
        run_faults(FaultInjector(seed))
        run_faults(FleetFaultInjector(seed))
    kill_a_recovered_run()
    lose_a_supervisor_at_the_tick()
    allowed = {(old, new) for old, targets in TRANSITIONS.items() for new in targets}
    assert allowed - set(taken) == set()
