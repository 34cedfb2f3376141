"""The requests that `Scheduler` serves work with no daemon around it, with a store or without."""

import asyncio
import contextlib

import pytest

from ngnd import RefusedError
from ngnd.core.run import PAUSED, Pause, RunRequest
from ngnd.scheduler.state_dir import StateDir
from ngnd.system import clock
from tests.support.fleet import on_a_loop, until
from tests.support.schedules import App, row


@contextlib.asynccontextmanager
async def scheduler_of(app, history=None):
    chain = app.chain.executor("process").history(history) if history else app.chain
    async with chain() as schedule:
        yield schedule._current._scheduler


@pytest.fixture(params=["with a store", "without a store"])
def history(request, tmp_path):
    return tmp_path / "runs.sqlite" if request.param == "with a store" else None


@on_a_loop
async def test_a_triggered_run_can_be_watched_and_killed(history):
    app = App(row(schedule="@manual"), job=asyncio.Event().wait)
    async with scheduler_of(app, history) as scheduler:
        with scheduler.watch_ended_runs() as ended:
            run = scheduler.trigger("job", RunRequest("manual"))
            await until(lambda: run.status == "running")
            assert scheduler.open_runs() == [run]
            assert await scheduler.kill(key="job", detail="enough") == [run.id]
            assert ended.get_nowait() is run
    assert (run.status, run.reason, run.detail) == ("failure", "killed", "enough")


@on_a_loop
async def test_a_paused_task_is_skipped_until_it_is_resumed(history):
    app = App(job=lambda: None)
    async with scheduler_of(app, history) as scheduler:
        await scheduler.pause(["job"], Pause(clock.now(), None, "maintenance"))
        with scheduler.watch_ended_runs() as ended:
            async with asyncio.timeout(30):
                while (await ended.get()).skip_reason != PAUSED:
                    pass
        assert scheduler.pauses["job"].reason == "maintenance"
        await scheduler.resume(["job"])
        assert not scheduler.pauses
        await app.wait_for_more_fires("job")


@on_a_loop
async def test_an_unknown_key_is_looked_for_in_the_sources_before_it_is_refused():
    app = App(row(schedule="@manual"), job=lambda: None)
    async with scheduler_of(app) as scheduler:
        app.rows += [row("report", schedule="@manual"), row("broken", schedule="61 * * * *")]
        assert scheduler.task("report") is None
        assert (await scheduler.require_task("report")).key == "report"
        for key in ("reprot", "/etc/ngn.d/report.yaml"):
            with pytest.raises(RefusedError, match=f"no task {key}; did you mean report"):
                await scheduler.require_task(key)
        with pytest.raises(RefusedError, match="61"):
            await scheduler.require_task("broken")


def test_one_scheduler_at_a_time_can_lock_a_state_folder(tmp_path):
    first, second = (StateDir(f"{tmp_path}/s", spools=f"{tmp_path}/s/spool") for _ in range(2))
    assert first.try_lock() and not second.try_lock()
    first.close()
    assert second.try_lock()
    second.close()
