"""Promises 1, 2 and 5, through random edits, restarts, clock steps and run lengths."""

from collections import Counter
from dataclasses import replace

import pytest

from ngnd.core.run import Pause
from ngnd.core.task import Breaker, FileTarget, Retry, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.cron import CronTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.core.triggers.manual import ManualTrigger
from tests.support import SOAK
from tests.support.simulation import START, Simulation

TIMINGS = [
    IntervalTrigger(1000),
    IntervalTrigger(2000),
    IntervalTrigger(3000),
    CronTrigger("*/2 * * * * *"),
]
STEADY = ["steady-1", "steady-2", "steady-3"]  # never rescheduled, so every fire can be counted
CHANGING = ["changing-1", "changing-2", "changing-3"]
BYSTANDER = Task(
    key="bystander", timing=IntervalTrigger(1000), target=FileTarget(("true",)), overlap="allow"
)


class FaultInjector(Simulation):
    """A simulation that makes random changes and faults, and checks each start as it happens."""

    def __init__(self, seed):
        super().__init__(seed, max_running=None if seed % 3 else 3)
        self.prepare_times, self.write_times = [1, 10, 10, 50, 450], [0, 2, 40]
        self.behave, self.on_start = self.random_job, self.check_start
        self.power_cuts = seed % 2
        self.seen, self.paused = set(), set()
        self.edited_at = Counter()
        self.before_tick = Counter()  # what landed between a scope's making and its tick
        self.define(BYSTANDER)
        for key, timing in zip(STEADY, TIMINGS[1:], strict=True):
            self.define(self.random_task(key, timing, jitter=self.random.choice([0, 700])))
        self.start()
        self.advance(100)

    def random_task(self, key, timing, **fixed):
        pick = self.random.choice
        return Task(
            key=key,
            timing=timing,
            target=FileTarget(("true",)),
            description=f"version {next(self.serial)}",
            overlap=pick(["skip", "allow", "queue", "replace"]),
            catch_up=pick(["none", "last", "all"]),
            grace=pick([0, 5000, 60_000]),
            exclusive=pick([(), (), ("a",), ("a", "b"), ("b",)]),
            lock_wait=pick([0, 1500]),
            retry=pick([Retry(), Retry(3, 200), Retry(2), Retry(1, None, Breaker(2, 4))]),
            cascade=pick(["drain", "stop"]),
            **fixed,
        )

    def random_job(self, start):
        if start.task.key == BYSTANDER.key:
            return 20, True
        return self.random.choice([1, 50, 300, 999, 1000, 2500]), self.random.random() < 0.7

    def check_start(self, start):
        key = start.task.key
        if start.trigger in ("schedule", "catch_up"):
            assert (key, start.fire, start.attempt) not in self.seen, "a fire ran twice"
            self.seen.add((key, start.fire, start.attempt))
            assert start.attempt > 1 or start.at >= start.fire, "a fire started early"
        if start.trigger == "schedule" and self.edited_at[key] < start.fire <= self.now():
            assert start.task == self.tasks.get(key), "an edit before the tick did not win"
            assert start.task.enabled and key not in self.paused
        running = [other for other in self.starts[-200:] if other.ended is None]
        assert self.max_running is None or len(running) < self.max_running
        for other in running:
            assert not set(other.task.exclusive) & set(start.task.exclusive), "a lock held twice"
            if other.task == start.task and start.attempt == other.attempt == 1:
                assert start.task.overlap == "allow", "runs overlapped"

    def act(self):
        pick = self.random.choice
        actions = [self.edit, self.edit, self.reschedule, self.remove_task, self.toggle_pause]
        actions += [self.restart, self.jump_clock, self.trigger_or_kill, self.lose_supervisor]
        if pick([True, False]):  # aim for the moment just before a tick
            self.advance((-self.now() - pick([1, 5, 150, 280])) % 1000)
        else:
            self.advance(pick([0, 1, 30, 400, 3000]))
        action, key = pick(actions), pick(STEADY + CHANGING)
        if action in (self.reschedule, self.remove_task):
            key = pick(CHANGING)
        scheduled = self.engine.tasks.get(key)
        if scheduled and scheduled.prepared and scheduled.prepared.claimed:
            self.before_tick[action.__name__] += 1
        action(key)

    def note_edit(self, key):
        self.edited_at[key] = max(self.edited_at[key], self.now())

    def edit(self, key):
        if old := self.tasks.get(key):
            self.note_edit(key)
            self.define(self.random_task(key, old.timing, jitter=old.jitter, enabled=old.enabled))

    def reschedule(self, key):
        timing = self.random.choice(
            [*TIMINGS, IntervalFromEndTrigger(700), ManualTrigger(), AfterTrigger(("steady-1",))]
        )
        self.note_edit(key)
        self.define(self.random_task(key, timing, enabled=self.random.random() < 0.8))

    def remove_task(self, key):
        self.note_edit(key)
        self.remove(key)

    def toggle_pause(self, key):
        self.note_edit(key)
        if key in self.paused:
            self.engine.resume([key])
        else:
            self.engine.pause(key, Pause(self.now()))
        self.paused ^= {key}
        self.store.flush()  # the command returns only once this is done

    def restart(self, key):
        cut = self.power_cuts and self.random.random() < 0.2
        if cut:
            self.cut_power()
        else:
            self.crash()
        self.advance(self.random.choice([0, 3, 200, 1500, 70_000]))
        self.start()

    def jump_clock(self, key):
        for each in (*STEADY, *CHANGING):  # a tick that has passed does not come again
            self.note_edit(each)
        self.step_clock(self.random.choice([-20_000, -1500, -200, 300, 1500, 20_000, 3_600_000]))

    def trigger_or_kill(self, key):
        if key in self.tasks:
            self.engine.trigger(key)
        if self.random.random() < 0.5:
            self.engine.kill(key=key, detail="by hand")

    def lose_supervisor(self, key):
        for job in list(self.jobs.values()):
            if job.task.key == key:
                job.die()

    def check_fires_accounted_for(self):
        """Every fire of a steady task, up to the cursor on disk, is in exactly one row."""
        for key in (*STEADY, BYSTANDER.key):
            rows = [
                row
                for row in self.disk.history.values()
                if row.task == key and row.attempt == 1 and row.trigger != "manual"
            ]
            cursor = self.disk.task_states[key].cursor
            assert sum(row.fires for row in rows) == self.tasks[key].timing.calendar.count(
                START, cursor
            )
            assert len({row.scheduled_for for row in rows}) == len(rows)

    def check_bystander(self):
        """Nothing done to its neighbours costs it a fire."""
        reasons = {row.skip_reason for row in self.rows(BYSTANDER.key) if row.status == "skipped"}
        allowed = {"missed", "too many fires are waiting"} if self.max_running else {"missed"}
        assert reasons <= allowed

    def finish(self):
        ahead = max(each.cursor for each in self.disk.task_states.values()) - self.now()
        self.advance(max(ahead, 0) + 30_000)
        self.engine.stop(cancel_waiting=True)
        self.advance(10_000)
        assert not self.engine.open_attempts and not self.disk.ledger
        rows = self.disk.history
        assert all(row.over for row in rows.values())
        assert self.disk.task_states[BYSTANDER.key].cursor > self.now() - 12_000
        started = {start.run_id: start for start in self.starts}
        assert len(started) == len(self.starts)
        for run_id, start in started.items():
            row = rows[run_id]
            assert (row.task, row.scheduled_for) == (start.task.key, start.fire)
            assert row.status != "skipped"
        for row in rows.values():
            assert self.power_cuts or row.reason != "lost"
            assert row.id in started or row.status == "skipped" or row.reason in ("lost", "spawn")


# With 216, a crash loses the kill of queued fires just as a newer fire starts.
@pytest.mark.parametrize("seed", range(600) if SOAK else [*range(18), 216])
def test_promises_hold_after_every_random_fault(seed):
    sim = FaultInjector(seed)
    for _ in range(250):
        sim.act()
        sim.check_fires_accounted_for()
    sim.check_bystander()
    sim.finish()
    assert len(sim.starts) > 100


def test_the_faults_land_between_a_scope_and_its_tick():
    landed = Counter()
    for seed in range(8):
        sim = FaultInjector(seed)
        for _ in range(300):
            sim.act()
        landed += sim.before_tick
    assert landed.keys() >= {"edit", "toggle_pause", "remove_task", "jump_clock", "restart"}


def test_an_unchanged_reload_loses_and_doubles_nothing():
    sim = Simulation().start()
    for _ in range(100):
        sim.define(replace(BYSTANDER))
        sim.advance(100)
    assert sim.started("bystander") == list(range(1000, 10_001, 1000))
