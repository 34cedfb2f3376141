"""When a task is behind, stale, overdue or rejected, through the real engine on a fake clock."""

import pytest

from ngnd.core.events import EventListener
from ngnd.core.health import active_faults, task_health
from ngnd.core.run import Outcome, Pause, RunRequest
from ngnd.core.task import Breaker, Notify, Retry
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.triggers.watch import WatchTrigger
from ngnd.core.watch import FileWatch
from ngnd.scheduler.health import scheduled_task_facts
from tests.engine.test_policies import DAY, HOUR, MINUTE, SECOND, running, task
from tests.support.simulation import START, Simulation

HOURLY, MINUTELY = IntervalTrigger(HOUR), IntervalTrigger(MINUTE)  # START is on the hour
STALE_IN_AN_HOUR = Notify(to=("ops",), stale=HOUR)


class FaultLog(EventListener):
    """Records what listeners hear of faults, and when."""

    def __init__(self, sim):
        self.sim, self.events = sim, []

    def fault_raised(self, task, fault):
        self.events.append(("raised", fault.kind, self.sim.now() - START))

    def fault_cleared(self, task, fault):
        self.events.append(("cleared", fault.kind))

    def acknowledged(self, task, faults):
        self.events.append(("acknowledged", *(fault.kind for fault in faults)))


def facts(sim, key):
    return scheduled_task_facts(sim.engine.tasks[key], sim.engine.context.pauses)


def state(sim, key="job"):
    return task_health(facts(sim, key), sim.now())


def faults(sim, key="job"):
    return {fault.kind: fault for fault in active_faults(facts(sim, key), sim.now())}


def ack(sim, key="job"):
    return [fault.kind for fault in sim.engine.faults.acknowledge(sim.engine.tasks[key], "known")]


def stop_for(sim, span, listeners=()):
    sim.store.flush()
    sim.crash()
    sim.advance(span)
    sim.start(listeners).advance(0)


def with_lock_held(job, *others):
    """A simulation in which `holder` keeps the job's lock until it is killed."""
    sim = Simulation()
    sim.behave = lambda start: (100 * DAY if start.task.key == "holder" else 100, True)
    sim.define(job, *others, task("holder", ManualTrigger(), exclusive=("db",)))
    log = FaultLog(sim)
    sim.start([log]).engine.trigger("holder")
    return sim, log.events


def test_a_rare_fire_that_meets_a_held_lock_is_behind_until_a_success():
    sim, events = with_lock_held(task(timing=HOURLY, exclusive=("db",)))
    sim.advance(HOUR)
    assert state(sim) == "behind"
    assert faults(sim)["behind"].detail.startswith('lock "db" is held by holder')
    sim.engine.kill(key="holder", detail="")
    sim.advance(HOUR - SECOND)
    assert state(sim) == "behind"
    sim.advance(2 * SECOND)
    assert state(sim) == "ok"
    assert events == [("raised", "behind", HOUR), ("cleared", "behind")]


def test_a_frequent_task_is_behind_after_15_minutes_of_drops():
    sim, events = with_lock_held(task(timing=IntervalTrigger(10 * MINUTE), exclusive=("db",)))
    sim.advance(25 * MINUTE - 1)
    assert (state(sim), events) == ("ok", [])
    sim.advance(1)
    assert (state(sim), faults(sim)["behind"].fires) == ("behind", 2)
    sim.advance(5 * MINUTE)
    assert events == [("raised", "behind", 25 * MINUTE), ("raised", "behind", 30 * MINUTE)]


@pytest.mark.parametrize(("timing", "expected"), [(HOURLY, "behind"), (MINUTELY, "ok")])
def test_brief_downtime_leaves_only_a_rare_task_behind(timing, expected):
    sim = running(task(timing=timing))
    sim.advance(HOUR - SECOND)
    log = FaultLog(sim)
    stop_for(sim, 71 * SECOND, [log])
    sim.advance(30 * MINUTE + SECOND)
    assert (state(sim), len(log.events)) == (expected, int(expected == "behind"))
    assert all(fault.outage for fault in faults(sim).values())


def test_a_fire_is_missed_even_if_its_schedule_was_edited_during_the_downtime():
    sim = running(task(timing=HOURLY))
    sim.advance(MINUTE)
    sim.crash()
    sim.advance(2 * HOUR + 5 * MINUTE)
    sim.define(task(timing=IntervalTrigger(DAY)))
    sim.start().advance(SECOND)
    assert [(row.skip_reason, row.fires) for row in sim.rows()] == [("missed", 2)]
    assert state(sim) == "behind"


def test_skips_that_were_asked_for_are_no_fault():
    sim, events = with_lock_held(task(timing=HOURLY, exclusive=("db",), lock_wait=HOUR))
    sim.advance(HOUR + MINUTE)
    sim.engine.kill(key="job", detail="by hand")
    sim.engine.pause("job", Pause(sim.now(), sim.now() + HOUR))
    sim.engine.trigger("holder")
    sim.advance(HOUR + MINUTE)
    assert sum(row.status == "skipped" for row in sim.rows()) == 3
    assert (state(sim), state(sim, "holder"), events) == ("ok", "running", [])


