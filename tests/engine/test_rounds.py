"""`after`, side runs and backfills, through the real engine on a fake clock."""

import cProfile
import inspect
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from ngnd.core.backfill import Backfill
from ngnd.core.cron.expression import Cron
from ngnd.core.params import Param
from ngnd.core.problem import RefusedError
from ngnd.core.run import Pause, RunRequest
from ngnd.core.task import Breaker, FileTarget, Origin, Retry, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.cron import CronTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.manual import ManualTrigger
from tests.support.simulation import START, Simulation

SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000
DAY = 24 * HOUR
MIDNIGHT = START - START % DAY + DAY  # the first after START, which is at 08:00


def task(key, when=None, **fields):
    """`when` is an interval, a cron expression, a list of upstream keys, or None for @manual."""
    kinds = {int: IntervalTrigger, str: CronTrigger, list: lambda keys: AfterTrigger(tuple(keys))}
    timing = kinds[type(when)](when) if when else ManualTrigger()
    return Task(key=key, timing=timing, target=FileTarget(("true",)), **fields)


class Chains(Simulation):
    """A simulation whose jobs take `takes[key]`, and fail while their key is in `failing`."""

    def __init__(self, *tasks, **takes):
        super().__init__()
        self.takes, self.failing = takes, set()
        self.behave = lambda job: (
            self.takes.get(job.task.key, 100),
            job.task.key not in self.failing,
        )
        self.define(*tasks)
        self.start()

    def until(self, at):
        self.advance(at - self.now())

    def trigger(self, key, wait=5 * SECOND, **request):
        run = self.engine.trigger(key, RunRequest("manual", **request))
        self.advance(wait)
        return run

    def restart(self):
        self.crash()
        self.start()

    def outcomes(self, key):
        return [row.skip_reason or row.status for row in self.rows(key)]

    def pairs(self, key, origin=START):
        """For each run of a follower, the times of the runs that it came after, by their keys."""
        found = []
        for row in self.rows(key):
            if row.status != "skipped":
                upstream = [self.disk.history[each] for each in row.request.link.upstream_runs]
                upstream.sort(key=lambda run: run.task)
                found.append(tuple(run.for_time - origin for run in upstream))
        return found

    def faults(self, key):
        faults = self.engine.tasks[key].task_state.faults
        return [(fault.kind, fault.upstream) for fault in faults if fault.is_active(self.now())]

    def backfill(self, key, first, last, **fields):
        fields = {"cursor": first - 1, "until": last, "total": 0, "params": {}, **fields}
        self.engine.start_backfill(key, Backfill(**fields))

    def backfill_of(self, key):
        backfill = self.engine.tasks[key].task_state.backfill
        return backfill.phase, backfill.done, backfill.failed


@pytest.mark.parametrize("failing", [{"quick"}, {"slow"}, {"quick", "slow"}])
def test_one_failure_costs_one_skip_and_then_pairs_match(failing):
    sim = Chains(
        task("quick", 6000), task("slow", 6000), task("report", ["quick", "slow"]), slow=3000
    )
    sim.advance(11 * SECOND)
    sim.failing = failing
    sim.advance(6 * SECOND)
    sim.failing = set()
    sim.advance(12 * SECOND)
    assert sim.outcomes("report") == ["success", f'"{min(failing)}" failed', "success", "success"]
    assert sim.pairs("report") == [(6000, 6000), (18_000, 18_000), (24_000, 24_000)]


def test_a_failure_skips_all_that_follows_and_leaves_it_behind_until_a_repair():
    sim = Chains(task("a"), task("b", ["a"]), task("c", ["b"]), task("d", ["c"]))
    sim.failing = {"b"}
    sim.trigger("a")
    [failed] = sim.rows("b")
    for key in "cd":
        [row] = sim.rows(key)
        assert (row.skip_reason, row.detail) == ('"b" failed', f"run {failed.id}")
        assert sim.faults(key) == [("behind", "b")]
    sim.failing = set()
    sim.trigger("b")
    assert [(sim.outcomes(key)[-1], sim.faults(key)) for key in "cd"] == [("success", [])] * 2


