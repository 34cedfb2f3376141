"""Fires during a coordinator's outage, through the real engine on a fake clock."""

import pytest

from ngnd.core.fleet import ClaimResult
from ngnd.core.run import UNCLAIMED
from ngnd.core.task import FileTarget, Task
from ngnd.core.triggers.interval import IntervalTrigger
from tests.support.simulation import START, Simulation

MINUTE, HOUR = 60_000, 3_600_000


class UnreliableCoordinator:
    """Grants every claim, unless it is down."""

    def __init__(self, sim):
        self.sim, self.is_down = sim, True

    def delay(self, key, scheduled_for):
        return 0

    def claim(self, requests, done):
        result = ClaimResult("unreachable", UNCLAIMED) if self.is_down else ClaimResult("won")
        self.sim.later(1, lambda: done([result] * len(requests)))

    def release(self, task, run, outcome):
        pass

    def report_skipped(self, task, run):
        pass


def in_an_outage(**fields):
    """An hourly task, at its first fire."""
    sim = Simulation()
    sim.coordinator = UnreliableCoordinator(sim)
    timing = IntervalTrigger(HOUR)
    sim.define(Task(key="job", timing=timing, target=FileTarget(("true",)), **fields))
    sim.start().engine.context.shared = sim.coordinator
    first = timing.calendar.first_after(START)
    sim.advance(first - START)
    return sim, first


def end_outage(sim, first):
    """Returns the hours whose fires ran, and those that could not be claimed."""
    sim.coordinator.is_down = False
    sim.engine.coordinator_is_back()
    sim.advance(10 * MINUTE)
    hours = [((run.scheduled_for - first) // HOUR, run) for run in sim.rows()]
    return (
        [hour for hour, run in hours if run.status == "success"],
        [hour for hour, run in hours if run.skip_reason == UNCLAIMED],
    )


@pytest.mark.parametrize(
    ("catch_up", "outage", "ran", "skipped"),
    [
        ("none", 23_000, [0], []),
        ("none", 11 * MINUTE, [], [0]),
        ("none", 2 * HOUR + MINUTE, [2], [0, 1]),
        ("last", 2 * HOUR + 30 * MINUTE, [2], [0, 1]),
        ("all", 2 * HOUR + 30 * MINUTE, [0, 1, 2], []),
        ("all", 104 * HOUR + 30 * MINUTE, list(range(5, 105)), list(range(5))),
    ],
)
def test_fires_follow_grace_and_catch_up(catch_up, outage, ran, skipped):
    sim, first = in_an_outage(grace=10 * MINUTE, catch_up=catch_up)
    sim.advance(outage)
    assert end_outage(sim, first) == (ran, skipped)


@pytest.mark.parametrize(("downtime", "expected"), [(MINUTE, ([0], [])), (20 * MINUTE, ([], [0]))])
def test_a_restart_neither_ends_nor_extends_the_wait(downtime, expected):
    sim, first = in_an_outage(grace=10 * MINUTE)
    sim.advance(MINUTE)
    sim.crash()
    sim.advance(downtime)
    sim.coordinator.is_down = False
    sim.start()
    assert end_outage(sim, first) == expected
