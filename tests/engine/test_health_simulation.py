"""After every random step, each task's state is what its rows in the history call for.

The model knows only the rows, the definitions and what an operator did. It is written from the
table in ngn(1), and shares no code with the engine's faults.
"""

from collections import Counter
from dataclasses import replace

import pytest

from ngnd.core.health import task_health
from ngnd.core.run import Pause
from ngnd.core.task import Breaker, FileTarget, Notify, Retry, Task
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.scheduler.health import scheduled_task_facts
from tests.support import SOAK
from tests.support.simulation import START, Simulation

MINUTE, HOUR = 60_000, 3_600_000
QUARTER_HOUR = 15 * MINUTE
PERIODS = {"often": 4 * MINUTE, "limit": QUARTER_HOUR, "hourly": HOUR, "rare": 6 * HOUR}
UNASKED = ("missed", "previous run", "lock ", "circuit open", "could not be", "too many fires")


def was_dropped(row):
    if row.skip_reason == "called off":
        return row.detail.startswith("replaced")
    if row.trigger == "manual" and row.skip_reason.startswith("previous run"):
        return False
    return row.skip_reason.startswith(UNASKED)


class TaskModel:
    """One task's state, worked out by replaying its finished rows and its acknowledgements."""

    def __init__(self, task):
        self.period, self.stale_after = PERIODS[task.key], task.notify.stale
        self.failing, self.first_drop = False, None
        self.last_success, self.stale_from = 0, START

    def add_row(self, row):
        if row.retried:
            return
        if row.status == "success":
            self.failing, self.first_drop = False, None
            self.last_success = self.stale_from = row.ended_at
        elif row.status == "failure" or row.attempt > 1:
            self.failing = True
        elif was_dropped(row):
            self.add_drop(row)

    def add_drop(self, row):
        dropped_at = row.ended_at
        if row.skip_reason in ("missed", "could not be claimed"):
            if row.scheduled_for + (row.fires - 1) * self.period <= self.last_success:
                return
            dropped_at = max(row.due_at, self.last_success)
        next_fire = row.scheduled_for - row.scheduled_for % self.period + self.period
        if next_fire - row.scheduled_for > QUARTER_HOUR:
            dropped_at -= QUARTER_HOUR
        self.first_drop = min(dropped_at, self.first_drop or dropped_at)

    def acknowledge(self, at):
        if self.is_behind(at):
            self.first_drop = None
        if self.is_stale(at):
            self.stale_from = at
        self.failing = False

    def is_behind(self, now):
        return self.first_drop is not None and now - self.first_drop >= QUARTER_HOUR

    def is_stale(self, now):
        return self.stale_after is not None and now - self.stale_from >= self.stale_after


class OperatedSimulation(Simulation):
    """A simulation with downtime, held locks, failures and an operator, over days."""

    def __init__(self, seed):
        super().__init__(seed, max_running=None if seed % 3 else 2)
        self.write_times = [0, 2, 40]
        self.behave = lambda start: (
            self.random.choice([500, 500, 500, 3 * MINUTE, 50 * MINUTE, 5 * HOUR]) + 7,
            self.random.random() < 0.8,
        )
        self.acks = []  # each with its key, its time and the rows that had ended by then
        self.define(*map(self.random_task, PERIODS))
        self.start().advance(100)

    def random_task(self, key):
        pick = self.random.choice
        stale = self.tasks[key].notify.stale if key in self.tasks else pick([None, 2 * HOUR])
        return Task(
            key=key,
            timing=IntervalTrigger(PERIODS[key]),
            target=FileTarget(("true",)),
            overlap=pick(["skip", "allow", "queue", "replace"]),
            catch_up=pick(["none", "none", "last", "all"]),
            exclusive=pick([(), (), ("a",)]),
            lock_wait=pick([0, 5 * MINUTE]),
            retry=pick([Retry(), Retry(3, MINUTE), Retry(1, None, Breaker(2, 4))]),
            notify=Notify(to=("ops",), stale=stale),
        )

    def act(self):
        pick = self.random.choice
        self.advance(pick([1, 1000, MINUTE, 7 * MINUTE, QUARTER_HOUR, 70 * MINUTE]))
        actions = [self.edit, self.restart, self.toggle_pause, self.engine.trigger, self.kill]
        pick([*actions, self.acknowledge, self.break_claims])(pick(list(PERIODS)))

    def edit(self, key):
        self.define(self.random_task(key))

    def restart(self, key):
        self.cut_power() if self.random.random() < 0.2 else self.crash()
        self.advance(self.random.choice([1, 70_000, 20 * MINUTE, 7 * HOUR]))
        self.start().advance(0)

    def toggle_pause(self, key):
        if self.engine.context.pauses:
            self.engine.resume(list(self.engine.context.pauses))
        else:
            self.engine.pause(key, Pause(self.now()))

    def kill(self, key):
        self.engine.kill(key=key, detail="by hand")

    def acknowledge(self, key):
        self.store.flush()
        self.acks.append((key, self.now(), {row.id for row in self.rows(key) if row.over}))
        self.engine.faults.acknowledge(self.engine.tasks[key], "")

    def break_claims(self, key):
        self.claim_error = "the disk is full"
        self.advance(self.random.choice([5 * MINUTE, HOUR]))
        self.claim_error = None

    def expected_state(self, key):
        model, rows = TaskModel(self.tasks[key]), self.rows(key)
        ended = sorted((row for row in rows if row.over), key=lambda row: (row.ended_at, row.id))
        for acked_key, at, ended_by_then in self.acks:
            if acked_key == key:
                for row in (row for row in ended if row.id in ended_by_then):
                    model.add_row(row)
                ended = [row for row in ended if row.id not in ended_by_then]
                model.acknowledge(at)
        for row in ended:
            model.add_row(row)
        applies = {
            "failing": model.failing,
            "behind": model.is_behind(self.now()),
            "stale": model.is_stale(self.now()),
            "paused": key in self.disk.pauses,
            "retrying": any(row.attempt > 1 and not row.over for row in rows),
            "running": any(row.status == "running" for row in rows),
        }
        return next((state for state, is_so in applies.items() if is_so), "ok")

    def stored_state(self, key):
        """The state that follows from what is on disk, and so from what a restart would keep."""
        scheduled = replace(self.engine.tasks[key], task_state=self.disk.task_states[key])
        return task_health(scheduled_task_facts(scheduled, self.disk.pauses), self.now())


def check_states(seed):
    sim, seen = OperatedSimulation(seed), Counter()
    for step in range(100):
        sim.act()
        sim.store.flush()
        for key in PERIODS:
            state = sim.stored_state(key)
            assert state == sim.expected_state(key), (step, key, sim.rows(key)[-5:])
            seen[state] += 1
    return seen


@pytest.mark.parametrize("first_seed", range(0, 600 if SOAK else 12, 6))
def test_a_state_always_says_whether_the_work_was_done(first_seed):
    seen = sum(map(check_states, range(first_seed, first_seed + 6)), Counter())
    assert seen.keys() >= {"failing", "behind", "paused", "running", "ok"}
