"""The `Store` port's contract, for the real store, the simulation's, and where it can, the null."""

import asyncio
import contextlib
import inspect
import random
import sqlite3
from dataclasses import replace

import pytest

from ngnd.core.chains import Round, UpstreamOutcome
from ngnd.core.run import Pause, Run, RunRequest, TaskState
from ngnd.core.settings import Retention
from ngnd.engine.ports import Store
from ngnd.executor.discovery import Survey
from ngnd.scheduler.null_store import NullStore
from ngnd.store.history_file import HistoryFile
from ngnd.store.ledger import Ledger, RecoveredState
from ngnd.store.sqlite_store import SqliteStore
from ngnd.system import clock
from ngnd.system.sqlite import open_readonly
from tests.support.fake_store import FakeStore
from tests.support.simulation import Simulation

NOW = clock.now()  # or retention would delete the real store's rows


class SqliteHarness:
    """Drives the real store, on a loop that runs only while a test waits."""

    def __init__(self, folder):
        self.ledger, self.history = str(folder / "ledger.sqlite"), str(folder / "ngn.sqlite")
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._open())

    async def _open(self):
        file = HistoryFile(path=self.history, host="host", executor="process")
        self.store = SqliteStore(
            self.ledger, file, Retention(), "boot", lambda _: Survey(set(), [])
        )

    def run_until(self, condition):
        async def poll():
            while not condition():
                await asyncio.sleep(0.002)

        self._loop.run_until_complete(asyncio.wait_for(poll(), 30))

    def restart(self):
        """Stop cleanly and start again. Returns what the new scheduler recovers."""
        self._loop.run_until_complete(self.store.close())
        self._loop.run_until_complete(self._open())
        return self.store.recovered

    def after_crash(self):
        """What a scheduler would recover if this one died now."""
        with contextlib.closing(Ledger(self.ledger)) as ledger:
            return ledger.recovered

    def rows(self):
        """The history, as each run's status and count of fires, by id."""
        with contextlib.closing(open_readonly(self.history)) as db:
            rows = db.execute("SELECT id, status, fires FROM task_runs")
            return {run_id: (status, fires) for run_id, status, fires in rows}

    def close(self):
        self._loop.run_until_complete(self.store.close())
        self._loop.close()


class FakeHarness:
    """Drives the simulation's store, with the methods of `SqliteHarness`."""

    def __init__(self, folder):
        self._sim = Simulation()
        self.store = FakeStore(self._sim)

    def run_until(self, condition):
        self._sim.advance(1000)
        assert condition()

    def restart(self):
        self._sim.advance(1000)
        self.store = FakeStore(self._sim)
        return self.after_crash()

    def after_crash(self):
        disk = self._sim.disk
        runs = [run for _, run in sorted(disk.ledger.items())]
        return RecoveredState(runs, disk.task_states, disk.pauses, disk.last_id)

    def rows(self):
        return {run.id: (run.status, run.fires) for run in self._sim.disk.history.values()}

    def close(self):
        pass


class NullHarness:
    """Drives the store that keeps nothing on disk."""

    def __init__(self, folder):
        self.store = NullStore()

    def run_until(self, condition):
        assert condition()

    def close(self):
        pass


@pytest.fixture(params=[SqliteHarness, FakeHarness])
def harness(request, tmp_path):
    with contextlib.closing(request.param(tmp_path)) as made:
        yield made


with_null_store = pytest.mark.parametrize(
    "harness", [SqliteHarness, FakeHarness, NullHarness], indirect=True
)


def new_run(run_id=1, task="job", **fields):
    return Run(id=run_id, task=task, scheduled_for=NOW, due_at=NOW, **fields)


def call(harness, method, *arguments, **options):
    """Call a method of the store, and return the arguments of its callback."""
    calls = []
    getattr(harness.store, method)(*arguments, lambda *values: calls.append(values), **options)
    harness.run_until(lambda: calls)
    (values,) = calls
    return values


def claim(harness, run):
    assert call(harness, "claim", run, needed_by=NOW) == (None,)


def set_value(harness, value):
    assert harness.store.write_keys(new_run(), {"count": value}) is None


def read_value(harness, task="job"):
    value, error = call(harness, "read_key", new_run(task=task), "count")
    assert error is None
    return value


@with_null_store
def test_every_method_of_the_port_is_there_with_its_parameters(harness):
    methods = [name for name in vars(Store) if not name.startswith("_")]
    assert "claim" in methods
    for name in methods:
        expected = inspect.signature(getattr(Store, name)).parameters
        actual = inspect.signature(getattr(type(harness.store), name)).parameters
        assert list(actual) == list(expected), name


@with_null_store
def test_each_callback_is_called_once_and_claims_in_order(harness):
    store, calls = harness.store, []
    for run_id in (1, 2, 3):
        store.claim(new_run(run_id), lambda error, n=run_id: calls.append(n), needed_by=NOW)
    store.withdraw(new_run(1), lambda: calls.append("withdrawn"))
    store.record(new_run(2), [], lambda: calls.append("recorded"))
    store.save(new_run(2, status="success"), lambda: calls.append("saved"))
    call(harness, "save", new_run(3, status="success"))
    assert calls == [1, 2, 3, "withdrawn", "recorded", "saved"]


@with_null_store
def test_a_value_is_read_as_of_the_latest_write_written_or_not(harness):
    assert read_value(harness) is None
    for value in ("1", "2", None, ""):
        written = []
        set_value(harness, value)
        harness.store.record(new_run(), [], lambda out=written: out.append(True))
        assert read_value(harness) == value
        harness.run_until(lambda out=written: out)
        assert (read_value(harness), read_value(harness, "other")) == (value, None)


