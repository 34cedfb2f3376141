"""`open_queue`, the options of `work`, and the jobs of a worker that has died."""

import asyncio
import contextlib
import itertools
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ngnd
from tests.support.tasks import run_task, trigger

FIXTURE = Path(__file__).parents[1] / "fixtures/0.1.0/queue.db"


def fail(job):
    raise ValueError("no")


def test_the_working_sides_max_attempts_applies_to_jobs_that_have_none(ctx):
    ctx.queue("q").add([{"key": "plain"}, {"key": "own", "max_attempts": 4}])
    ctx.queue("q", max_attempts=3).add({"key": "adders"})
    worker = ctx.queue("q", max_attempts=2)
    assert [worker.work(fail).dead for _ in range(4)] == [0, 1, 1, 1]
    jobs = [worker.get(key) for key in ("plain", "adders", "own")]
    assert [(job.attempts, job.max_attempts) for job in jobs] == [(2, 2), (3, 3), (4, 4)]


def test_give_up_makes_a_job_dead_at_once(ctx):
    def handler(job, handle):
        handle.give_up(job.payload)
        if job.key == "raises":
            raise KeyError("k")

    queue = ctx.queue("q")
    queue.add([{"key": "plain"}, {"key": "says", "payload": "404"}, {"key": "raises"}])
    assert queue.work(handler).dead == 3
    errors = [queue.get(key).last_error for key in ("plain", "says", "raises")]
    assert errors == ["its handler gave up", "404", "KeyError: 'k'"]


def test_group_interval_spaces_a_groups_jobs_across_workers_and_calls(ctx):
    queue, times = ctx.queue("q", max_attempts=1), {"a": [], "b": [], None: []}

    def handler(job):
        times[job.group].append(time.time())
        assert job.group != "b"  # a failed job starts the interval too

    queue.add({"group": group} for group in ["a", "b", None] * 4)
    assert queue.work(handler, concurrency=3, group_interval="60ms", per_group=2).remaining == 4
    assert queue.work(handler, concurrency=3, group_interval="60ms").remaining == 0
    for group in "ab":
        gaps = [later - earlier for earlier, later in itertools.pairwise(times[group])]
        assert (len(gaps), min(gaps) >= 0.059) == (3, True)


def test_group_interval_waits_neither_for_nothing_nor_past_the_deadline(ctx):
    queue = ctx.queue("q")
    queue.add([{"group": "a"}, {}, {}])
    assert queue.work(print, group_interval="1h").done == 3
    queue.add({"group": "a"})
    summary = queue.work(print, group_interval="1h", until="50ms")
    assert (summary.done, summary.stopped_by) == (0, "deadline")


def test_timeout_cancels_an_async_handler(ctx):
    cancelled = []

    async def handler(job, handle):
        if job.key == "own":
            raise TimeoutError("the site's")
        try:
            await asyncio.sleep(job.payload)
        except asyncio.CancelledError:
            cancelled.append(job.key)
            raise

    queue = ctx.queue("q")
    queue.add([{"key": "hangs", "payload": 600}, {"key": "own"}, {"payload": 0}])
    summary = queue.work(handler, timeout="500ms")
    assert (summary.done, summary.failed, cancelled) == (1, 2, ["hangs"])
    assert queue.get("hangs").last_error == "TimeoutError: timed out after 500ms"
    assert queue.get("own").last_error == "TimeoutError: the site's"
    with pytest.raises(TypeError, match="only an async handler"):
        queue.work(print, timeout="1s")


def test_a_timeout_frees_the_runs_job_and_group(shared, key):
    code = """
        import time
        ngn = {"timeout": "3s", "kill_after": "10ms"}
        def task(ctx):
            queue = ctx.queue("q")
            hangs = queue.add([{"key": 1, "group": "a"}, {"key": 2, "group": "a"}])
            done = queue.work(lambda job: time.sleep(600 * hangs)).done
            return done, queue.get(1).attempts, queue.get(1).last_error
    """
    assert run_task(shared, code, key)["reason"] == "timeout"
    assert trigger(shared, key)["result"] == [2, 2, "its worker ended while it held the job"]


def test_only_a_dead_programs_leases_are_freed(tmp_path):
    code = "import ngnd, sys; print(ngnd.open_queue(sys.argv[1], 'q').claim()[0].key); input()"
    queue = ngnd.open_queue(tmp_path / "q.db", "q")
    queue.add([{"key": "a"}, {"key": "b"}])
    with contextlib.ExitStack() as cleanup:
        holders = {}
        for _ in range(2):
            argv = [sys.executable, "-u", "-c", code, tmp_path / "q.db"]
            holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            cleanup.enter_context(holder)
            cleanup.callback(holder.kill)
            holders[holder.stdout.readline().strip()] = holder
        assert queue.claim(9) == []
        holders[b"b"].kill()
        holders[b"b"].wait()
        assert [job.key for job in queue.claim(9)] == ["b"]


def test_open_queue_syncs_each_add_and_leaves_no_connection_to_cross_a_fork(tmp_path):
    queue = ngnd.open_queue(tmp_path / "new/q.db", "q")
    assert os.listdir(tmp_path / "new") == ["q.db"]  # the last connection deletes the WAL
    assert queue.db.execute("PRAGMA synchronous").rows[0][0] == 2


def test_a_queue_of_0_1_0_opens_whole_and_keeps_its_layout(tmp_path):
    def dump():
        with contextlib.closing(sqlite3.connect(path)) as db:
            tables = ("jobs", "groups", "line", "queues", "filed", "queue_layout")
            return {name: db.execute(f"SELECT * FROM _ngn_{name}").fetchall() for name in tables}

    path = shutil.copy(FIXTURE, tmp_path)
    before = dump()
    ngnd.open_queue(path, "pages", max_attempts=1)
    assert before["jobs"]
    assert dump() == before | {"jobs": [(*row, 0) for row in before["jobs"]]}


def test_a_task_with_its_own_row_factory_can_open_a_queue_that_has_dead_jobs(shared, key):
    code = """
        from ngnd import Job, NewJob, Queue
        Queue[int], Job[int], NewJob[int]
        def task(ctx):
            ctx.queue("q").add({})
            ctx.queue("q").work(lambda job, handle: handle.give_up())
            ctx.sqlite.client.row_factory = lambda cursor, row: {"row": row}
            return ctx.queue("q").add({})
    """
    assert run_task(shared, code, key)["result"] == 1
