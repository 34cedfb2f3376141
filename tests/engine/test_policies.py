"""Each run policy, through the real engine on a fake clock."""

from itertools import pairwise

import pytest

from ngnd.core import policy
from ngnd.core.run import Pause
from ngnd.core.task import Breaker, FileTarget, Retry, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.cron import CronTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.triggers.reboot import RebootTrigger
from tests.support.simulation import START, Simulation

SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000
DAY = 24 * HOUR
YEARS_10 = 3652 * DAY


def task(key="job", timing=None, **fields):
    return Task(
        key=key, timing=timing or IntervalTrigger(SECOND), target=FileTarget(("true",)), **fields
    )


def running(*tasks, takes=100, ok=True, **options):
    sim = Simulation(**options)
    sim.behave = lambda start: (takes, ok)
    sim.define(*tasks)
    return sim.start()


def skips(sim, key=None):
    return [(row.skip_reason, row.fires) for row in sim.rows(key) if row.status == "skipped"]


@pytest.mark.parametrize(
    ("overlap", "starts", "skipped"),
    [
        ("skip", [1000, 4000], 3),
        ("allow", [1000, 2000, 3000, 4000, 5000], 0),
        ("queue", [1000, 3512], 2),
        ("replace", [1000, 2017, 3017, 4017, 5017], 0),
    ],
)
def test_overlap(overlap, starts, skipped):
    sim = running(task(overlap=overlap), takes=2500)
    sim.advance(5500)
    assert sim.started("job") == starts
    assert skips(sim) == [("previous run still in progress", 1)] * skipped
    assert sum(row.reason == "killed" for row in sim.rows()) == 4 * (overlap == "replace")


def test_a_fire_behind_one_that_waits_for_a_lock_says_that_it_has_not_started():
    holder = task("holder", IntervalTrigger(900), exclusive=("db",))
    sim = running(holder, task(exclusive=("db",), lock_wait=MINUTE), takes=MINUTE)
    sim.advance(2500)
    (skipped,) = [row for row in sim.rows("job") if row.status == "skipped"]
    assert skipped.skip_reason == "previous run has not started"
    assert 'lock "db" is held by holder' in skipped.detail


def test_a_run_that_ends_just_before_the_tick_does_not_cost_the_fire():
    sim = running(task(), takes=999)
    sim.advance(3000)
    assert sim.started("job") == [1000, 2000, 3000]


def test_a_timer_that_wakes_early_starts_nothing():
    sim = running(task())
    sim.advance(999)
    sim.engine.context.timers.run(sim.now())
    assert sim.starts == []
    sim.advance(500)
    assert sim.started("job") == [1000]


def test_retries_back_off_and_point_at_the_first_attempt():
    sim = running(task(timing=ManualTrigger(), retry=Retry(7)), takes=0, ok=False)
    sim.prepare_times = sim.write_times = [0]
    first = sim.engine.trigger("job")
    sim.advance(HOUR)
    waits = [later - earlier for earlier, later in pairwise(sim.started("job"))]
    assert waits == [2000, 4000, 8000, 16_000, 30_000, 30_000]
    assert [(row.attempt, row.retry_of) for row in sim.rows()[:2]] == [(1, None), (2, first.id)]
    assert sim.disk.task_states["job"].failures == 1


def test_no_retry_runs_into_the_next_fire():
    sim = running(task(timing=IntervalTrigger(5000), retry=Retry(9, 2000)), ok=False)
    sim.advance(10_050)
    assert [start.attempt for start in sim.starts] == [1, 2, 3, 1]


def test_a_waiting_retry_survives_a_crash_and_keeps_its_lock():
    locked = {"timing": ManualTrigger(), "exclusive": ("db",)}
    sim = running(task(retry=Retry(2, 5000), **locked), task("other", **locked), ok=False)
    sim.engine.trigger("job")
    sim.advance(1000)
    sim.crash()
    sim.start().engine.trigger("other")
    sim.advance(10_000)
    assert [start.attempt for start in sim.starts] == [1, 2]
    assert skips(sim) == [('lock "db" is held', 1)]


def test_a_killed_run_is_not_retried():
    sim = running(task(timing=ManualTrigger(), retry=Retry(3, 10)), takes=5000)
    sim.engine.trigger("job")
    sim.advance(100)
    sim.engine.kill(key="job", detail="enough")
    sim.advance(10_000)
    assert [row.reason for row in sim.rows()] == ["killed"]


def test_the_breaker_doubles_its_skips_across_restarts_and_closes_on_success():
    sim = running(task(retry=Retry(breaker=Breaker(after=2, max_skip=4))), ok=False)
    for _ in range(17):
        sim.advance(SECOND if sim.elapsed else 1500)
        sim.crash()
        sim.start()
    assert sim.started("job") == [1000, 2000, 4000, 7000, 12_000, 17_000]
    assert set(skips(sim)) == {("circuit open after repeated failures", 1)}
    sim.behave = lambda start: (10, True)
    sim.engine.trigger("job")
    sim.advance(2000)
    assert sim.started("job")[-2:] == [18_000, 19_000]


