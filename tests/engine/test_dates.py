"""`at`, `active`, `except` and late fires with jitter, through the real engine on a fake clock."""

import pytest

from ngnd.core.backfill import Backfill
from ngnd.core.blackout import END_OF_TIME, Blackout
from ngnd.core.run import EXCEPTED, MISSED
from ngnd.core.task import FileTarget, Retry, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.at import AtTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from tests.support.simulation import START, Simulation

SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000


def task(timing, key="job", **fields):
    return Task(key=key, timing=timing, target=FileTarget(("true",)), **fields)


def at(*offsets, even_if_past=False, **fields):
    timing = AtTrigger([START + offset for offset in offsets], even_if_past=even_if_past)
    return task(timing, **{"catch_up": "all", **fields})


def blackout(start, end):
    return Blackout(((START + start, min(START + end, END_OF_TIME)),), (), "UTC")


def running(*tasks):
    sim = Simulation()
    sim.define(*tasks)
    return sim.start()


def fired(sim, key="job"):
    return [start.fire - START for start in sim.starts if start.task.key == key]


def restart(sim, downtime, *edits):
    sim.advance(100)
    sim.crash()
    sim.advance(downtime)
    sim.define(*edits)
    sim.start().advance(MINUTE)


def test_each_time_fires_once_across_restarts_however_late():
    sim = running(at(MINUTE, HOUR, 2 * HOUR))
    sim.advance(2 * MINUTE)
    restart(sim, 1000 * HOUR)
    restart(sim, HOUR)
    assert fired(sim) == [MINUTE, HOUR, 2 * HOUR]
    assert sim.engine.next_due is None


def test_an_edit_neither_repeats_a_time_nor_loses_one():
    sim = running(at(MINUTE, HOUR))
    sim.advance(2 * MINUTE)
    sim.define(at(MINUTE, HOUR, 9 * HOUR))
    restart(sim, 3 * HOUR, at(MINUTE, HOUR, 2 * HOUR, 10 * HOUR))
    restart(sim, 10 * HOUR)
    assert fired(sim) == [MINUTE, HOUR, 10 * HOUR]
    assert {row.status for row in sim.rows()} == {"success"}


def test_a_time_that_is_past_when_first_loaded_only_gets_a_warning(caplog):
    sim = running(at(-SECOND))
    restart(sim, HOUR)
    assert sim.rows() == []
    assert caplog.text.count("is past") == 1


@pytest.mark.parametrize("offset", [-HOUR, -2, 0])
def test_a_past_time_can_be_told_to_fire_once(offset):
    sim = running(at(offset, even_if_past=True))
    sim.advance(MINUTE)
    restart(sim, HOUR)
    sim.define(at(offset, even_if_past=True, enabled=False))
    sim.define(at(offset, even_if_past=True))
    sim.advance(MINUTE)
    assert fired(sim) == [offset]
    sim.define(at(offset, 10 * MINUTE, even_if_past=True))
    sim.advance(MINUTE)
    assert fired(sim) == [offset, 10 * MINUTE]


def test_the_last_fire_is_retried():
    sim = running(at(MINUTE, retry=Retry(3)))
    sim.behave = lambda start: (100, False)
    sim.advance(HOUR)
    assert [start.attempt for start in sim.starts] == [1, 2, 3]


def test_fires_in_a_blackout_are_neither_run_nor_missed():
    sim = running(task(IntervalTrigger(HOUR), blackout=blackout(2 * HOUR, 5 * HOUR)))
    sim.advance(HOUR)
    restart(sim, 5 * HOUR + 30 * MINUTE)
    assert fired(sim) == [HOUR]
    assert [(row.skip_reason, row.fires) for row in sim.rows()[1:]] == [(MISSED, 2)]


def test_lifting_a_blackout_does_not_make_its_fires_missed():
    sim = running(task(IntervalTrigger(HOUR), blackout=blackout(0, END_OF_TIME)))
    sim.advance(3 * HOUR + 30 * MINUTE)
    sim.define(task(IntervalTrigger(HOUR)))
    sim.advance(HOUR)
    assert [(row.scheduled_for - START, row.status) for row in sim.rows()] == [
        (4 * HOUR, "success")
    ]


def test_a_blackout_puts_off_an_interval_from_the_end():
    sim = running(task(IntervalFromEndTrigger(MINUTE), blackout=blackout(0, HOUR)))
    sim.advance(HOUR + SECOND)
    assert fired(sim) == [HOUR]


def test_a_blackout_skips_a_follower_without_a_fault_but_not_a_run_by_hand():
    follower = task(AfterTrigger(("job",)), "next", blackout=blackout(0, HOUR))
    sim = running(at(MINUTE), follower)
    sim.advance(30 * MINUTE)
    assert [row.skip_reason for row in sim.rows("next")] == [EXCEPTED]
    assert sim.engine.tasks["next"].task_state.faults == ()
    sim.engine.trigger("next")
    sim.advance(SECOND)
    assert sim.rows("next")[-1].status == "success"


def test_a_follower_of_a_run_by_hand_keeps_to_its_own_blackout():
    follower = task(AfterTrigger(("job",)), "next", blackout=blackout(0, HOUR))
    sim = running(at(2 * HOUR), follower)
    sim.advance(MINUTE)
    sim.engine.trigger("job")
    sim.advance(MINUTE)
    assert [row.skip_reason for row in sim.rows("next")] == [EXCEPTED]


def test_a_backfill_leaves_a_follower_out_at_the_past_times_that_it_excepts():
    follower = task(AfterTrigger(("job",)), "next", blackout=blackout(-2 * HOUR, -HOUR))
    sim = running(task(IntervalTrigger(HOUR)), follower)
    backfill = Backfill(cursor=START - 3 * HOUR - 1, until=START - HOUR, total=3, params={})
    sim.engine.start_backfill("job", backfill)
    sim.advance(10 * MINUTE)
    assert [row.skip_reason for row in sim.rows("next")] == [None, EXCEPTED, None]
    assert sim.engine.tasks["job"].task_state.backfill.failed == 0


@pytest.mark.parametrize(
    ("interval", "downtime"),
    [(HOUR, 3 * HOUR + 30 * MINUTE), (MINUTE, HOUR + 20 * SECOND), (HOUR, HOUR + 20 * SECOND)],
)
def test_tasks_with_jitter_stay_spread_after_downtime(interval, downtime):
    timing = IntervalTrigger(interval)
    sim = running(*(task(timing, f"t{n}", jitter=10 * SECOND, catch_up="last") for n in range(6)))
    sim.advance(100)
    sim.crash()
    sim.advance(downtime)
    back = sim.now()
    sim.start().advance(11 * SECOND)
    delays = sorted(start.at - back for start in sim.starts)
    assert len(delays) == 6
    assert delays[-1] - delays[0] > 5 * SECOND


def test_a_late_fire_does_not_wait_into_the_next_one():
    sim = running(
        *(task(IntervalTrigger(HOUR), f"t{n}", jitter=HOUR, catch_up="last") for n in range(9))
    )
    restart(sim, 5 * HOUR + 20 * MINUTE)
    sim.advance(3 * HOUR)
    assert {row.skip_reason for row in sim.rows()} == {None, MISSED}
