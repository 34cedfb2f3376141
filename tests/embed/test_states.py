"""`status().ok` is false whenever a schedule's work is not being done."""

import time

from ngnd.embed import running
from tests.support.fleet import on_a_loop, until
from tests.support.schedules import App, tasks


@on_a_loop
async def test_a_failing_task_is_not_ok():
    outcomes = {"divisor": 1}
    app = App(job=lambda: 1 / outcomes["divisor"])
    async with app.chain() as schedule:
        await until(lambda: schedule.status().ok, "all to be well")
        outcomes["divisor"] = 0
        await until(lambda: tasks(schedule)["job"].state == "failing", "a failure")
        assert "failing" in tasks(schedule)["job"].faults
        assert not schedule.status().ok
        brief = schedule.status(with_tasks=False)
        assert (brief.running, brief.ok, brief.tasks) == (True, False, [])


@on_a_loop
async def test_a_blocked_loop_is_not_ok(monkeypatch):
    monkeypatch.setattr(running, "STALLED_AFTER_MS", 200)
    async with App(job=lambda: None).chain() as schedule:
        time.sleep(0.5)
        status = schedule.status()
        assert not status.ok
        assert "is its event loop blocked?" in status.problems[0]
        await until(lambda: schedule.status().ok, "it to catch up")
