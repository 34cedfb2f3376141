"""Policies that need both the engine and the coordinator, with two embedded engines."""

import asyncio
import contextlib
import itertools
from datetime import timedelta

from ngnd.core.run import CIRCUIT_OPEN
from tests.support.fleet import fires, on_a_loop, until
from tests.support.schedules import App, row


@contextlib.asynccontextmanager
async def pair(url, definition, handler):
    app = App(definition, job=handler)
    async with app.chain.coordinator(url)() as one, app.chain.coordinator(url)() as two:
        yield app, one, two
        await asyncio.gather(one.stop(0), two.stop(0))


@on_a_loop
async def test_an_interval_from_the_end_is_not_doubled_and_outlives_its_host(url):
    every = {"interval": "300ms", "from": "end"}
    async with pair(url, row(every=every), lambda: asyncio.sleep(0.1)) as (app, *hosts):
        await app.wait_for_event(count=3)
        await max(hosts, key=lambda host: host.status().tasks[0].runs).stop()
        await app.wait_for_more_fires("job", 2)
    for earlier, later in itertools.pairwise(app.events):
        rest = timedelta(milliseconds=earlier.duration_ms + 300)
        assert later.started_at >= earlier.started_at + rest


@on_a_loop
async def test_replace_ends_the_old_run_before_the_new_one_starts(url):
    running, most = [], []

    async def job():
        running.append(1)
        most.append(len(running))
        try:
            await asyncio.sleep(600)
        finally:
            running.pop()

    async with pair(url, row(every="300ms", overlap="replace"), job) as (app, *hosts):
        await until(lambda: all(host.status().tasks[0].runs for host in hosts))
    assert set(most) == {1} and {event.reason for event in app.events} == {"killed"}


@on_a_loop
async def test_the_breaker_holds_back_the_whole_fleet(url):
    retry = {"attempts": 1, "breaker": {"after": 2}}
    async with pair(url, row(retry=retry), lambda: 1 / 0) as (app, *_):
        await app.wait_for_event()
        await until(lambda: fires(url, "skip_reason").count((CIRCUIT_OPEN,)) >= 15)
    assert 2 <= len(app.events) <= 10  # one host alone would have made 5 or 6


@on_a_loop
async def test_a_coordinator_of_ones_own_is_not_asked_again_for_a_retry():
    asked, tries, released = [], [], []

    class Own:
        def claim(self, key, scheduled_for):
            asked.append(scheduled_for)
            return len(asked) == 1

        def release(self, key, scheduled_for, event):
            released.append(scheduled_for)

    def job():
        tries.append(1)
        raise ValueError

    app = App(row(every="2s", retry={"attempts": 2, "delay": "10ms"}), job=job)
    async with app.chain.coordinator(Own)():
        await until(lambda: released)
    assert len(tries) == 2 and asked.count(released[0]) == 1
