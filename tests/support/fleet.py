"""Hosts that share one coordinator database, and helpers for async tests."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import time

import pytest

from ngnd.core.fleet import ClaimRequest
from ngnd.core.run import MISSED, Outcome, Run, RunRequest
from ngnd.core.settings import Retention
from ngnd.core.task import FileTarget, Task
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.fleet.connections import open_connection
from ngnd.fleet.coordinator import DatabaseCoordinator
from ngnd.fleet.intervals import FleetIntervals
from ngnd.system import clock

QUICK = FleetIntervals(
    heartbeat_s=0.1,
    busy_heartbeat_s=0.05,
    silent_after_s=60,
    timeout_s=30,
    reconnect_grace_s=20,
    settle_s=0,
)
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
        errors = []

        async def run_and_clean_up():
            asyncio.get_running_loop().set_exception_handler(lambda _, fault: errors.append(fault))
            try:
                await asyncio.wait_for(test(*args, **fixtures), 120)
            finally:
                while FleetHost.open_hosts:
                    FleetHost.open_hosts.pop().coordinator.close()
                await asyncio.sleep(0)

        asyncio.run(run_and_clean_up())
        assert not errors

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
    with contextlib.closing(open_connection(url, 30)) as connection:
        return [tuple(row.values()) for row in connection.exchange([], [sql], {})[0]]


def fires(url, columns="status, host", key="job"):
    return select(
        url, f"SELECT {columns} FROM ngn_fires WHERE key = '{key}' ORDER BY scheduled_for"
    )


class FleetHost:
    """Drives one DatabaseCoordinator as an engine would, and records its callbacks."""

    open_hosts = []  # noqa: RUF012

    def __init__(
        self, url, name, *, state=None, retention=None, open_run_ids=(), first_id=1, **intervals
    ):
        self.coordinator = DatabaseCoordinator(
            url,
            host=name,
            state_dir=state and str(state),
            retention=retention or Retention(),
            intervals=QUICK._replace(**intervals),
        )
        self.killed, self.pauses, self.task_states = [], {}, {}
        self.lost, self.health_errors = [], []
        listener = self.coordinator.listener
        listener.kill_requested = self.killed.append
        listener.pause_changed = self.pauses.__setitem__
        listener.outcomes_changed = lambda key, *rest: self.task_states.__setitem__(key, rest)
        listener.fire_lost = lambda key, fire, *rest: self.lost.append((key, *rest))
        listener.health_changed = self.health_errors.append
        self.coordinator.resume(open_run_ids)
        self._ids = itertools.count(first_id)
        self.ids = {}  # by key and fire
        FleetHost.open_hosts.append(self)

    def _id(self, task, fire):
        if (task.key, fire) not in self.ids:
            self.ids[task.key, fire] = next(self._ids)
        return self.ids[task.key, fire]

    async def claim_all(self, pairs, trigger="schedule"):
        answer = asyncio.get_running_loop().create_future()
        requests = [
            ClaimRequest(task, fire, self._id(task, fire), RunRequest(trigger))
            for task, fire in pairs
        ]
        if trigger == "after":
            requests = [
                request._replace(shared_upstream=request.task.timing.keys) for request in requests
            ]
        self.coordinator.claim(requests, answer.set_result)
        assert not answer.done()
        return await answer

    async def claim_result(self, task, fire, trigger="schedule"):
        return (await self.claim_all([(task, fire)], trigger))[0]

    async def claim(self, task, fire, trigger="schedule"):
        return (await self.claim_result(task, fire, trigger)).kind

    async def renew(self, task, fire):
        answer = asyncio.get_running_loop().create_future()
        self.coordinator.claim(
            [ClaimRequest(task, fire, self._id(task, fire), is_renewal=True)], answer.set_result
        )
        return (await answer)[0].kind

    def release(self, task, fire, status="success", **fields):
        fields = {"started_at": fire, "ended_at": fire + 500, **fields}
        run = Run(self._id(task, fire), task.key, fire, status=status, **fields)
        self.coordinator.release(task, run, Outcome(status=status))

    async def end(self, task, fire, status="success", **fields):
        self.release(task, fire, status, **fields)
        await self.flush()

    async def run(self, task, fire, status="success", trigger="schedule"):
        assert await self.claim(task, fire, trigger) == "won"
        await self.end(task, fire, status)

    def skip(self, task, fire, count=1, reason=MISSED):
        run = Run(self._id(task, fire), task.key, fire, status="skipped", skip_reason=reason)
        run.fires, run.ended_at = count, max(clock.now(), fire + count * 1000)
        self.coordinator.report_skipped(task, run)

    async def flush(self):
        await self.coordinator.flush(leaving=False)

    def die(self):
        FleetHost.open_hosts.remove(self)
        self.coordinator.close()
