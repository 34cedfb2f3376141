"""Targets, events, retries, timeouts, hooks and coordinators."""

import asyncio
import sqlite3
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from ngnd import Hook, LoggerHook, RefusedError, Registry, Schedule, TaskEvent
from ngnd.embed import callbacks
from tests.support import postgres
from tests.support.fleet import on_a_loop, until
from tests.support.schedules import App, row, tasks

QUICK_RETRY = {"attempts": 3, "delay": "10ms"}


def fail():
    raise LookupError("no such customer")


async def answer():
    return 42


@pytest.mark.parametrize("handler", [lambda: 42, answer, lambda ctx: answer()])
@on_a_loop
async def test_what_a_handler_returns_is_the_events_raw(handler):
    app = App(job=handler)
    async with app.chain():
        event = await app.wait_for_event()
    assert (event.ok, event.raw, event.attempt, event.reason, event.detail) == (
        True,
        42,
        1,
        None,
        None,
    )
    assert event.scheduled_for.microsecond % 100_000 == 0
    assert event.started_at >= event.scheduled_for and event.duration_ms >= 0


async def leave():
    sys.exit(3)


@pytest.mark.parametrize(
    ("handler", "kind"),
    [(fail, LookupError), (lambda: sys.exit(3), SystemExit), (leave, SystemExit)],
)
@on_a_loop
async def test_what_a_handler_raises_fails_only_its_run(handler, kind):
    app = App(job=handler)
    async with app.chain():
        event = await app.wait_for_event(count=2)
    assert event.reason == "throw" and isinstance(event.raw, kind) and kind.__name__ in event.detail


@on_a_loop
async def test_a_failure_that_nobody_listens_for_is_logged(caplog):
    async with Schedule().source(lambda: [row()]).task(dict).registry(Registry("job", fail))():
        await until(lambda: "no such customer" in caplog.text)


@on_a_loop
async def test_a_key_with_no_handler_is_reported():
    app, missing = App(row("nightly", target={"type": "handler", "key": "gone"})), []
    async with app.chain.retry(2).not_found(lambda key, task: missing.append((key, task.key)))():
        event = await app.wait_for_event("nightly")
    assert missing[0] == ("gone", "nightly") and app.errors[0] == event
    assert (event.ok, event.attempt) == (False, 1) and '"gone"' in event.detail


@on_a_loop
async def test_on_error_gets_each_attempt_and_the_hook_gets_the_last():
    app = App(row(every="1s", retry=QUICK_RETRY), row("own", retry=0), job=fail, own=fail)
    async with app.chain.retry(5)():
        await until(lambda: any(event.attempt == 3 for event in app.events_of("job")))
    final = next(event for event in app.events_of("job") if event.attempt == 3)
    same_fire = [
        e
        for e in app.errors + app.events
        if (e.key, e.scheduled_for) == ("job", final.scheduled_for)
    ]
    assert [event.attempt for event in same_fire] == [1, 2, 3, 3]
    assert {event.attempt for event in app.events_of("own")} == {1}


@on_a_loop
async def test_retries_back_off_and_stop_cancels_one_that_waits():
    app = App(row(every={"interval": "100ms", "from": "end"}), job=fail)
    async with app.chain.retry(2)():
        first, second = await until(lambda: len(app.errors) == 2 and app.errors)
        assert second.started_at - first.started_at >= timedelta(seconds=2) and not app.events
    assert app.events == [second] and len(app.errors) == 2


@on_a_loop
async def test_a_timeout_cancels_an_async_handler():
    cancelled = []

    async def job():
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.append(True)

    app = App(row(every={"interval": "100ms", "from": "end"}, retry=QUICK_RETRY), job=job)
    async with app.chain.timeout("30ms")():
        event = await app.wait_for_event()
    assert (event.reason, event.attempt) == ("timeout", 3) and len(cancelled) >= 3


@on_a_loop
async def test_a_sync_handler_that_times_out_counts_as_running_until_it_returns():
    go_on, calls = threading.Event(), []
    app = App(
        row(timeout="50ms"), row("clock"), job=lambda: calls.append(1) or go_on.wait(), clock=answer
    )
    async with app.chain() as schedule:
        assert (await app.wait_for_event()).reason == "timeout"
        await app.wait_for_more_fires()
        job = tasks(schedule)["job"]
        assert job.running and job.skips and len(calls) == 1
        go_on.set()
        await until(lambda: any(event.ok for event in app.events_of("job")))