def test_a_value_survives_a_restart(harness):
    set_value(harness, "7")
    harness.restart()
    assert read_value(harness) == "7"


def test_a_confirmed_claim_survives_a_crash_whole_and_has_no_row(harness):
    request = RunRequest("once", requester_uid=1000, for_time=5, env={"TARGET": "staging"})
    run = new_run(7, request=request, attempt=2, retry_of=6, address="socket", held_locks=("db",))
    claim(harness, run)
    recovered = harness.after_crash()
    assert (recovered.runs, recovered.last_id, harness.rows()) == ([run], 7, {})


def test_a_withdrawn_claim_is_gone_but_its_id_stays_used(harness):
    claim(harness, new_run(7))
    call(harness, "withdraw", new_run(7))
    recovered = harness.after_crash()
    assert (recovered.runs, recovered.last_id, harness.rows()) == ([], 7, {})


def test_a_claim_withdrawn_before_it_was_written_leaves_nothing(harness):
    harness.store.claim(new_run(), lambda error: None, needed_by=NOW)
    call(harness, "withdraw", new_run())
    assert (harness.restart().runs, harness.rows()) == ([], {})


def test_an_open_run_is_recovered_and_a_finished_one_is_not(harness):
    running = new_run(status="running", started_at=NOW)
    call(harness, "save", running)
    assert harness.rows() == {1: ("running", 1)}
    assert harness.restart().runs == [running]
    call(harness, "save", replace(running, status="success"))
    assert harness.rows() == {1: ("success", 1)}
    recovered = harness.restart()
    assert (recovered.runs, recovered.last_id) == ([], 1)


def test_a_claim_after_a_save_keeps_the_row(harness):
    run = new_run()
    harness.store.save(run)
    claim(harness, run)
    assert (harness.restart().runs, harness.rows()) == ([run], {1: ("pending", 1)})


def test_a_change_later_in_the_same_step_is_written_too(harness):
    run = new_run()
    harness.store.save(run)
    run.detail = "waiting"
    assert harness.restart().runs[0].detail == "waiting"


def test_what_was_written_does_not_follow_later_changes(harness):
    run, state = new_run(), TaskState(cursor=1)
    harness.store.save_task_state("job", state, None)
    claim(harness, run)
    run.detail, state.cursor = "not saved", 2
    recovered = harness.restart()
    assert (recovered.runs[0].detail, recovered.task_states["job"].cursor) == (None, 1)


def test_skipped_fires_can_be_added_to_a_shared_row(harness):
    for fires in (1, 3):
        call(harness, "save", new_run(status="skipped", fires=fires))
        assert harness.rows() == {1: ("skipped", fires)}
    assert harness.restart().runs == []


def test_the_writes_of_one_step_reach_the_disk_together(harness):
    harness.store.save_task_state("job", TaskState(cursor=NOW), None)
    harness.store.pause("other", Pause(NOW))
    claim(harness, new_run())
    recovered = harness.after_crash()
    assert recovered.task_states == {"job": TaskState(cursor=NOW)}
    assert recovered.pauses == {"other": Pause(NOW)}


def test_task_states_and_pauses_are_replaced_and_removed(harness):
    state, pause = (
        TaskState(failures=2, round=Round({"a": UpstreamOutcome("a", 7, params={"DB": "x"})})),
        Pause(NOW, NOW + 5, "audit"),
    )
    for key in ("kept", "removed"):
        harness.store.save_task_state(key, TaskState(), None)
        harness.store.pause(key, Pause(1))
    assert list(harness.restart().pauses) == ["kept", "removed"]
    harness.store.save_task_state("kept", state, NOW)
    harness.store.save_task_state("removed", None, None)
    harness.store.pause("kept", pause)
    harness.store.pause("removed", None)
    recovered = harness.restart()
    assert (recovered.task_states, recovered.pauses) == ({"kept": state}, {"kept": pause})


@pytest.mark.parametrize("seed", range(4))
def test_random_runs_end_up_in_the_ledger_or_the_history(harness, seed):
    chance, open_runs, rows = random.Random(seed), {}, {}
    for step in range(1, 120):
        action = chance.choice(["claim"] * 8 + ["advance"] * 12 + ["wait"] * 3 + ["restart"])
        if action == "claim":
            run = open_runs[step] = new_run(step)
            harness.store.claim(run, lambda error: None, needed_by=NOW)
        elif action == "wait":
            claim(harness, open_runs.setdefault(step, new_run(step)))
        elif action == "restart":
            assert (harness.restart().runs, harness.rows()) == (list(open_runs.values()), rows)
        elif open_runs:
            run = open_runs[chance.choice(list(open_runs))]
            if run.id not in rows and chance.random() < 0.3:
                harness.store.withdraw(open_runs.pop(run.id), lambda: None)
                continue
            run.status = chance.choice(["running", "success", "failure"])
            harness.store.save(run)
            rows[run.id] = (run.status, 1)
            if run.over:
                del open_runs[run.id]
    assert (harness.restart().runs, harness.rows()) == (list(open_runs.values()), rows)


@pytest.mark.parametrize("harness", [SqliteHarness], indirect=True)
def test_a_ledger_that_cannot_be_written_fails_claims_and_then_catches_up(harness):
    store = harness.store
    with contextlib.closing(sqlite3.connect(harness.ledger, timeout=30)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        store.pause("job", Pause(NOW))
        (error,) = call(harness, "claim", new_run(), needed_by=NOW)
        assert "the ledger cannot be written" in error
        assert store.health.errors == {"ledger": error}
    harness.run_until(lambda: not store.health.errors)
    assert harness.after_crash().pauses == {"job": Pause(NOW)}