def test_locks_are_all_or_none_and_waiters_go_in_turn():
    manual = {"timing": ManualTrigger(), "lock_wait": MINUTE}
    sim = running(
        task("holder", exclusive=("b",), **manual),
        task("both", exclusive=("a", "b"), **manual),
        task("only-a", exclusive=("a",), **manual),
        task("later", exclusive=("b",), **manual),
        task("hasty", ManualTrigger(), exclusive=("b",), lock_wait=50),
        takes=1000,
    )
    for key in sim.tasks:
        sim.engine.trigger(key)
        sim.advance(20)
    sim.advance(MINUTE)
    assert [start.task.key for start in sim.starts] == ["holder", "only-a", "later", "both"]
    assert skips(sim) == [('lock "b" is held', 1)]


def test_fires_beyond_max_running_wait_as_pending():
    sim = running(
        *(task(f"job-{n}", IntervalTrigger(MINUTE)) for n in range(5)), takes=1000, max_running=2
    )
    sim.advance(MINUTE + 500)
    assert [row.status for row in sim.rows()] == ["running"] * 2 + ["pending"] * 3
    sim.advance(5000)
    assert [row.status for row in sim.rows()] == ["success"] * 5


def test_every_from_the_end_counts_from_the_last_run():
    sim = running(task(timing=IntervalFromEndTrigger(1000)), takes=700)
    sim.advance(5000)
    assert sim.started("job") == [1000, 2700, 4400]


def test_after_waits_for_all_and_is_skipped_when_one_fails():
    sim = running(
        task("a", ManualTrigger()), task("b", ManualTrigger()), task("c", AfterTrigger(("a", "b")))
    )
    for key, ok in [("a", True), ("a", True), ("b", False), ("b", True), ("b", True)]:
        sim.behave = lambda start, ok=ok: (10, ok)
        sim.engine.trigger(key)
        sim.advance(500)
        sim.crash()
        sim.start()
    assert [(row.status, row.skip_reason) for row in sim.rows("c")] == [
        ("skipped", '"b" failed'),
        ("success", None),
    ]


def test_jitter_is_fixed_and_survives_reloads_and_restarts():
    sim = running(task(timing=IntervalTrigger(HOUR), jitter=10 * MINUTE))
    due = sim.engine.next_due
    sim.advance(HOUR + 1)
    sim.define(task(timing=IntervalTrigger(HOUR), jitter=10 * MINUTE, description="edited"))
    sim.crash()
    assert sim.start().engine.next_due == due
    sim.advance(10 * MINUTE)
    assert [(start.fire, start.at) for start in sim.starts] == [(START + HOUR, due[0])]


@pytest.mark.parametrize(
    "timing", [RebootTrigger(), AfterTrigger(("first",))], ids=["reboot", "after"]
)
def test_jitter_delays_a_fire_that_has_no_tick_and_outlasts_a_restart(timing):
    sim = running(task("first", ManualTrigger()), task(timing=timing, jitter=HOUR))
    delay = sim.engine.tasks["job"].jitter
    assert delay > 10 * SECOND
    sim.advance(500)
    sim.cut_power()
    sim.start(new_boot=True).engine.trigger("first")
    sim.advance(5 * SECOND)
    sim.crash()
    sim.start().advance(HOUR)
    [start] = [start for start in sim.starts if start.task.key == "job"]
    assert delay <= start.at - start.fire < delay + SECOND


