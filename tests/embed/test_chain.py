"""The steps, the registry, and starting and stopping."""

import asyncio
import sqlite3
import time
from datetime import UTC, datetime, timedelta

import pytest

from ngnd import Hook, LoggerHook, RefusedError, Registry, Schedule, TaskDefinition
from tests.support.fleet import on_a_loop, until
from tests.support.schedules import App, row, tasks


@on_a_loop
async def test_a_table_of_an_application_drives_its_handlers(tmp_path, caplog):
    path, paged, built = tmp_path / "app.db", [], []

    class Database:
        def __init__(self):
            built.append(self)
            self.link = sqlite3.connect(path, isolation_level=None)

        def purge(self):
            return {"deleted": self.link.execute("DELETE FROM sessions").rowcount}

    class CronTable:
        def read(self, ctx):
            return ctx.db.link.execute("SELECT * FROM crons").fetchall()

    class RowParser:
        def parse(self, entry):
            return TaskDefinition(entry[0], entry[1], {"type": "handler", "key": entry[0]})

    class Pager:
        async def notify(self, event):
            paged.append(event)

    admin = sqlite3.connect(path, isolation_level=None)
    admin.executescript(
        "CREATE TABLE sessions AS VALUES (1), (2); CREATE TABLE crons (key, expression);"
        "INSERT INTO crons VALUES ('session.cleanup', '0 0 3 * * *')"
    )
    caplog.set_level("INFO", "ngnd")
    cleanup = Registry("session.cleanup", {"db": Database}, lambda ctx: ctx.db.purge())
    AppSchedule = (
        Schedule({"db": Database})
        .source(CronTable)
        .task(RowParser)
        .registry(Registry.add(cleanup))
        .hook(Hook.combine(LoggerHook, Pager))
        .retry(2)
        .sync("100ms")
        .cascade("drain")
    )
    schedule = AppSchedule()
    assert not built
    await schedule.start()
    assert len(built) == 1 and tasks(schedule)["session.cleanup"].next_at.hour == 3
    admin.execute("UPDATE crons SET expression = '* * * * * *'")
    await until(lambda: len(paged) >= 2)
    await schedule.stop()
    assert [event.raw for event in paged[:2]] == [{"deleted": 2}, {"deleted": 0}]
    assert len(built) == 1 + len(paged)
    assert "session.cleanup succeeded" in caplog.text


@on_a_loop
async def test_each_step_gives_a_new_class_and_leaves_its_base_alone():
    app = App(row(expression="@daily"))
    base = app.chain
    branch = base.source(lambda: [row("other", expression="@daily")])
    assert isinstance(branch, type) and branch is not base
    async with base() as one, branch() as two:
        assert (list(tasks(one)), list(tasks(two))) == (["job"], ["other"])


@pytest.mark.parametrize(
    ("chain", "missing"),
    [(Schedule().task(dict), "source"), (Schedule().source(App().read), "task")],
)
@on_a_loop
async def test_start_needs_a_source_and_a_parser(chain, missing):
    with pytest.raises(RefusedError, match=rf"\.{missing}\("):
        await chain().start()


@pytest.mark.parametrize(
    ("step", "value"),
    [
        ("source", []),
        ("task", "RowParser"),
        ("registry", {"job": print}),
        ("hook", object),
        ("coordinator", print),
        ("on_error", None),
        ("retry", -1),
        ("timeout", 2.5),
        ("timeout", "soon"),
        ("sync", True),
        ("sync", 0),
        ("tick", "-1s"),
        ("cascade", "drop"),
        ("executor", "thread"),
    ],
)
def test_a_bad_step_is_refused_where_it_is_written(step, value):
    with pytest.raises((TypeError, ValueError)):
        getattr(Schedule(), step)(value)


@on_a_loop
async def test_a_token_that_cannot_be_built_fails_start():
    schedule = Schedule({"db": lambda: 1 / 0}).source(App().read).task(dict)()
    with pytest.raises(ZeroDivisionError):
        await schedule.start()
    assert not schedule.status().running


@on_a_loop
async def test_the_schedules_tokens_are_shared_and_a_handlers_are_fresh():
    async def pool():
        return object()

    app, seen = App(row()), []
    chain = (
        Schedule({"pool": pool}).source(lambda ctx: seen.append(ctx.pool) or app.rows).task(dict)
    )
    handler = Registry("job", {"link": object}, lambda ctx: (ctx.pool, ctx.link))
    async with chain.registry(handler).hook(app.notify)():
        first, second = (await app.wait_for_event()).raw, (await app.wait_for_event(count=2)).raw
    assert first[0] is second[0] is seen[0] and first[1] is not second[1]


