import asyncio
import functools
import threading
import time
from collections import Counter

import pytest

from tests.support import wait_for
from tests.support.tasks import local_context


def queue_with(ctx, names, **options):
    """A queue with a job for each word, whose first letter is its group, or - for none."""
    queue = ctx.queue("q", **options)
    queue.add({"key": name, "group": name[0].strip("-")} for name in names.split())
    return queue


def test_the_summary(ctx, clock):
    queue = queue_with(ctx, "-done -fails -back")
    queue.add([{"key": "-dies", "max_attempts": 1}, {"key": "-later", "delay": "1h"}])
    clock.now += 5

    def handler(job, handle):
        if job.key == "-back":
            handle.release()
        elif job.key != "-done":
            raise ValueError(job.key)

    assert queue.work(handler) == {
        "done": 1,
        "failed": 1,
        "dead": 1,
        "released": 1,
        "remaining": 3,
        "oldest_age_ms": 5,
        "stopped_groups": [],
        "stopped_by": "empty",
    }
    assert "ValueError: -fails" in ctx._supervisor.lines[0][1]
    again = []
    queue.work(again.append)
    assert [(job.attempts, job.last_error) for job in again] == [
        (2, "ValueError: -fails"),
        (1, None),
    ]


def test_the_log_counts_every_job_that_failed_or_died(ctx, clock):
    queue = ctx.queue("q", lease="1m")
    queue.add({"key": "crashes its run", "max_attempts": 1})
    queue.claim()
    queue.add([{"key": "garbled"}, *[{}] * 25, {"max_attempts": 1}])
    ctx.sqlite.execute("UPDATE _ngn_jobs SET payload = '{' WHERE key = 'garbled'")
    clock.now += 60_000
    summary = queue.work(lambda job: next(iter(())))
    assert (summary.failed, summary.dead, queue.stats()["dead"]) == (25, 3, 3)
    *traces, failed, dead = ctx._supervisor.lines
    assert [text.endswith("StopIteration") for _, text in traces] == [True] * 20
    assert (failed[0], failed[1].split(",")[0]) == ("warning", "queue q: 25 jobs failed")
    assert (dead[0], dead[1].split(",")[0]) == ("error", "queue q: 3 jobs died")


@pytest.mark.parametrize("during", [False, True])
def test_work_follows_a_database_that_was_made_anew(ctx, during):
    def anew():
        ctx.sqlite.destroy_db()
        return queue_with(ctx, "b1 b2")

    queue_with(ctx, "a1").work(lambda job: during and anew())
    assert (ctx.queue("q") if during else anew()).work(lambda job: None).done == 2


def test_groups_take_turns_within_and_across_calls(ctx):
    queue, order = ctx.queue("q"), []
    queue.add({"group": group, "payload": n} for group in "abc" for n in range(200))
    assert queue.work(order.append, max=2).stopped_by == "max"
    queue.work(order.append)
    assert [(job.group, job.payload) for job in order] == [
        (g, n) for n in range(200) for g in "abc"
    ]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_max_and_per_group_are_exact(ctx, concurrency):
    queue, seen = ctx.queue("q"), []
    queue.add({"group": n % 3} for n in range(900))
    summary = queue.work(seen.append, concurrency, per_group=70)
    assert (Counter(job.group for job in seen), summary.remaining) == (
        dict.fromkeys("012", 70),
        690,
    )
    assert queue.work(seen.append, concurrency, max=333).done == 333
    assert queue.work(seen.append, concurrency, max=0).done == 0


def test_workers_run_side_by_side_but_never_in_one_group(ctx):
    queue = queue_with(ctx, " ".join(f"{group}{n}" for group in "abc" for n in range(5)))
    together, groups = threading.Barrier(3), {group: threading.Lock() for group in "abc"}

    def handler(job):
        assert groups[job.group].acquire(blocking=False)
        together.wait(30)
        groups[job.group].release()

    assert queue.work(handler, concurrency=8).done == 15


def test_a_slow_job_keeps_no_others_waiting(ctx, tmp_path):
    queue, rival = ctx.queue("q"), local_context(tmp_path).queue("q")
    queue.add({"payload": n} for n in range(200))

    def handler(job):
        if job.payload == 100:
            wait_for(lambda: [rival.stats()[each] for each in ("done", "leased")] == [100, 1])
            assert [job.attempts for job in rival.claim(200)] == [1] * 99

    assert queue.work(handler).done == 101


def test_a_living_worker_keeps_its_lease(ctx, tmp_path, clock):
    queue, rival = queue_with(ctx, "a1 a2", lease="1m"), local_context(tmp_path).queue("q")

    def handler(job):
        for _ in range(2):
            clock.now += 40_000
            renewed = f"SELECT 1 FROM _ngn_jobs WHERE wake_at = {clock.now + 60_000}"
            wait_for(lambda sql=renewed: rival.db.execute(sql).rows)
            assert rival.claim() == []

    assert queue.work(handler, max=1).done == 1


def test_a_worker_that_lost_its_lease_completes_nothing(ctx):
    queue = queue_with(ctx, "a1")
    summary = queue.work(lambda job: ctx.sqlite.execute("UPDATE _ngn_jobs SET lease = 1"))
    assert (summary.done, queue.get("a1").status) == (0, "leased")