def test_jitter_spreads_similar_keys():
    delays = {policy.jitter_of(task(f"job-{n}", jitter=10_000), "h") // 1000 for n in range(100)}
    assert delays == set(range(10))


@pytest.mark.parametrize(
    ("catch_up", "down", "ran", "missed"),
    [
        ("none", 3 * HOUR + 30 * SECOND, [3], 2),
        ("none", 3 * HOUR + 2 * MINUTE, [], 3),
        ("last", 3 * HOUR + 2 * MINUTE, [3], 2),
        ("all", 3 * HOUR + 2 * MINUTE, [1, 2, 3], 0),
        ("all", 150 * HOUR, list(range(51, 151)), 50),
    ],
)
def test_what_runs_after_a_stop(catch_up, down, ran, missed):
    sim = running(task(timing=IntervalTrigger(HOUR), catch_up=catch_up))
    sim.advance(10)
    sim.crash()
    sim.advance(down)
    sim.start().advance(MINUTE)
    assert [(start.fire - START) // HOUR for start in sim.starts] == ran
    assert skips(sim) == [("missed", missed)] * bool(missed)


def test_a_day_down_is_one_row_and_the_job_goes_on():
    sim = running(task(timing=CronTrigger("* * * * *")))
    sim.advance(10)
    sim.crash()
    sim.advance(DAY + 30 * SECOND)
    sim.start().advance(MINUTE)
    assert skips(sim) == [("missed", 1439)]
    assert [start.fire - START for start in sim.starts] == [DAY, DAY + MINUTE]


def test_ten_years_forward_and_back():
    sim = running(task(timing=CronTrigger("* * * * * *")))
    sim.advance(1500)
    sim.step_clock(YEARS_10)
    sim.advance(1000)
    sim.step_clock(-YEARS_10)
    sim.advance(1000)
    assert skips(sim) == [("missed", YEARS_10 // 1000 - 1)]
    assert [s.fire - START for s in sim.starts] == [1000, YEARS_10 + 1000, YEARS_10 + 2000, 3000]


def test_a_clock_that_is_wrong_for_a_moment_repeats_no_fire():
    sim = running(task(timing=IntervalTrigger(HOUR), catch_up="all"))
    sim.advance(HOUR + SECOND)
    sim.step_clock(-YEARS_10)
    sim.advance(SECOND)
    sim.step_clock(YEARS_10)
    sim.advance(HOUR)
    assert sim.started("job") == [HOUR, 2 * HOUR]
    assert skips(sim) == []


def test_an_hour_back_repeats_no_fire():
    sim = running(task(timing=IntervalTrigger(10 * MINUTE)))
    sim.advance(HOUR + 1000)
    sim.step_clock(-HOUR)
    sim.advance(HOUR + 10 * MINUTE)
    assert sim.started("job") == [n * 10 * MINUTE for n in range(1, 8)]


def test_reboot_is_once_per_boot_and_never_on_install_restart_or_edit():
    sim = running(task(timing=RebootTrigger()))
    sim.advance(100)
    sim.define(task(timing=RebootTrigger(), description="edited"))
    sim.crash()
    sim.start().advance(500)
    assert sim.starts == []
    sim.cut_power()
    sim.start(new_boot=True).advance(500)
    sim.define(task("new", RebootTrigger()))
    sim.crash()
    sim.start().advance(500)
    assert [start.task.key for start in sim.starts] == ["job"]


def test_paused_fires_share_one_row_and_are_never_caught_up():
    sim = running(task(catch_up="all"))
    sim.engine.pause("job", Pause(sim.now(), sim.now() + 10_500, "maintenance"))
    sim.advance(3500)
    sim.crash()
    sim.advance(4000)
    sim.start().advance(4000)
    assert skips(sim) == [("paused", 10)]
    assert sim.started("job") == [11_000]


def test_a_pause_that_ends_while_the_scheduler_is_down_is_not_caught_up():
    sim = running(task(catch_up="all"))
    sim.engine.pause("job", Pause(sim.now(), sim.now() + 5500))
    sim.advance(1500)
    sim.crash()
    sim.advance(6000)
    sim.start().advance(400)
    assert skips(sim) == [("paused", 5)]
    assert [start.fire - START for start in sim.starts] == [6000, 7000]


@pytest.mark.parametrize(
    ("cascade", "rows"),
    [("drain", ["success"]), ("stop", ["failure"]), ("keep", ["success"] * 3)],
)
def test_cascade(cascade, rows):
    sim = running(task(cascade=cascade), takes=500)
    sim.advance(1100)
    sim.remove("job")
    sim.advance(2500)
    assert [row.status for row in sim.rows()] == rows


def test_a_fire_that_cannot_be_claimed_does_not_start():
    sim = running(task())
    sim.claim_error = "disk on fire"
    sim.advance(1500)
    assert sim.starts == []
    assert skips(sim) == [("could not be claimed", 1)]


@pytest.mark.parametrize(("catch_up", "ran"), [("none", 0), ("last", 1)])
def test_a_fire_that_a_shutdown_kept_from_starting_is_late_like_any_other(catch_up, ran):
    sim = running(task(timing=IntervalTrigger(HOUR), catch_up=catch_up))
    sim.prepare_times = [MINUTE]
    sim.advance(HOUR + SECOND)
    sim.cut_power()
    sim.prepare_times = [10]
    sim.advance(5 * MINUTE)
    sim.start().advance(SECOND)
    assert (len(sim.starts), skips(sim)) == (ran, [("missed", 1)] * (1 - ran))


def test_tasks_that_come_and_go_leave_nothing_behind():
    sim = running()
    for number in range(2000):
        sim.define(task(f"job-{number}", IntervalTrigger(DAY)))
        sim.remove(f"job-{number}")
        sim.advance(5 * MINUTE)
    assert len(sim.engine.tasks) < 200 and len(sim.disk.task_states) < 200