def test_a_paused_upstream_gives_one_skip_and_no_fault():
    sim = Chains(task("a", HOUR), task("b", ["a"]), task("c", ["b"]))
    sim.engine.pause("a", Pause(sim.now()))
    sim.advance(5 * HOUR + SECOND)
    for key in "bc":
        assert (sim.outcomes(key), sim.faults(key)) == (['"a" did not run'], [])


@pytest.mark.parametrize(("period", "faults"), [(MINUTE, []), (DAY, [("behind", "a")])])
def test_downtime_puts_a_follower_behind_only_with_its_upstream(period, faults):
    sim = Chains(task("a", period, grace=0), task("b", ["a"]))
    sim.until(MIDNIGHT - SECOND)
    sim.crash()
    sim.advance(30 * SECOND)
    sim.start().advance(SECOND)
    assert (sim.outcomes("b")[-1], sim.faults("b")) == ('"a" did not run', faults)


def nightly():
    return Chains(
        task("early", "0 2 * * *"), task("late", "30 2 * * *"), task("report", ["early", "late"])
    )


def night(day):
    return day * DAY + 2 * HOUR, day * DAY + 2 * HOUR + 30 * MINUTE


@pytest.mark.parametrize("order", [("early", "late"), ("late", "early")])
def test_a_follower_that_is_added_between_its_upstreams_waits_for_a_whole_cycle(order):
    sim = Chains(task("early", "0 2 * * *"), task("late", "30 2 * * *"))
    sim.until(MIDNIGHT + 2 * HOUR + 15 * MINUTE)
    sim.define(task("report", list(order)))
    sim.until(MIDNIGHT + 3 * DAY)
    assert sim.pairs("report", MIDNIGHT) == [night(1), night(2)]
    assert sim.outcomes("report") == ["success"] * 2


def test_a_round_that_only_the_later_upstream_broke_does_not_cost_the_next_cycle():
    sim = Chains(task("early", "0 2 * * *"), task("late", "30 2 * * *"))
    sim.until(MIDNIGHT + 2 * HOUR + 15 * MINUTE)
    sim.define(task("report", ["early", "late"]))
    sim.failing = {"late"}
    sim.advance(HOUR)
    sim.failing = set()
    sim.advance(DAY)
    assert sim.pairs("report", MIDNIGHT) == [night(1)]


def test_a_spare_run_by_hand_does_not_shift_the_cycles():
    sim = nightly()
    sim.trigger("late")
    sim.until(MIDNIGHT + 2 * DAY)
    assert sim.pairs("report", MIDNIGHT) == [night(0), night(1)]


@pytest.mark.parametrize(
    ("second", "order", "gap"),
    [
        ("0 23 * * *", "ab", -3 * HOUR),
        ("0 16 * * *", "ab", 14 * HOUR),
        ("0 16 * * *", "ba", -10 * HOUR),
    ],
)
def test_close_fires_make_a_cycle_and_distant_ones_go_by_the_order_of_after(second, order, gap):
    sim = Chains(task("a", "0 2 * * *"), task("b", second), task("report", list(order)))
    sim.advance(4 * DAY)
    assert {b - a for a, b in sim.pairs("report")} == {gap}


def test_a_repair_completes_the_round_until_an_upstream_comes_due_again():
    sim = nightly()
    sim.failing = {"early"}
    sim.until(MIDNIGHT + 9 * HOUR)
    sim.restart()
    sim.failing = set()
    sim.trigger("early")
    assert sim.outcomes("report") == ['"early" failed', "success"]
    sim.failing = {"early"}
    sim.until(MIDNIGHT + 2 * DAY + 2 * HOUR + MINUTE)  # it has failed twice more; late is to come
    sim.failing = set()
    sim.trigger("early")
    assert sim.outcomes("report")[2:] == ['"early" failed'] * 2
    sim.advance(HOUR)
    assert sim.pairs("report", MIDNIGHT)[-1][1] == night(2)[1]