def test_registries_are_joined_and_never_changed():
    old, new, other = Registry("a", lambda: 1), Registry("a", lambda: 2), Registry("b", lambda: 3)
    base = Registry.add(old)
    joined = base.add(other).add(new)
    assert (old.key, base.keys, joined.keys, Registry.empty().keys) == ("a", ("a",), ("a", "b"), ())
    assert (base.resolve("a")(), joined.resolve("a")(), joined.resolve("c")) == (1, 2, None)


@on_a_loop
async def test_starting_twice_fires_once_and_two_instances_fire_twice():
    app = App(job=lambda: None)
    one, two = app.chain(), app.chain()
    await asyncio.gather(one.start(), one.start())
    await one.start()
    await app.wait_for_event(count=3)
    assert len({event.scheduled_for for event in app.events}) == len(app.events)
    async with two:
        await until(lambda: len({event.scheduled_for for event in app.events}) < len(app.events))
    assert one.status().running and not two.status().running
    await one.stop()
    await one.stop()


@on_a_loop
async def test_stop_waits_for_runs_in_flight_and_their_hooks_and_leaves_nothing():
    began, go_on = asyncio.Event(), asyncio.Event()

    async def job():
        began.set()
        await go_on.wait()

    app, before = App(job=job), asyncio.all_tasks()
    schedule = app.chain.sync("50ms")()
    await schedule.start()
    await began.wait()
    stopping = asyncio.create_task(schedule.stop())
    await until(lambda: not schedule.status().running)
    assert not stopping.done()
    go_on.set()
    await stopping
    assert [event.ok for event in app.events] == [True]
    await until(lambda: asyncio.all_tasks() == before)
    async with schedule:  # and it can start again
        await app.wait_for_event(count=2)


@on_a_loop
async def test_stop_with_a_timeout_kills_what_is_left():
    app = App(row(timeout="none"), job=lambda: asyncio.sleep(600))
    schedule = app.chain()
    await schedule.start()
    await until(lambda: tasks(schedule)["job"].running)
    await schedule.stop("50ms")
    assert [event.reason for event in app.events] == ["killed"]


@on_a_loop
async def test_status():
    app = App(row("good"), row("bad"), row("off", expression="0 9 * * 1-5", enabled=False))
    schedule = app.chain.registry(Registry("good", lambda: 1).add(Registry("bad", lambda: 1 / 0)))()
    idle = schedule.status()
    assert (idle.running, idle.last_sync_at, idle.last_sync_ok, idle.tasks) == (
        False,
        None,
        None,
        [],
    )
    async with schedule:
        await app.wait_for_event("bad", 2)
        await app.wait_for_event("good", 2)
        status, (good, bad, off) = schedule.status(), tasks(schedule).values()
    assert status.running and status.last_sync_ok and status.last_sync_at <= datetime.now(UTC)
    assert good.last_ok and good.runs >= 2 and not good.failures and good.next_at > good.last_run_at
    assert bad.last_ok is False and bad.failures == bad.runs >= 2
    assert (off.enabled, off.next_at, off.runs, off.last_ok) == (False, None, 0, None)
    assert good.state in ("ok", "running")
    assert (bad.state, off.state) == ("failing", "disabled")
    assert (off.expression, off.timezone) == ("0 9 * * 1-5", "UTC")


@pytest.mark.parametrize(
    ("expression", "fits"),
    [
        ("0 */5 * * * *", lambda at: at.minute % 5 == at.second == 0),
        ("0 0 3 * * *", lambda at: (at.hour, at.minute, at.second) == (3, 0, 0)),
        ("*/30 * * * * *", lambda at: at.second in (0, 30)),
        ("0 0 9 * * 1-5", lambda at: at.hour == 9 and at.weekday() < 5),
        ("0 0 0 1 * *", lambda at: (at.day, at.hour) == (1, 0)),
        (
            "7 4 * JAN MON",
            lambda at: (at.second, at.minute, at.month, at.weekday()) == (0, 7, 1, 0),
        ),
        ("0 0 0 13 * 5", lambda at: at - datetime.now(UTC) <= timedelta(7)),
    ],
)
@on_a_loop
async def test_expressions_are_read_in_utc_whatever_the_hosts_zone(expression, fits, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Kathmandu")
        time.tzset()
        async with App(row(expression=expression)).chain() as schedule:
            at = tasks(schedule)["job"].next_at
    time.tzset()
    assert at.tzinfo is UTC and fits(at)


@on_a_loop
async def test_a_coarse_tick_makes_fires_late():
    app = App(row(every="150ms"), job=lambda: None)
    async with app.chain.tick("500ms")() as schedule:
        await app.wait_for_event(count=3)
        assert tasks(schedule)["job"].skips
    for event in app.events:
        assert event.started_at.timestamp() >= -(-event.scheduled_for.timestamp() // 0.5) * 0.5
