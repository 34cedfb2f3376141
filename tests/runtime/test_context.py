"""`ctx` against a real scheduler: keys, timings, deadlines and locks."""

import contextlib
import json
import os
import signal
import time

import pytest

from ngnd.core.problem import RefusedError
from tests.support import wait_for
from tests.support.tasks import result_of, trigger, write_task

HOLDER = """
import os
def task(ctx):
    with ctx.lock({name!r}):
        print(os.getpid())
        ctx.run.signal.wait(600)
"""


def begin(project, code, key):
    """Start a task that prints a line, and return its run's id and that line."""
    write_task(project, code, key)
    project.ask("reload")
    run_id = project.ask("trigger", task=key)["run"]
    return run_id, wait_for(lambda: project.logs(run_id), "its first line")[0]


@pytest.fixture
def holder(shared, key):
    """The pid of a run that holds the lock named `key`."""
    yield int(begin(shared, HOLDER.format(name=key), f"{key}_holder")[1])
    with contextlib.suppress(RefusedError):
        shared.ask("kill", task=f"{key}_holder")


def test_keys_last_between_runs_and_belong_to_one_task(shared, key):
    code = """
        def task(ctx):
            before = [ctx.kv.get(name) for name in ("empty", "text", "gone")]
            ctx.kv.set("empty", "")
            ctx.kv.set("text", "é\\n")
            ctx.kv.set("gone", "soon")
            fresh = ctx.kv.get("gone")
            ctx.kv.delete("gone")
            return before, fresh, ctx.kv.get("gone", "default")
    """
    assert result_of(shared, code, key) == [[None] * 3, "soon", "default"]
    assert result_of(shared, code, key)[0] == ["", "é\n", None]
    assert result_of(shared, code, f"{key}_other")[0] == [None] * 3


def test_threads_get_their_own_answers(run):
    row = run("""
        from concurrent.futures import ThreadPoolExecutor
        def task(ctx):
            def echo(n):
                ctx.kv.set(str(n), str(n) * 5000)
                return ctx.kv.get(str(n)) == str(n) * 5000
            with ThreadPoolExecutor(8) as pool:
                return sum(pool.map(echo, range(200)))
    """)
    assert row["result"] == 200


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("kv.set('k', 1)", "must be a string"),
        ("kv.set('k', 'x' * 2**20)", "the limit is"),
        ("lock('k', wait=5)", "wait: 5 has no unit"),
        ("lock('k', ttl='long')", "ttl:"),
    ],
    ids=range(4),
)
def test_bad_arguments_raise_in_the_task(run, call, message):
    assert message in run(f"def task(ctx): ctx.{call}")["detail"]


def test_a_secret_reaches_neither_keys_nor_a_long_log_line(run, tmp_path):
    (tmp_path / "token").write_text("swordfish")
    row = run(f"""
        ngn = {{"secrets": {{"TOKEN": "{tmp_path}/token"}}}}
        def task(ctx):
            ctx.log.info("." * (2**18 - 5) + ctx.env["TOKEN"])
            ctx.kv.set("login", "me:" + ctx.env["TOKEN"])
    """)
    assert (row["reason"], "may not hold TOKEN" in row["detail"]) == ("throw", True)
    assert "sword" not in row["log"]


@pytest.mark.parametrize(
    ("how", "status"), [("await", "success"), ("return", "success"), ("", "failure")]
)
def test_work_that_async_code_never_awaits_fails_the_run(run, how, status):
    row = run(f"async def task(ctx): {how} ctx.queue('q').work(print)")
    assert (row["status"], "await queue.work" in row["log"]) == (status, status == "failure")


def test_a_transaction_left_open_is_reported(run):
    assert "never committed" in run("def task(ctx): ctx.sqlite.execute('BEGIN')")["log"]


def test_timings_env_and_meta(shared, key, run):
    row = run("""
        ngn = {"env": {"COLOUR": "red"}, "description": "About"}
        def task(ctx):
            stop = ctx.timing.start("outer")
            with ctx.timing.start("inner"):
                pass
            return stop(), stop(), ctx.env["COLOUR"], vars(ctx.meta), ctx.run.id, ctx.run.deadline
    """)
    first, second, colour, meta, run_id, deadline = row["result"]
    assert (second, colour, run_id, deadline) == (first, "red", row["id"], None)
    assert meta == {
        "key": key,
        "description": "About",
        "attempt": 1,
        "trigger": "manual",
        "file": f"{shared.root}/tasks/{key}.py",
        "data_folder": f"{shared.root}/tasks",
    }
    timings = shared.rows("SELECT * FROM timings WHERE task_run_id = ? ORDER BY seq", run_id)
    assert [each["label"] for each in timings] == ["inner", "outer"]
    assert timings[1]["duration_ms"] == first