def test_it_stops_at_the_deadline(tmp_path, clock):
    queue = local_context(tmp_path, slot_end=clock.now + 50).queue("q")
    queue.add({} for _ in range(100))

    def handler(job):
        clock.now += 1

    summary = queue.work(handler)
    assert (summary.done, summary.remaining, summary.stopped_by) == (50, 50, "deadline")
    assert queue.work(handler, until=clock.now + 5).done == 5
    assert queue.work(handler, until="7ms").done == 7
    assert {job.attempts for job in queue.claim(100)} == {1}
    with pytest.raises(ValueError, match="Unix milliseconds"):
        queue.work(handler, until=time.time())


@pytest.mark.parametrize(("refund", "attempts"), [(True, 0), (False, 1)])
def test_stop_group(ctx, refund, attempts):
    queue = queue_with(ctx, "a1 a2 a3 b1 b2 b3")
    summary = queue.work(lambda job, handle: job.key == "a2" and handle.stop_group(refund=refund))
    assert (summary.done, summary.stopped_groups, summary.remaining) == (4, ["a"], 2)
    assert (queue.get("a2").attempts, queue.get("a3").attempts) == (attempts, 0)
    assert queue.work(lambda job: None).done == 2


def test_a_group_stopped_with_a_delay_is_paused_for_every_worker(ctx, clock):
    queue = queue_with(ctx, "a1 a2")
    queue.work(lambda job, handle: handle.stop_group(delay="1m"))
    queue.add({"group": "a", "priority": 1})
    assert queue.claim() == []
    clock.now += 60_000
    assert queue.work(lambda job: None).done == 3


def test_each_worker_sets_up_once_in_its_own_thread_if_it_has_work(ctx):
    queue, together, closed = queue_with(ctx, "a1 b1"), threading.Barrier(2), []

    def handler(job, handle):
        assert handle.resource == (handle.index, threading.get_ident())
        together.wait(30)

    worker = {"setup": lambda index: (index, threading.get_ident()), "teardown": closed.append}
    assert queue.work(handler, concurrency=5, worker=worker).done == 2
    assert len(set(closed)) == len(closed) == 2


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_failed_setup_costs_no_job_an_attempt(ctx, concurrency):
    queue = queue_with(ctx, "a1 b1 c1")
    with pytest.raises(ZeroDivisionError):
        queue.work(print, concurrency, worker={"setup": lambda: 1 / 0})
    assert [job.attempts for job in queue.claim(9)] == [1, 1, 1]


def test_a_handler_gets_the_arguments_that_it_asks_for(ctx):
    seen = []

    class Reader:
        def read(self, job, handle):
            seen.append(handle.index)

    for handler in (
        lambda job, n=7: seen.append(n),
        lambda job, handle=None: seen.append(handle.index),
        functools.partial(lambda n, job: seen.append(n), 8),
        Reader().read,
    ):
        ctx.queue("q").add({})
        ctx.queue("q").work(handler)
    assert seen == [7, 0, 8, 0]


def test_a_transaction_left_open_is_undone_and_fails_its_job(ctx):
    queue = queue_with(ctx, "a1 b1")

    def handler(job):
        ctx.sqlite.execute("BEGIN IMMEDIATE")
        queue.add({"key": "half done"})
        assert job.key == "a1"

    assert (queue.work(handler).failed, queue.get("half done")) == (2, None)
    assert "left a transaction open" in queue.get("a1").last_error


def test_a_handler_may_add_jobs(ctx):
    queue = ctx.queue("q")
    queue.add({"payload": 6})

    def split(job):
        queue.add([{"payload": job.payload - 1}] * 2 if job.payload else [])

    assert queue.work(split, concurrency=3).done == 127


@pytest.mark.parametrize("inside_loop", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_async_handlers_share_one_loop(ctx, inside_loop, wrapped):
    queue, together, closed = queue_with(ctx, "a1 b1 c1 a2 b2 c2"), asyncio.Barrier(3), []

    async def setup():
        return asyncio.get_running_loop()

    async def read(job, handle):
        assert handle.resource is asyncio.get_running_loop()
        await asyncio.wait_for(together.wait(), 30)

    def work():
        handler = (lambda job, handle: read(job, handle)) if wrapped else read
        return queue.work(handler, 3, worker={"setup": setup, "teardown": closed.append})

    async def main():
        summary = work()
        with pytest.raises(RuntimeError, match="await"):
            summary["done"]
        return await summary

    assert (asyncio.run(main()) if inside_loop else work())["done"] == 6
    assert len(closed) == 3


def test_cancelled_work_hands_its_jobs_back(ctx):
    queue = queue_with(ctx, "a1 b1")

    async def main():
        started = asyncio.Event()

        async def hang(job):
            started.set()
            await asyncio.Event().wait()

        working = asyncio.ensure_future(queue.work(hang, concurrency=3))
        await started.wait()
        working.cancel()
        await working

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert [job.attempts for job in queue.claim(9)] == [1, 1]
