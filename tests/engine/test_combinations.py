"""Where backfills, followers, `hosts`, edits and restarts meet, through the real engine."""

import pytest

from ngnd.core.fleet import ClaimResult
from ngnd.core.task import Notify
from tests.engine.test_rounds import DAY, HOUR, MIDNIGHT, MINUTE, SECOND, Chains, task
from tests.support.simulation import START


@pytest.mark.parametrize("key", ["job", "report"])
def test_a_backfill_loses_no_run_that_a_long_downtime_finds_about_to_start(key):
    sim = Chains(task("job", DAY), task("report", ["job"]))
    sim.prepare_times = [SECOND]
    sim.backfill("job", MIDNIGHT - 5 * DAY, MIDNIGHT - 3 * DAY)
    while not sim.rows(key):
        sim.advance(10)
    sim.cut_power()
    sim.advance(HOUR)
    sim.start().advance(MINUTE)
    assert sim.outcomes("job") == sim.outcomes("report") == ["success"] * 3
    assert sim.backfill_of("job") == ("finished", 3, 0)


def test_a_backfill_up_to_the_latest_fire_waits_for_its_followers_and_counts_their_failure():
    sim = Chains(task("job", DAY), task("report", ["job"]), task("mail", ["report"]), mail=MINUTE)
    sim.failing = {"mail"}
    sim.backfill("job", MIDNIGHT - DAY, START)
    sim.advance(30 * SECOND)
    assert sim.backfill_of("job") == ("running", 0, 0)
    sim.advance(MINUTE)
    assert sim.backfill_of("job") == ("finished", 1, 1)
    assert sim.disk.task_states["mail"].failures == 1  # it was no side run


def test_a_backfill_ends_with_a_task_that_is_removed_while_no_scheduler_runs():
    sim = Chains(task("job", DAY), job=SECOND)
    sim.backfill("job", START - 30 * DAY, START)
    sim.advance(500)
    sim.engine.stop(cancel_waiting=True)
    sim.advance(MINUTE)
    sim.crash()
    sim.remove("job")
    sim.start().define(task("job", DAY))
    assert sim.backfill_of("job")[0] == "cancelled"
    sim.advance(SECOND)
    sim.restart()
    sim.advance(HOUR)
    assert len(sim.starts) == 1


def test_a_backfill_ends_once_its_host_may_no_longer_run_the_task():
    sim = Chains(task("job", DAY), job=SECOND)
    sim.backfill("job", START - 30 * DAY, START)
    sim.advance(500)
    sim.define(task("job", DAY, hosts=("elsewhere",)))
    sim.advance(HOUR)
    assert sim.outcomes("job") == ["success"] and sim.backfill_of("job")[0] == "cancelled"


def test_a_backfill_goes_on_after_waiting_for_a_follower_of_the_one_before():
    sim = Chains(task("job", DAY), task("report", ["job"], overlap="allow"), report=MINUTE)
    sim.failing = {"report"}
    sim.backfill("job", MIDNIGHT - 9 * DAY, MIDNIGHT - 8 * DAY)
    sim.advance(SECOND)
    sim.engine.kill(key="job", detail="by hand")  # which leaves its follower running
    sim.failing, sim.takes = set(), {}
    sim.backfill("job", MIDNIGHT - 5 * DAY, MIDNIGHT - 3 * DAY)
    sim.advance(HOUR)
    assert sim.backfill_of("job") == ("finished", 3, 0)


class LosingCoordinator:
    """Gives every fire of the task `lost_key` to another host, and the rest to this one."""

    def __init__(self, sim, lost_key):
        self.sim, self.lost_key = sim, lost_key

    def claim(self, requests, done):
        kinds = ["taken" if each.task.key == self.lost_key else "won" for each in requests]
        self.sim.later(1, lambda: done([ClaimResult(kind) for kind in kinds]))

    def release(self, task, run, outcome):
        pass

    def report_skipped(self, task, run):
        pass


@pytest.mark.parametrize("is_side_run", [False, True])
def test_a_waiting_fire_that_another_host_takes_skips_no_follower(is_side_run):
    sim = Chains(task("a"), task("b", ["a"], requires=("db.service",)), task("c", ["b"]))
    sim.engine.context.coordinator = LosingCoordinator(sim, "b")
    sim.trigger("a", is_side_run=is_side_run)
    assert [row.detail for row in sim.rows("b")] == ["another scheduler took this fire"]
    assert sim.outcomes("c") == []


@pytest.mark.parametrize("catch_up", ["none", "all"])
def test_a_host_owes_no_fire_of_an_each_host_task_from_when_it_did_not_match(catch_up):
    def job(*hosts):
        return task("job", HOUR, each_host=True, hosts=hosts, catch_up=catch_up)

    sim = Chains(job("host"))
    sim.advance(HOUR + MINUTE)
    sim.define(job("elsewhere"))
    sim.advance(5 * HOUR)
    sim.define(job("host"))
    sim.advance(HOUR)
    assert sim.outcomes("job") == ["success"] * 2 and sim.faults("job") == []


def test_a_task_that_was_removed_while_no_scheduler_ran_does_not_come_back_stale():
    job = task("job", HOUR, notify=Notify(("ops",), stale=2 * HOUR))
    sim = Chains(job)
    sim.advance(MINUTE)
    sim.crash()
    sim.remove("job")
    sim.start().advance(DAY)
    sim.define(job)
    assert sim.faults("job") == []