@on_a_loop
async def test_hung_handlers_do_not_starve_the_others():
    go_on, stuck = threading.Event(), []
    hung = [row(f"hung{n}", target={"type": "handler", "key": "hang"}) for n in range(80)]
    app = App(*hung, row("clock"), hang=lambda: stuck.append(1) or go_on.wait(), clock=lambda: 1)
    async with app.chain():
        await until(lambda: len(stuck) == 80)
        await app.wait_for_more_fires()
        go_on.set()


@on_a_loop
async def test_a_slow_run_is_not_overlapped_and_does_not_shift_its_schedule():
    app = App(job=lambda: asyncio.sleep(0.25))
    async with app.chain() as schedule:
        first, second = await app.wait_for_event(), await app.wait_for_event(count=2)
        assert tasks(schedule)["job"].skips >= 2
    assert second.started_at >= first.started_at + timedelta(milliseconds=first.duration_ms)
    assert second.scheduled_for.microsecond % 100_000 == 0


@on_a_loop
async def test_file_targets_give_their_stdout_and_are_killed_as_a_tree(tmp_path):
    script = f"setsid sleep 600 & echo $! >> {tmp_path}/pids; wait"
    app = App(
        row("echo", every="1s", target={"type": "file", "path": "echo", "args": ["a  b", "$x"]}),
        row("fails", every="1s", command="echo out; echo err >&2; exit 3"),
        row("hangs", every="1s", command=script, timeout="1s"),
    )
    async with app.chain.executor("process")():
        echo, fails, hangs = [await app.wait_for_event(key) for key in ("echo", "fails", "hangs")]
    assert (echo.ok, echo.raw) == (True, "a  b $x")
    assert (fails.reason, fails.raw, hangs.reason) == ("exit", "out", "timeout")
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@on_a_loop
async def test_steps_and_finally_run_under_a_schedule():
    steps = [{"name": "a", "command": "echo 1", "output": "A"}, {"name": "b", "command": "echo $A"}]
    app = App({"key": "job", "every": "1s", "steps": steps, "finally": "echo $NGN_STATUS"})
    async with app.chain.executor("process")():
        event = await app.wait_for_event()
    assert (event.ok, event.raw) == (True, "1\n1\nsuccess")