def test_a_follower_waits_for_one_run_of_a_busy_upstream():
    sim = Chains(
        task("busy", MINUTE, overlap="queue"),
        task("daily", DAY),
        task("report", ["busy", "daily"]),
        busy=70 * SECOND,
    )
    sim.until(MIDNIGHT + 5 * MINUTE)
    [report] = [row for row in sim.rows("report") if row.status == "success"]
    used = sim.disk.history[min(report.request.link.upstream_runs)]
    assert used.task == "busy" and used.started_at <= MIDNIGHT + 200 < used.ended_at
    assert report.started_at - used.ended_at < SECOND


def test_an_upstream_that_is_removed_is_waited_for_no_longer():
    sim = Chains(task("a", HOUR, jitter=30 * MINUTE), task("b"), task("c", ["a", "b"]))
    sim.until(START + 2 * HOUR + 1)
    sim.trigger("b", wait=SECOND)
    assert sim.outcomes("c") == []
    sim.remove("a")
    sim.advance(SECOND)
    assert sim.outcomes("c") == ["success"]


def test_an_upstream_that_ends_a_cycle_late_skips_its_follower_and_says_so():
    sim = Chains(
        task("quick", 6000),
        task("slow", 6000, overlap="allow"),
        task("report", ["quick", "slow"]),
        slow=7000,
    )
    sim.advance(MINUTE)
    assert set(sim.outcomes("report")) == {'"slow" did not run'}
    assert sim.rows("report")[0].detail.endswith("it ended after the next cycle had begun")


def test_a_chain_has_one_time_and_passes_on_declared_parameters_within_one_source():
    database = Param("DB", "other")
    sim = Chains(
        task("a", HOUR, params=(Param("DB", "shop"), Param("MODE", "full"))),
        task("b", ["a"], params=(database,)),
        task("c", ["b"], params=(replace(database, choices=("other",)),)),
        task("d", ["c"]),
        task("foreign", ["a"], params=(database,), origin=Origin("elsewhere", "")),
    )
    sim.advance(HOUR + MINUTE)
    assert {row.for_time for row in sim.rows()} == {START + HOUR}
    assert [sim.rows(key)[0].params for key in ("b", "foreign")] == [
        {"DB": "shop"},
        {"DB": "other"},
    ]
    assert sim.outcomes("c") + sim.outcomes("d") == ["invalid parameters", '"c" did not run']


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("side", [False, True])
def test_a_long_chain_costs_linear_time_and_no_deep_recursion(fails, side):
    def calls(length):
        followers = [task(f"t{n}", [f"t{n - 1}"]) for n in range(1, length)]
        sim = Chains(task("t0"), *followers)
        sim.failing = {"t0"} if fails else set()
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(len(inspect.stack(0)) + 80)
        try:
            with cProfile.Profile() as profile:
                sim.trigger("t0", wait=HOUR, is_side_run=side)
        finally:
            sys.setrecursionlimit(limit)
        assert sim.outcomes(f"t{length - 1}") == ['"t0" failed' if fails else "success"]
        stats = [entry for entry in profile.getstats() if "/ngnd/" in str(entry.code)]
        return sum(entry.callcount for entry in stats)

    assert calls(500) < 5.5 * calls(100)


def diamond():
    return Chains(
        task("a", DAY, retry=Retry(1, None, Breaker(1))),
        task("other"),
        task("b", ["a"]),
        task("c", ["a"]),
        task("d", ["b", "c"]),
        task("outside", ["a", "other"]),
        c=2000,
    )


def test_a_side_run_changes_no_state_and_starts_only_its_own_chain():
    sim = diamond()
    sim.trigger("other")
    sim.failing = {"a"}
    sim.until(MIDNIGHT + HOUR)
    sim.failing = set()

    def states():
        return {
            key: replace(state, side_rounds=None) for key, state in sim.disk.task_states.items()
        }

    before = states()
    sim.trigger("a", wait=SECOND, for_time=START - 30 * DAY, is_side_run=True)
    sim.restart()
    sim.advance(MINUTE)
    assert states() == before and before["a"].failures == 1
    assert sim.pairs("d") == [(-30 * DAY, -30 * DAY)]
    assert sim.outcomes("outside") == ['"a" failed']


