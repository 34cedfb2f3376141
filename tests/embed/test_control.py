"""A program's requests, its handlers' context and tokens, and the processes that it lives in."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
import threading
import time
from datetime import UTC, date, datetime, timedelta
from importlib.util import find_spec

import pytest

from ngnd import InvalidError, RefusedError, Registry, Schedule
from ngnd.fleet import workers
from tests.support import need, wait_for
from tests.support.schedules import App, row, tasks


def manual(key="job", **fields):
    return row(key, schedule="@manual", **fields)


def run_once(chain, key="job"):
    with chain.background() as schedule:
        schedule.trigger(key)
        return wait_for(lambda: [run for run in schedule.runs() if run.ended_at])[0]


def test_a_handler_gets_its_args_params_run_and_meta():
    def job(ctx):
        ctx.args["users"].append(2)  # which the next run must not see
        return ctx.args, ctx.params, ctx.run.id, ctx.run.scheduled_at, ctx.meta.key

    target = {"type": "handler", "key": "job", "args": {"users": [1], "note": None}}
    app = App(manual(target=target, params={"DAY": "today"}), job=job)
    with app.chain.background() as schedule:
        first = schedule.trigger("job", params={"DAY": "x"}, for_time=date(2020, 1, 31))
        wait_for(lambda: app.events)
        schedule.trigger("job")
        wait_for(lambda: len(app.events) == 2)
        with pytest.raises(RefusedError, match="NIGHT"):
            schedule.trigger("job", params={"NIGHT": "x"})
        with pytest.raises(InvalidError, match="is text"):
            schedule.trigger("job", params={"DAY": 1})
        with pytest.raises(RefusedError, match="there is no task jbo"):
            schedule.trigger("jbo")
    args = {"users": [1, 2], "note": None}
    assert app.events[0].raw == (args, {"DAY": "x"}, first, 1580428800000, "job")
    assert app.events[1].raw[:2] == (args, {"DAY": "today"})


def test_a_token_hides_a_fact_of_the_same_name():
    app = App(manual())
    run_once(app.chain.registry(Registry("job", {"run": lambda: 5}, lambda ctx: ctx.run)))
    assert app.events[0].raw == 5


def test_pause_resume_kill_and_ack():
    stopped = []
    app = App(
        manual(),
        row("clock"),
        clock=lambda: 1,
        job=lambda ctx: stopped.append(ctx.run.signal.wait(30)),
    )
    with app.chain.background() as schedule:
        assert schedule.pause("cl*", "1h", reason="sale") == ["clock"]
        assert tasks(schedule)["clock"].state == "paused"
        assert schedule.resume("clock") == ["clock"]
        schedule.pause("clock", until=datetime.now(UTC) + timedelta(milliseconds=100))
        wait_for(lambda: tasks(schedule)["clock"].state != "paused")
        run_id = schedule.trigger("job")
        assert [run.id for run in schedule.runs(status="running") if run.task == "job"] == [run_id]
        assert schedule.kill("job") == [run_id]
        assert schedule.runs("job")[0].reason == "killed"
        assert tasks(schedule)["job"].state == "failing"
        assert schedule.ack("job") == {"job": ["failing"]}
        assert not tasks(schedule)["job"].faults
    assert stopped == [True]
    with pytest.raises(RefusedError, match="not running"):
        schedule.runs()


def test_with_a_url_runs_pause_and_kill_cover_every_worker(tmp_path):
    app = App(manual(), row("clock"), clock=lambda: 1, job=lambda ctx: ctx.run.signal.wait(30))
    chain = app.chain.coordinator(f"sqlite:{tmp_path}/fleet.db")
    with chain.background() as one, chain.background() as other:
        one.trigger("job")
        wait_for(lambda: other.runs("job", status="running"))
        assert len(other.kill("job")) == 1
        assert other.runs("job")[0].reason == "killed"
        one.pause("clock")
        wait_for(lambda: tasks(other)["clock"].state == "paused")
        assert other.resume("clock") == ["clock"]
        wait_for(lambda: tasks(one)["clock"].state != "paused")


@pytest.mark.parametrize(
    "call",
    [
        lambda chain: chain.timeout(30),
        lambda chain: chain.sync(30),
        lambda chain: chain.tick(0.5),
        lambda chain: chain.retry({"attempts": 2, "delay": 30}),
        lambda chain: asyncio.run(chain().stop(timeout=30)),
        lambda chain: chain.background().stop(timeout=30),
    ],
)
def test_a_bare_number_is_no_duration(call):
    with pytest.raises(InvalidError, match="has no unit"):
        call(App().chain)


def test_a_refused_stop_leaves_the_schedule_running_and_zero_needs_no_unit():
    app = App(row(timeout=5000), job=lambda: 1)
    schedule = app.chain.background()
    schedule.start()
    with pytest.raises(InvalidError):
        schedule.stop(timeout=30)
    app.events.clear()
    wait_for(lambda: app.events)
    schedule.stop(timeout=0)
    assert not schedule.status().running


def test_stop_waits_for_a_sync_handler_that_is_past_its_timeout():
    finished = []
    app = App(manual(timeout="10ms"), job=lambda: finished.append(time.sleep(0.5)))
    assert run_once(app.chain).reason == "timeout"
    assert finished


def test_a_history_keeps_tracebacks_but_not_args(tmp_path):
    def job():
        raise KeyError("missing")

    target = {"type": "handler", "key": "job", "args": {"mail": "ann@example.org"}}
    chain = App(manual(target=target), job=job).chain.executor("process")
    run = run_once(chain.history(tmp_path / "history.db"))
    with contextlib.closing(sqlite3.connect(tmp_path / "history.db")) as db:
        [(run_id, text)] = db.execute("SELECT task_run_id, value FROM logs")
        assert "ann@" not in "".join(db.iterdump())
    assert run_id == run.id and 'raise KeyError("missing")' in text


def test_a_second_schedule_on_one_history_is_told_what_to_use(tmp_path):
    chain = App(manual()).chain.executor("process").history(tmp_path / "history.db")
    with chain.background(), pytest.raises(RefusedError, match=r"use \.coordinator"):
        chain.background().start()


def make_token(kind, name, log):
    def generator():
        log.append(f"enter {name}")
        try:
            yield name
        finally:
            log.append(f"close {name}")

    async def async_generator():
        with contextlib.contextmanager(generator)() as value:
            yield value

    return {
        "generator": generator,
        "manager": contextlib.contextmanager(generator),
        "async generator": async_generator,
        "async manager": contextlib.asynccontextmanager(async_generator),
    }[kind]


@pytest.mark.parametrize("kind", ["generator", "manager", "async generator", "async manager"])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_tokens_and_wrappers_are_entered_and_closed(kind, style):
    log = []

    def job(ctx):
        log.append(f"run with {ctx.pool}, {ctx.session}")
        raise ValueError

    async def async_job(ctx):
        job(ctx)

    session = {"session": make_token(kind, "session", log)}
    chain = (
        Schedule({"pool": make_token(kind, "pool", log)})
        .source(lambda: log.append("read") or [manual()])
        .task(dict)
        .registry(Registry("job", session, job if style == "sync" else async_job))
        .around(make_token(kind, "around", log))
    )
    assert run_once(chain).detail == "ValueError"
    assert log == [
        "enter pool",
        *("enter around", "read", "close around"),
        *("enter around", "enter session", "run with pool, session"),
        *("close session", "close around"),
        "close pool",
    ]


def test_a_token_is_closed_in_its_own_thread_and_a_lock_is_not_taken():
    closed = []

    def database():
        db = sqlite3.connect(":memory:")
        yield db
        closed.append(db.close())

    chain = (
        Schedule({"db": database, "lock": threading.Lock})
        .source(lambda: [manual()])
        .task(dict)
        .registry(Registry("job", lambda ctx: ctx.lock.acquire(timeout=0) or 1 / 0))
    )
    assert run_once(chain).status == "success" and closed


def test_a_wrapper_that_wraps_nothing_is_an_error():
    with App(manual()).chain.around(lambda: None).background() as schedule:
        assert "around takes a function that yields" in schedule.status().problems[0]


def run_program(code, folder):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done


def test_after_a_fork_the_schedule_says_so_and_can_be_started_anew(tmp_path):
    code = """if True:
        import os, time, ngnd
        calls = []
        schedule = (ngnd.Schedule().source(ngnd.SqliteSource("jobs.db")).task(ngnd.RowParser)
            .registry(ngnd.Registry("job", lambda: calls.append(os.getpid()))).background())
        job = {"key": "job", "every": "100ms", "target": {"type": "handler", "key": "job"}}
        schedule.add(job)
        schedule.start()
        if os.fork():
            _, status = os.wait()
            assert schedule.status().running
            raise SystemExit(os.waitstatus_to_exitcode(status))
        status = schedule.status()
        assert not status.running and "forked" in status.problems[0]
        for call in (schedule.sync, schedule.runs, lambda: schedule.add(job)):
            try:
                call()
            except ngnd.RefusedError as error:
                print(error)
        schedule.stop()
        with schedule:
            while os.getpid() not in calls:
                time.sleep(0.02)
    """
    assert run_program(code, tmp_path).stdout.count("before this process forked") == 3


def test_a_dead_workers_run_is_lost_at_once_after_a_restart(tmp_path):
    program = """if True:
        import os, time, ngnd
        rows = [{"key": "job", "every": "100ms", "target": {"type": "handler", "key": "job"}}]
        with (ngnd.Schedule().source(lambda: rows).task(dict).timeout(None)
            .registry(ngnd.Registry("job", lambda: os._exit(0)))
            .coordinator("sqlite:fleet.db").background()):
            time.sleep(30)
    """
    run_program(program, tmp_path)
    app = App(job=lambda: 1)
    with app.chain.coordinator(f"sqlite:{tmp_path}/fleet.db").background() as schedule:
        wait_for(lambda: any(event.ok for event in app.events), "a run", 10)
        assert [run.reason for run in schedule.runs(status="failure")] == ["lost"]


def test_a_worker_is_known_dead_only_if_it_can_be_seen():
    liveness = workers.WorkerLiveness(None)
    namespace, pid, identity = liveness.own_name.split()
    assert not liveness.is_known_dead(liveness.own_name)
    assert liveness.is_known_dead(f"{namespace} {pid} {identity}0")
    assert not liveness.is_known_dead(f"1 {pid} {identity}0")
    assert not liveness.is_known_dead(f"{namespace} {pid} another-boot:1")


def test_a_lock_file_shows_the_death_of_a_worker_in_another_container(tmp_path):
    path = str(tmp_path / "fleet.db-workers")
    code = f"""if True:
        from ngnd.fleet.workers import WorkerLiveness
        input(WorkerLiveness({path!r}).own_name + "\\n")
    """
    liveness = workers.WorkerLiveness(path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as worker:
        name = "1 " + worker.stdout.readline().strip().partition(" ")[2]  # another pid namespace
        assert not liveness.is_known_dead(name)
        worker.kill()
    assert liveness.is_known_dead(name)
    assert not workers.WorkerLiveness(f"{path}.other").is_known_dead(name)


def test_under_gevent_commands_and_one_off_jobs_run_quietly(tmp_path):
    need(find_spec("gevent"), "gevent is not installed")
    code = """if True:
        from gevent import monkey
        monkey.patch_all()
        import time, ngnd
        events = []
        with (ngnd.Schedule().source(ngnd.SqliteSource("jobs.db")).task(ngnd.RowParser)
            .sync("1m", allow_empty=True).executor("process").hook(events.append)
            .background()) as schedule:
            schedule.add({"key": "often", "every": "200ms", "command": "echo hello"})
            schedule.add({"key": "once", "at": "2020-01-01", "command": "echo hello"})
            while len(events) < 5 or "once" not in [event.key for event in events]:
                time.sleep(0.05)
        assert {event.raw for event in events} == {"hello"}, events
    """
    assert run_program(code, tmp_path).stderr == ""