def test_a_budget_aborts_the_signal_and_stops_nothing(run):
    row = run("""
        import time
        budget = "200ms"
        def task(ctx):
            return ctx.run.signal.wait(60), ctx.run.signal.reason, ctx.run.deadline, time.time()
    """)
    aborted, reason, deadline, woke = row["result"]
    assert (row["status"], aborted, reason) == ("success", True, "deadline")
    assert row["started_at"] + 190 <= deadline <= woke * 1000


def test_the_deadline_of_a_scheduled_run(project):
    code = "def task(ctx): return ctx.run.scheduled_at, ctx.run.next_at, ctx.run.deadline"
    write_task(project, code, "often", "* * * * * *")
    past = time.gmtime(time.time() - 120)
    write_task(project, code, "monthly", f"{past.tm_min} {past.tm_hour} {past.tm_mday} * *")
    project.start()
    row = wait_for(lambda: project.runs("often", "success"))[0]
    at = row["scheduled_for"]
    assert json.loads(row["result"]) == [at, at + 1000, at + 900]
    at, next_at, deadline = trigger(project, "monthly")["result"]
    assert next_at - 5000 == deadline > at + 27 * 86_400_000


def test_run_once_has_no_next_tick_and_shares_the_schedulers_locks(shared, holder, key):
    code = f"""
        def task(ctx):
            print(ctx.run.next_at, ctx.run.deadline)
            with ctx.lock({key!r}, wait=False):
                pass
    """
    write_task(shared, code, key, "@yearly")
    shared.ask("reload")
    assert shared.ngn("run:once", key).returncode == 1
    (row,) = shared.runs(key)
    assert row["detail"].startswith("LockBusyError")
    assert "None None" in shared.logs(row["id"])


@pytest.mark.parametrize("options", ["wait=False", "wait='50ms'", "wait=True"])
def test_a_busy_lock_raises(holder, key, run, options):
    row = run(f"""
        from ngnd import LockBusyError
        budget = "{"100ms" if "True" in options else "1h"}"
        def task(ctx):
            try:
                with ctx.lock({key!r}, {options}):
                    return "had it"
            except LockBusyError as error:
                return str(error)
    """)
    assert row["result"] == f'lock "{key}" is held'


def test_a_dead_holders_lock_passes_on_at_once(shared, holder, key):
    skipped = shared.trigger(write_task(shared, f"exclusive = [{key!r}]\ndef task(): 1", key).stem)
    assert (skipped["status"], skipped["skip_reason"]) == ("skipped", f'lock "{key}" is held')
    code = f"def task(ctx):\n print('asking')\n with ctx.lock({key!r}, ttl='1h'): pass"
    begin(shared, code, f"{key}_waiter")
    assert shared.runs(f"{key}_waiter", "running")
    os.kill(holder, signal.SIGKILL)
    wait_for(lambda: shared.runs(f"{key}_waiter", "success"))


def test_term_ends_a_wait_for_a_lock(shared, holder, key):
    begin(shared, f"def task(ctx):\n print('asking')\n with ctx.lock({key!r}): pass", key)
    shared.ask("kill", task=key)
    (row,) = wait_for(lambda: shared.runs(key, "failure"))
    assert any("LockBusyError" in line for line in shared.logs(row["id"]))


def test_a_waiting_lock_blocks_neither_the_loop_nor_other_calls(holder, key, run):
    row = run(f"""
        import asyncio
        async def task(ctx):
            async def wait():
                async with ctx.lock({key!r}):
                    pass
            waiting = asyncio.create_task(wait())
            await asyncio.sleep(0)
            ctx.kv.set("k", "v")
            answer = ctx.kv.get("k"), waiting.done()
            waiting.cancel()
            return answer
    """)
    assert row["result"] == ["v", False]


def test_threads_and_coroutines_of_one_run_take_turns(run):
    row = run("""
        import asyncio, time
        count = 0

        def in_thread(ctx):
            global count
            with ctx.lock("turns"):
                seen = count
                time.sleep(0.002)
                count = seen + 1

        async def in_task(ctx):
            global count
            async with ctx.lock("turns"):
                seen = count
                await asyncio.to_thread(time.sleep, 0.002)
                count = seen + 1

        async def task(ctx):
            await asyncio.gather(*[asyncio.to_thread(in_thread, ctx) for _ in range(20)])
            await asyncio.gather(*[in_task(ctx) for _ in range(20)])
            return count
    """)
    assert row["result"] == 40


def test_a_lock_is_freed_by_an_error_and_does_not_nest(run):
    row = run("""
        def task(ctx):
            try:
                with ctx.lock("nest"), ctx.lock("nest"):
                    pass
            except Exception as error:
                with ctx.lock("nest", wait=False):
                    return str(error)
    """)
    assert "do not nest" in row["result"]


def test_a_run_may_take_a_lock_that_it_holds_as_exclusive(run):
    row = run("""
        exclusive = "own"
        def task(ctx):
            with ctx.lock("own", wait=False):
                return True
    """)
    assert row["result"] is True