def test_a_waiting_fire_that_a_stop_calls_off_is_dropped():
    sim, _ = with_lock_held(task(timing=HOURLY, exclusive=("db",), lock_wait=HOUR))
    sim.advance(HOUR + MINUTE)
    sim.engine.stop(cancel_waiting=True)
    stop_for(sim, SECOND)
    assert state(sim) == "behind"


def skip_own_fire(sim):
    (job,) = (job for job in sim.jobs.values() if job.record and not job.outcome)
    job.end(Outcome(status="skipped", skip_reason="condition not met"))


def test_a_condition_skips_a_first_attempt_but_does_not_excuse_a_failed_one():
    sim = running(task(timing=HOURLY, retry=Retry(2, SECOND)), takes=MINUTE, ok=False)
    sim.advance(HOUR + SECOND)
    skip_own_fire(sim)
    assert state(sim) == "ok"
    sim.advance(HOUR + MINUTE + SECOND)
    assert state(sim) == "retrying"
    skip_own_fire(sim)
    assert state(sim) == "failing"


def test_a_task_that_is_behind_and_then_has_nothing_to_do_says_how_to_clear_it():
    sim = running(task(timing=HOURLY), takes=MINUTE)
    stop_for(sim, HOUR + 5 * MINUTE)
    assert "ngn ack" not in faults(sim)["behind"].detail
    for _ in range(2):
        sim.advance(HOUR - sim.now() % HOUR + SECOND)
        skip_own_fire(sim)
        sim.advance(SECOND)
        assert faults(sim)["behind"].detail.count("ngn ack") == 1


def test_a_follower_is_behind_as_soon_as_its_upstream_meets_a_held_lock():
    job = task(timing=HOURLY, exclusive=("db",))
    sim, _ = with_lock_held(job, task("next", AfterTrigger(("job",))))
    sim.advance(HOUR)
    assert (state(sim), state(sim, "next")) == ("behind", "behind")


def test_a_file_that_meets_a_held_lock_is_behind_only_after_15_minutes():
    job = task(timing=WatchTrigger(FileWatch("/in/*", None)), exclusive=("db",))
    sim, events = with_lock_held(job, task("next", AfterTrigger(("job",))))
    sim.advance(MINUTE)
    assert sim.engine.offer_fire("job", RunRequest("watch"))
    sim.advance(15 * MINUTE - SECOND)
    assert (state(sim), state(sim, "next"), events) == ("ok", "ok", [])
    sim.advance(2 * SECOND)
    assert (state(sim), state(sim, "next")) == ("behind", "behind")


def test_a_follower_of_an_interval_from_the_end_is_behind_no_sooner_than_it():
    job = task(timing=IntervalFromEndTrigger(MINUTE), exclusive=("db",))
    sim, _ = with_lock_held(job, task("next", AfterTrigger(("job",))))
    sim.advance(10 * MINUTE)
    assert sim.rows("next")[-1].status == "skipped"
    assert (state(sim), state(sim, "next")) == ("ok", "ok")


def test_a_failed_claim_is_a_drop():
    sim = running(task(timing=HOURLY))
    sim.claim_error = "the disk is full"
    sim.advance(HOUR + SECOND)
    assert faults(sim)["behind"].outage


def test_a_fire_that_another_host_ran_is_not_dropped():
    sim = running(task(timing=HOURLY))
    stop_for(sim, HOUR + 5 * MINUTE)
    sim.engine.fleet.apply_remote_state("job", 0, START + 5 * MINUTE)
    assert state(sim) == "behind"
    sim.engine.fleet.apply_remote_state("job", 0, START + HOUR + SECOND)
    assert state(sim) == "ok"


def test_work_left_undone_is_forgotten_after_a_later_success_on_another_host():
    sim = running(task(timing=ManualTrigger()))
    sim.behave = lambda start: (HOUR, True)
    sim.engine.trigger("job")
    sim.advance(MINUTE)
    [job] = sim.jobs.values()
    job.end(Outcome(status="success", undone="a hook raised"))
    sim.advance(MINUTE)
    sim.engine.fleet.apply_remote_state("job", 0, START + MINUTE)
    assert list(faults(sim)) == ["incomplete"]
    sim.engine.fleet.apply_remote_state("job", 0, START + 2 * MINUTE)
    assert faults(sim) == {}


