"""What a schedule does and does not do to the process that hosts it."""

import os
import sqlite3
import subprocess
import sys
import textwrap
import threading

import pytest

import ngnd
from tests.support import wait_for
from tests.support.schedules import App, row, tasks

PRELUDE = """
import asyncio, os, signal, subprocess, sys, threading, time
from ngnd import Registry, Schedule

def chain(*rows, **handlers):
    registry = Registry.empty().add(*(Registry(*each) for each in handlers.items()))
    for key in handlers:
        rows += ({"key": key, "every": "100ms", "target": {"type": "handler", "key": key}},)
    return Schedule().source(lambda: rows).task(dict).registry(registry).executor("process")
"""


def run_program(folder, code):
    done = subprocess.run(
        [sys.executable, "-B", "-X", "dev", "-c", PRELUDE + textwrap.dedent(code)],
        cwd=folder,
        env={**os.environ, "HOME": str(folder), "TMPDIR": str(folder)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_importing_the_root_loads_nothing_else():
    code = "import sys; old = {*sys.modules}; import ngnd; print(*{*sys.modules} - old)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["ngnd"]


def test_every_export_is_there():
    assert all(getattr(ngnd, name) for name in ngnd.__all__)
    assert not hasattr(ngnd, "Shedule")


def test_it_leaves_signals_children_files_and_descriptors_alone(tmp_path):
    done = run_program(
        tmp_path,
        """
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, signal.set_wakeup_fd(-1), os.getcwd(), dict(os.environ)

        before, descriptors = state(), os.listdir("/proc/self/fd")
        child = subprocess.Popen(["sh", "-c", "exit 7"])
        seen = set()
        file = {"key": "file", "every": "1s", "command": ["true"]}
        with chain(file, job=lambda: 1).hook(lambda e: e.ok and seen.add(e.key)).background():
            while len(seen) < 2:
                time.sleep(0.02)
            assert state() == before
        assert child.wait() == 7
        while threading.active_count() > 1:
            time.sleep(0.02)
        assert os.listdir("/proc/self/fd") == descriptors
        try:
            print(os.waitpid(-1, os.WNOHANG))
        except ChildProcessError:
            pass
        """,
    )
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("", "", [])


@pytest.mark.parametrize("stops", [True, False])
def test_hung_callbacks_do_not_hold_up_the_programs_exit(tmp_path, stops):
    run_program(
        tmp_path,
        f"""
        from ngnd.embed import callbacks
        callbacks.CALL_TIMEOUT_S = 0.2
        hung = set()
        def hang(name):
            hung.add(name)
            threading.Event().wait()

        async def main():
            base = chain(job=lambda: hang("handler")).timeout("50ms").hook(lambda e: hang("hook"))
            schedule = base.task(lambda row: hang("parser") if hung else row).sync("300ms")()
            await schedule.start()
            while len(hung) < 3:
                await asyncio.sleep(0.02)
            if {stops}:
                await schedule.stop(timeout="100ms")

        asyncio.run(main())
        """,
    )


def test_a_run_that_a_crash_cuts_short_is_lost_and_not_run_again(tmp_path):
    run_program(
        tmp_path,
        """
        def crash():
            open("fires", "w").write(str(time.time_ns() // 1_000_000))
            os._exit(0)
        row = {"key": "job", "every": "1s", "target": {"type": "handler", "key": "job"}}
        chain(job=crash).source(lambda: [row]).history("runs.sqlite").background().run()
        """,
    )
    app = App(row(every="1s"), job=lambda: None)
    with app.chain.executor("process").history(tmp_path / "runs.sqlite").background():
        wait_for(lambda: any(event.ok for event in app.events))
    history = sqlite3.connect(tmp_path / "runs.sqlite")
    [(lost,)] = history.execute("SELECT scheduled_for FROM task_runs WHERE reason = 'lost'")
    assert lost <= int((tmp_path / "fires").read_text())
    assert [*history.execute("SELECT count(*) FROM task_runs WHERE scheduled_for = ?", [lost])] == [
        (1,)
    ]


def test_without_asyncio_and_from_many_threads():
    app = App(job=lambda: None)
    schedule = app.chain.background()
    runner = threading.Thread(target=schedule.run)
    runner.start()
    wait_for(lambda: app.events)
    app.rows.append(row("more", expression="@daily"))
    callers = [threading.Thread(target=call) for call in (schedule.sync, schedule.start) * 4]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert list(tasks(schedule)) == ["job", "more"]
    schedule.stop()
    runner.join(30)
    assert not runner.is_alive() and not schedule.status().running
    with pytest.raises(ngnd.RefusedError, match="not running"):
        schedule.sync()


def test_a_blocking_call_from_the_schedules_own_loop_is_refused():
    async def job():
        schedule.stop()

    app = App(job=job)
    schedule = app.chain.background()
    with schedule:
        assert "own loop" in wait_for(lambda: app.events)[0].detail