def test_a_run_alone_counts_for_its_own_task_only():
    sim = diamond()
    sim.failing = {"a"}
    sim.trigger("a", alone=True)
    assert [row.task for row in sim.rows()] == ["a"]
    assert sim.disk.task_states["a"].failures == 1


def test_a_backfill_runs_each_chain_once_and_in_order_through_restarts():
    sim = diamond()
    first = MIDNIGHT - 301 * DAY
    sim.behave = lambda job: (300, (job.task.key, len(sim.rows("a"))) != ("c", 7))
    sim.backfill("a", first, MIDNIGHT - 2 * DAY)
    with pytest.raises(RefusedError, match="under way"):
        sim.backfill("a", first, first)
    for _ in range(40):
        sim.advance(sim.random.randrange(3000))
        sim.restart()
    sim.advance(HOUR)
    assert sim.backfill_of("a") == ("finished", 300, 1)
    for key in "abcd":
        assert [row.for_time for row in sim.rows(key)] == [first + n * DAY for n in range(300)]
    for last, following in zip(sim.rows("d"), sim.rows("a")[1:], strict=False):
        assert last.ended_at <= following.started_at


@pytest.mark.parametrize("overlap", ["skip", "queue", "replace"])
def test_a_backfill_and_the_schedule_take_turns_and_neither_loses_a_fire(overlap):
    sim = Chains(
        task("job", MINUTE, overlap=overlap, exclusive=("db",), lock_wait=0),
        task("holder", exclusive=("db",)),
        job=20 * SECOND,
        holder=15 * SECOND,
    )
    sim.trigger("holder", wait=SECOND)
    sim.backfill("job", START - HOUR, START - 41 * MINUTE)
    sim.advance(20 * MINUTE + 30 * SECOND)
    assert sim.backfill_of("job") == ("finished", 20, 0)
    assert sim.outcomes("job") == ["success"] * 40 and sim.faults("job") == []
    spans = sorted((start.elapsed, start.ended) for start in sim.starts)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))


@pytest.mark.parametrize(
    "end",
    [
        lambda sim: sim.engine.cancel_backfill("job"),
        lambda sim: sim.engine.kill(key="job", detail="by hand"),
        lambda sim: sim.remove("job"),
    ],
    ids=["cancel", "kill", "remove"],
)
def test_a_backfill_that_is_ended_stays_ended(end):
    sim = Chains(task("job", DAY), job=SECOND)
    sim.backfill("job", START - 30 * DAY, START)
    sim.advance(2500)
    end(sim)
    sim.advance(SECOND)
    sim.define(task("job", DAY))
    sim.restart()
    sim.advance(HOUR)
    assert len(sim.starts) == 3 and sim.backfill_of("job") == ("cancelled", 2, 0)


def test_a_backfill_counts_its_fires_again_after_an_edit_and_not_at_each_fire(monkeypatch):
    sim = Chains(task("job", "0 0 * * *"), job=SECOND)
    sim.backfill("job", MIDNIGHT - 11 * DAY, MIDNIGHT - 2 * DAY)
    with monkeypatch.context() as patch:
        patch.setattr(Cron, "count", lambda *span: pytest.fail("counted again"))
        sim.advance(4500)
    assert len(sim.starts) == 5
    sim.define(task("job", "0 0,12 * * *"))
    sim.advance(MINUTE)
    assert sim.backfill_of("job") == ("finished", 15, 0)


def test_a_backfill_waits_out_claims_that_fail():
    sim = Chains(task("job", DAY))
    sim.claim_error = "the disk is full"
    sim.backfill("job", MIDNIGHT - 5 * DAY, MIDNIGHT - 3 * DAY)
    sim.advance(MINUTE)
    sim.claim_error = None
    sim.advance(MINUTE)
    assert sim.backfill_of("job") == ("finished", 3, 0) and len(sim.starts) == 3