def test_stale_counts_from_the_last_success_and_through_downtime():
    sim = running(task(timing=ManualTrigger(), notify=STALE_IN_AN_HOUR))
    sim.advance(50 * MINUTE)
    sim.engine.trigger("job")
    sim.advance(MINUTE)
    log = FaultLog(sim)
    stop_for(sim, 58 * MINUTE, [log])
    assert state(sim) == "ok"
    sim.advance(2 * MINUTE)
    assert state(sim) == "stale"
    sim.engine.trigger("job")
    sim.advance(SECOND)
    assert state(sim) == "ok"
    assert [event[:2] for event in log.events] == [("raised", "stale"), ("cleared", "stale")]


def test_stale_follows_edits_and_ignores_time_spent_disabled():
    sim = running(task(timing=ManualTrigger()))
    sim.advance(DAY)
    sim.define(task(timing=ManualTrigger(), notify=Notify(to=("ops",), stale=DAY)))
    sim.advance(2 * HOUR)
    assert state(sim) == "ok"
    sim.define(task(timing=ManualTrigger(), notify=STALE_IN_AN_HOUR))
    assert state(sim) == "stale"
    sim.define(task(timing=ManualTrigger(), notify=STALE_IN_AN_HOUR, enabled=False))
    sim.advance(DAY)
    sim.define(task(timing=ManualTrigger(), notify=STALE_IN_AN_HOUR))
    assert state(sim) == "ok"


@pytest.mark.parametrize("step", [-DAY, -HOUR, DAY])
def test_setting_the_clock_neither_hides_nor_hastens_a_fault(step):
    sim, _ = with_lock_held(task(timing=ManualTrigger(), exclusive=("db",)))
    sim.define(task("quiet", ManualTrigger(), notify=STALE_IN_AN_HOUR))
    sim.advance(30 * MINUTE)
    sim.engine.trigger("job")
    sim.step_clock(step)
    sim.advance(29 * MINUTE)
    assert (state(sim), state(sim, "quiet")) == ("behind", "ok")
    sim.engine.kill(key="holder", detail="")
    sim.advance(MINUTE)
    sim.engine.trigger("job")
    sim.advance(SECOND)
    assert (state(sim), state(sim, "quiet")) == ("ok", "stale")


def test_a_clock_that_was_set_back_says_how_long_fires_wait():
    sim = running(task(timing=MINUTELY))
    sim.advance(HOUR + SECOND)
    sim.step_clock(-10 * MINUTE)
    assert sim.engine.context.held_until == 0
    sim.step_clock(-HOUR)
    assert sim.engine.context.held_until == START + HOUR


def test_only_a_fire_that_came_during_a_run_makes_it_overdue():
    sim = running(task(timing=HOURLY), takes=90 * MINUTE)
    sim.advance(HOUR + MINUTE)
    sim.engine.trigger("job")
    assert faults(sim) == {}
    sim.advance(HOUR)
    assert faults(sim)["overdue"].run_id == sim.rows()[0].id
    stop_for(sim, SECOND)
    assert faults(sim).keys() == {"behind", "overdue"}
    sim.advance(HOUR // 2)
    assert faults(sim) == {}


def test_a_run_that_waits_past_its_next_fire_is_overdue():
    job, hog = task(timing=HOURLY, overlap="allow"), task("hog", ManualTrigger())
    sim = running(job, hog, takes=DAY, max_running=1)
    sim.engine.trigger("hog")
    sim.advance(2 * HOUR - SECOND)
    assert faults(sim) == {}
    sim.advance(SECOND)
    assert faults(sim).keys() == {"overdue"}


def test_an_acknowledgement_lasts_until_a_new_fault_and_leaves_the_breaker_alone():
    sim = running(task(timing=HOURLY, retry=Retry(breaker=Breaker(2))), ok=False)
    assert ack(sim) == []
    sim.advance(HOUR + SECOND)
    assert (ack(sim), state(sim)) == (["failing"], "ok")
    stop_for(sim, SECOND)
    assert state(sim) == "ok"
    sim.advance(HOUR)
    assert (state(sim), ack(sim)) == ("failing", ["failing"])
    sim.advance(HOUR)
    assert faults(sim)["behind"].detail.startswith("circuit open")
    assert (ack(sim), state(sim)) == (["behind"], "ok")


def test_an_acknowledged_stale_task_gets_one_more_period():
    sim = Simulation()
    log = FaultLog(sim)
    sim.define(task(timing=ManualTrigger(), notify=STALE_IN_AN_HOUR))
    sim.start([log]).advance(2 * HOUR)
    assert (ack(sim), state(sim)) == (["stale"], "ok")
    sim.advance(HOUR)
    assert state(sim) == "stale"
    assert log.events == [
        ("raised", "stale", HOUR),
        ("acknowledged", "stale"),
        ("raised", "stale", 3 * HOUR),
    ]


def test_a_listener_that_fails_is_an_internal_error():
    class Broken(EventListener):
        def started(self, task, run):
            raise KeyError(task.key)

    sim = Simulation()
    sim.define(task())
    sim.start([Broken()]).advance(2 * SECOND)
    assert sim.engine.context.internal_error == "KeyError in Broken"