@on_a_loop
async def test_api_targets_give_their_body_and_fail_outside_2xx():
    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(int(self.path[1:]))
            self.end_headers()
            self.wfile.write(b"said " + self.path.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        app = App(
            *(
                row(f"to{n}", every="1s", target={"type": "api", "url": f"{base}/{n}"})
                for n in (200, 503)
            )
        )
        async with app.chain.executor("process")():
            good, bad = await app.wait_for_event("to200"), await app.wait_for_event("to503")
        server.shutdown()
    assert (good.ok, good.raw, bad.reason, bad.raw) == (True, "said /200", "status", "said /503")


@on_a_loop
async def test_combined_hooks_run_side_by_side_and_none_can_harm_another(monkeypatch, caplog):
    monkeypatch.setattr(callbacks, "CALL_TIMEOUT_S", 0.3)
    app, never = App(job=answer), threading.Event()

    class Throws:
        def notify(self, event):
            raise RuntimeError("the pager is down")

    async def hangs(event):
        await asyncio.Event().wait()

    hook = Hook.combine(Throws, Hook.combine(hangs, lambda event: never.wait()), app.notify)
    async with app.chain.hook(hook)():
        event = await app.wait_for_event(count=6)
    never.set()
    assert "the pager is down" in caplog.text and "hangs failed: TimeoutError" in caplog.text
    await Hook.combine(Throws, app.notify)().notify(event)
    assert app.events[-1] is event


def test_the_logger_hook_keeps_an_event_on_one_line(caplog):
    LoggerHook().notify(TaskEvent("job", None, None, 12, 2, False, "exit", "one\ntwo"))
    [record] = caplog.records
    assert record.levelname == "ERROR" and "\n" not in record.message and "exit" in record.message


@on_a_loop
async def test_a_custom_coordinator_lets_each_fire_run_once():
    url = postgres.shared().database()
    postgres.query(
        url, "CREATE TABLE cron_runs (key text, at timestamptz, ok bool, PRIMARY KEY (key, at))"
    )

    class PgCoordinator:
        def claim(self, key, scheduled_for):
            sql = "INSERT INTO cron_runs VALUES (%s, %s) ON CONFLICT DO NOTHING RETURNING 1"
            return postgres.query(url, sql, [key, scheduled_for])

        async def release(self, key, scheduled_for, event):
            sql = "UPDATE cron_runs SET ok = %s WHERE key = %s AND at = %s"
            await asyncio.to_thread(postgres.query, url, sql, [event.ok, key, scheduled_for])

    app = App(row(every="250ms"), job=answer)
    chain = app.chain.coordinator(PgCoordinator)
    async with chain(), chain():
        await app.wait_for_event(count=4)
    ran = sorted(event.scheduled_for for event in app.events if event.ok)
    assert ran == [
        at for (at,) in postgres.query(url, "SELECT at FROM cron_runs WHERE ok ORDER BY 1")
    ]


@pytest.mark.parametrize("claim", [fail, lambda: asyncio.Event().wait()], ids=["throws", "hangs"])
@on_a_loop
async def test_a_fire_that_cannot_be_claimed_does_not_run(claim, monkeypatch):
    monkeypatch.setattr(callbacks, "CALL_TIMEOUT_S", 0.1)

    class Broken:
        def claim(self, key, scheduled_for):
            return claim()

        release = print

    app = App(job=answer)
    async with app.chain.coordinator(Broken())():
        await until(lambda: len(app.errors) >= 2)
    assert not app.events and "could not claim job" in app.errors[0].detail


@on_a_loop
async def test_instances_share_their_work_through_a_url(tmp_path):
    going, overlaps = [], []

    async def locked():
        overlaps.extend(going)
        going.append(1)
        await asyncio.sleep(0.03)
        going.pop()

    shared = {"target": {"type": "handler", "key": "locked"}, "exclusive": "x", "lock_wait": "5s"}
    rows = row(), row("p", every="500ms", **shared), row("q", every="500ms", **shared)
    apps = [
        App(*rows, row("each", each_host=True), job=answer, each=answer, locked=locked)
        for _ in "ab"
    ]
    one, two = (app.chain.coordinator(f"sqlite:{tmp_path}/fleet.db")() for app in apps)
    async with one, two:
        for app in apps:
            await app.wait_for_event(count=3)
        await until(lambda: all(sum(len(app.events_of(key)) for app in apps) > 1 for key in "pq"))
    ran = [(e.key, e.scheduled_for) for app in apps for e in app.events if e.key != "each"]
    assert len(ran) == len(set(ran)) and not overlaps
    assert set.intersection(*({e.scheduled_for for e in app.events_of("each")} for app in apps))


@on_a_loop
async def test_a_history_is_written_when_asked_for_and_by_one_schedule(tmp_path):
    app = App(job=lambda: {"pages": 3})
    chain = app.chain.executor("process").history(tmp_path / "runs.sqlite")
    for count in (2, 4):
        async with chain():
            with pytest.raises(RefusedError, match="another schedule"):
                await chain().start()
            await app.wait_for_more_fires("job", count)
    rows = sqlite3.connect(tmp_path / "runs.sqlite").execute(
        "SELECT status, result, executor FROM task_runs WHERE status != 'skipped'"
    )
    assert rows.fetchall() == [("success", '{"pages": 3}', "inline")] * len(app.events)


@on_a_loop
async def test_each_handler_times_out_by_its_own_limit():
    hang = {"target": {"type": "handler", "key": "hang"}}
    rows = [row(key, timeout=key, **hang) for key in ("10m", "300ms", "50ms")]
    app = App(*rows, hang=lambda: asyncio.sleep(600))
    async with app.chain() as schedule:
        assert (await app.wait_for_event("300ms")).duration_ms >= 299
        assert (await app.wait_for_event("50ms", 2)).reason == "timeout" and not app.events_of(
            "10m"
        )
        await schedule.stop(0)
