"""Over random graphs, periods and failures, no follower mixes rounds or is starved."""

from collections import defaultdict

import pytest

from ngnd.core.task import FileTarget, Retry, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.cron import CronTrigger
from tests.support import SOAK
from tests.support.simulation import Simulation

PERIODS_S = (20, 30, 60)
SEEDS = range(400 if SOAK else 12)


class RandomGraph(Simulation):
    """Scheduled tasks, some of them staggered, and several layers of followers.

    With `rough`, jobs can outlast their period, and there are outages and runs by hand.
    """

    def __init__(self, seed, *, rough):
        super().__init__(seed)
        self.rough, self.failure_rate = rough, 0.15
        self.period_ms = {}  # by key; None for a follower whose upstreams have several
        self.behave = self.random_job
        pick = self.random.choice
        periods = self.random.sample(PERIODS_S, pick([1, 2, 2]))
        for number in range(pick([2, 3, 4])):
            period = pick(periods)
            timing = CronTrigger(f"{pick([0, 0, 2, 4])}-59/{period} * * * * *")
            self.add(f"root{number}", timing, period * 1000)
        self.followers = [f"follower{number}" for number in range(pick([2, 4, 6]))]
        for key in self.followers:
            upstream = self.random.sample(
                sorted(self.tasks), pick([1, 2, 2, min(3, len(self.tasks))])
            )
            periods = {self.period_ms[each] for each in upstream}
            self.add(
                key, AfterTrigger(tuple(upstream)), periods.pop() if len(periods) == 1 else None
            )
        self.advance(self.random.randrange(60_000))  # so that it may start in mid-cycle
        self.start()

    def add(self, key, timing, period_ms):
        pick = self.random.choice
        self.period_ms[key] = period_ms
        overlap = pick(["skip", "queue", "allow"] if self.rough else ["queue"])
        retry = pick([Retry(), Retry(2, 100)])
        target = FileTarget(("true",))
        self.define(Task(key=key, timing=timing, target=target, overlap=overlap, retry=retry))

    def random_job(self, start):
        lengths = [1, 50, 400, 900]
        if self.rough and self.failure_rate:
            lengths += [1, 50, 5000, 35_000]
        return self.random.choice(lengths), self.random.random() >= self.failure_rate

    def run(self):
        pick = self.random.choice
        for _ in range(80):
            self.advance(self.random.randrange(15_000))
            if pick([True, False, False]):
                self.crash()
                self.advance(pick([0, 0, 3000, 100_000]) if self.rough else 0)
                self.start()
            elif self.rough and pick([True, False, False]):
                self.engine.trigger(pick(sorted(self.tasks)))
        self.failure_rate = 0
        self.advance(240_000)
        self.calm_since = self.now()
        self.advance(240_000)
        self.last_attempts = {row.retry_of or row.id: row for row in self.rows()}

    def upstream_of(self, row):
        link = row.request.link
        return [self.last_attempts[fire_id] for fire_id in link.upstream_runs] if link else []

    def fires(self, key):
        """The follower's own fires, which are those that a round called for."""
        rows = [row for row in self.rows(key) if row.trigger == "after" and row.attempt == 1]
        return [row for row in rows if row.request.blocked_by is None]

    def scheduled_ancestors(self, row):
        """The scheduled fires that a run's data comes from, by way of tasks with one period."""
        if row.trigger == "schedule":
            return [row]
        if not self.period_ms[row.task] or self.follows_run_in_no_cycle(row):
            return []
        return [each for run in self.upstream_of(row) for each in self.scheduled_ancestors(run)]

    def follows_run_in_no_cycle(self, row):
        """That is a run by hand of a follower, or of a staggered task ahead of its own fire."""
        if row.trigger == "manual" and row.task in self.followers:
            return True
        if row.trigger == "manual":
            own_fire = self.tasks[row.task].timing.calendar.last_until(row.for_time)
            period = self.period_ms[row.task]
            return own_fire // period < row.for_time // period
        return any(map(self.follows_run_in_no_cycle, self.upstream_of(row)))

    def check_no_mixed_rounds(self, key):
        used = []
        for row in self.fires(key):
            upstream = self.upstream_of(row)
            assert sorted(run.task for run in upstream) == sorted(self.tasks[key].timing.upstream)
            assert {run.status for run in upstream} == {"success"}
            assert row.for_time == max(run.for_time for run in upstream)
            used += [run.id for run in upstream]
            cycles = defaultdict(set)
            for run in upstream:
                for root in self.scheduled_ancestors(run):
                    period = self.period_ms[root.task]
                    cycles[period].add(root.scheduled_for // period)
                failures = [each for each in self.rows(run.task) if each.status == "failure"]
                assert not any(
                    run.ended_at < each.ended_at < row.due_at and not each.retried
                    for each in failures
                ), "it used a success that a failure had replaced"
            assert all(len(each) == 1 for each in cycles.values()), f"run {row.id} mixes cycles"
        assert len(used) == len(set(used)), "a success was used twice"

    def check_not_starved(self, key):
        """Once all is well, it runs about as often as its rarest upstream."""

        def successes(task):
            rows = self.rows(task)
            return sum(row.status == "success" and row.due_at > self.calm_since for row in rows)

        rarest = min(successes(upstream) for upstream in self.tasks[key].timing.upstream)
        assert successes(key) >= max(rarest - 1, 2)

    def check_every_good_cycle_fires(self, key):
        period = self.period_ms[key]

        def cycles(rows):
            return {row.for_time // period for row in rows if row.for_time < self.calm_since}

        good = set.intersection(
            *(
                cycles(row for row in self.rows(upstream) if row.status == "success")
                for upstream in self.tasks[key].timing.upstream
            )
        )
        last = self.calm_since // period
        assert cycles(self.fires(key)) - {last} == good - {last}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rough", [False, True], ids=["failures", "outages and overruns"])
def test_no_follower_mixes_rounds_or_is_starved(seed, rough):
    sim = RandomGraph(seed, rough=rough)
    sim.run()
    for key in sim.followers:
        sim.check_no_mixed_rounds(key)
        sim.check_not_starved(key)
        if sim.period_ms[key] and not rough:
            sim.check_every_good_cycle_fires(key)
