"""Arbiters on one coordinator, driven by hand as engines would drive them."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import time

import pytest

from ngnd.core.fleet import ClaimRequest
from ngnd.core.run import MISSED, Outcome, Run
from ngnd.core.settings import Retention
from ngnd.core.task import FileTarget, Task
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.fleet.coordinator import DatabaseCoordinator
from ngnd.fleet.links import open_link
from ngnd.fleet.pace import Pace
from ngnd.system import clock

QUICK = Pace(beat=0.1, busy_beat=0.05, silence=60, patience=30, grace=20, settle=0)
T0 = (clock.now() - 3_600_000) // 1000 * 1000  # an hour ago, on the second


def task(key="job", **fields):
    return Task(
        key=key, target=FileTarget(("true",)), **{"timing": IntervalTrigger(1000), **fields}
    )


def at(second):
    return T0 + second * 1000


def on_a_loop(test):
    """Run an `async def` test. What a callback raises fails it too."""

    @functools.wraps(test)
    def run(*args, **fixtures):
        faults = []

        async def whole():
            asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
            try:
                await asyncio.wait_for(test(*args, **fixtures), 120)
            finally:
                while Host.living:
                    Host.living.pop().coordinator.close()
                await asyncio.sleep(0)

        asyncio.run(whole())
        assert not faults

    return run


async def until(condition, what="a condition", seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        if time.monotonic() > deadline:
            pytest.fail(f"gave up after {seconds} s waiting for {what}")
        await asyncio.sleep(0.01)


def select(url, sql):
    with contextlib.closing(open_link(url, 30)) as link:
        return [tuple(row.values()) for row in link.exchange([], [sql], {})[0]]


def fires(url, columns="status, host", key="job"):
    return select(
        url, f"SELECT {columns} FROM ngn_fires WHERE key = '{key}' ORDER BY scheduled_for"
    )


class Host:
    living = []  # noqa: RUF012

    def __init__(self, url, name, *, state=None, retention=None, holding=(), first_id=1, **pace):
        self.coordinator = DatabaseCoordinator(
            url,
            host=name,
            state=state and str(state),
            retention=retention or Retention(),
            pace=QUICK._replace(**pace),
        )
        self.killed, self.pauses, self.task_states = [], {}, {}
        self.coordinator.on_kill = self.killed.append
        self.coordinator.on_pause = self.pauses.__setitem__
        self.coordinator.on_task_state = lambda key, *rest: self.task_states.__setitem__(key, rest)
        self.lost, self.health_errors = [], []
        self.coordinator.on_lost = lambda *facts: self.lost.append(facts)
        self.coordinator.on_health_error = self.health_errors.append
        self.coordinator.resume(holding)
        self._ids = itertools.count(first_id)
        self.ids = {}  # by key and fire
        Host.living.append(self)

    def _id(self, task, fire):
        if (task.key, fire) not in self.ids:
            self.ids[task.key, fire] = next(self._ids)
        return self.ids[task.key, fire]

    async def bid_all(self, pairs, trigger="schedule"):
        answer = asyncio.get_running_loop().create_future()
        bids = [ClaimRequest(task, fire, self._id(task, fire), trigger) for task, fire in pairs]
        if trigger == "after":
            bids = [bid._replace(needs=bid.task.timing.keys) for bid in bids]
        self.coordinator.claim(bids, answer.set_result)
        assert not answer.done()
        return await answer

    async def verdict(self, task, fire, trigger="schedule"):
        return (await self.bid_all([(task, fire)], trigger))[0]

    async def bid(self, task, fire, trigger="schedule"):
        return (await self.verdict(task, fire, trigger)).kind

    async def renew(self, task, fire):
        answer = asyncio.get_running_loop().create_future()
        self.coordinator.claim(
            [ClaimRequest(task, fire, self._id(task, fire), renews=True)], answer.set_result
        )
        return (await answer)[0].kind

    def release(self, task, fire, status="success", **facts):
        facts = {"started_at": fire, "ended_at": fire + 500, **facts}
        run = Run(self._id(task, fire), task.key, fire, status=status, **facts)
        self.coordinator.release(task, run, Outcome(status=status))

    async def end(self, task, fire, status="success", **facts):
        self.release(task, fire, status, **facts)
        await self.flush()

    async def run(self, task, fire, status="success", trigger="schedule"):
        assert await self.bid(task, fire, trigger) == "won"
        await self.end(task, fire, status)

    def skip(self, task, fire, count=1, reason=MISSED):
        run = Run(self._id(task, fire), task.key, fire, status="skipped", skip_reason=reason)
        run.fires, run.ended_at = count, max(clock.now(), fire + count * 1000)
        self.coordinator.passed(task, run)

    async def flush(self):
        await self.coordinator.flush(leaving=False)

    def die(self):
        Host.living.remove(self)
        self.coordinator.close()
