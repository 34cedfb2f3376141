"""What a job was told is stored stays stored, whatever keeps the history from being written."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from ngnd.core.run import Run, TaskState
from ngnd.core.task import FileTarget, Origin, Task
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.store import schema
from ngnd.store.keys import PendingKeys
from ngnd.store.ledger import Ledger, LedgerBatch
from ngnd.store.records import encode_ledger_run, encode_task_state
from ngnd.system.sqlite import open_readonly
from tests.support import SOAK, wait_for
from tests.support.small_disk import (
    COUNTER,
    DISK_BYTES,
    health_errors,
    locked_history,
    long_reader,
    own_record,
    run_to_end,
    wait_until_healthy,
)

CHATTY = "schedule: '@manual'\ncommand: head -c 700000 /dev/urandom | base64"
IS_OPEN = "value ->> 'status' IN ('pending', 'running')"


def fill_until_the_history_fails(project, disk):
    """The history goes on for a while, in the space that its WAL has already."""
    project.write("tasks/chatty.yaml", CHATTY)
    project.ask("reload")
    disk.fill()
    wait_for(lambda: run_to_end(project, "chatty") and "full" in health_errors(project))


def ledger_rows(project, sql):
    with contextlib.closing(open_readonly(f"{project.locations.state}/ledger.sqlite")) as db:
        return db.execute(sql).fetchall()


def assert_counted_to(project, last):
    wait_for(lambda: len(project.runs("count", "success")) == last, "every outcome")
    expected = [str(count) for count in range(1, last + 1)]
    assert own_record(project, "counted") == expected
    results = [json.loads(run["result"]) for run in project.runs("count")]
    assert results == [count.ljust(2000) for count in expected]
    wait_for(lambda: project.rows("SELECT value FROM kvs") == [{"value": str(last)}])
    wait_for(lambda: not ledger_rows(project, "SELECT 1 FROM kvs UNION SELECT 1 FROM results"))


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_keys_and_results_outlast_a_full_disk_and_a_restart(project, disk, how):
    project.write("tasks/count.py", COUNTER)
    project.start().trigger("count")
    fill_until_the_history_fails(project, disk)
    assert [run_to_end(project, "count") for _ in range(3)] == ["success"] * 3
    getattr(project, how)()
    disk.fill()
    assert run_to_end(project.start(), "count") == "success"
    disk.free()
    project.trigger("count")
    assert_counted_to(project, 6)


def test_an_old_spool_does_not_take_a_key_back(project, disk):
    project.write("tasks/count.py", COUNTER)
    project.start()
    with locked_history(project):
        run_to_end(project, "count")
        wait_for(lambda: list(disk.path.glob("spool/*[!t]")), "the first run's spool")
        disk.fill()  # so the second has none
        run_to_end(project, "count")
        wait_for(lambda: not supervisors(project), "the supervisors to leave it to the ledger")
        project.kill()
        run_to_end(project.start(), "count")
    disk.free()
    assert_counted_to(project, 3)


def supervisors(project):
    family = psutil.Process(project.daemon.pid).children(recursive=True)
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process for process in family if process.name() == "ngn-supervisor"]
    return supervisors(project)


def test_what_cannot_be_kept_fails_the_run_and_stops_no_other(project, disk):
    hoard = "for key in range(20): ctx.kv.set(str(key), 'x' * 500_000)"
    project.write("tasks/hoard.py", f"timing = '@manual'\ndef task(ctx):\n    {hoard}")
    project.write("tasks/large.py", "timing = '@manual'\ndef task(ctx): return 'x' * 900_000")
    project.write("tasks/count.py", COUNTER)
    project.start().trigger("count")
    fill_until_the_history_fails(project, disk)
    run_to_end(project, "count")
    assert [run_to_end(project, key) for key in ("hoard", "large")] == ["failure", "failure"]
    assert run_to_end(project, "count") == "success"
    disk.free()
    wait_until_healthy(project)
    (hoard,) = wait_for(lambda: project.runs("hoard", "failure"))
    (large,) = wait_for(lambda: project.runs("large", "failure"))
    assert hoard["detail"] == "ctx.kv could not store a value: the disk is full"
    assert large["detail"] == "its result could not be stored: the disk is full"


def test_an_outcome_outlasts_a_full_disk_and_a_daemon_that_dies_before_reading_it(project, disk):
    wait = "touch started; until test -e release; do sleep 0.05; done; exit 7"
    project.write("tasks/job.yaml", f"schedule: '@manual'\ncommand: {wait}")
    project.start().ask("trigger", task="job")
    wait_for((project.root / "started").exists)
    disk.fill()
    project.daemon.send_signal(signal.SIGSTOP)
    project.write("release", "")
    time.sleep(3)  # longer than a supervisor waits before it tries to spool
    project.kill()
    disk.free()
    project.start()
    assert wait_for(lambda: project.runs("job", "failure"))[0]["exit_code"] == 7


@pytest.mark.parametrize("obstacle", ["a full disk", "a reader"])
def test_keys_are_read_from_a_history_that_cannot_be_opened_for_writing(project, disk, obstacle):
    project.write("tasks/count.py", COUNTER)
    project.start().trigger("count")
    project.stop()
    with contextlib.ExitStack() as cleanup:
        if obstacle == "a reader":
            cleanup.enter_context(long_reader(project))
        else:
            disk.fill()
            cleanup.callback(disk.free)
        assert run_to_end(project.start(), "count") == "success"
        wait_for(lambda: health_errors(project))
    assert_counted_to(project, 2)


def test_reading_a_key_from_a_damaged_history_raises_at_once(project):
    project.write("tasks/count.py", COUNTER)
    project.start().trigger("count")
    project.stop()
    history = Path(project.locations.history)
    history.write_bytes(b"not a database" * 1000)
    assert run_to_end(project.start(), "count") == "failure"
    history.unlink()
    wait_until_healthy(project)
    (run,) = wait_for(lambda: project.runs("count", "failure"))
    assert "ctx.kv cannot be read" in run["detail"] and "is damaged" in run["detail"]


def test_a_long_reader_cannot_make_the_wal_fill_the_disk(project, disk):
    project.write("tasks/chatty.yaml", CHATTY)
    project.start()
    wal = Path(f"{project.locations.history}-wal")
    with long_reader(project):
        for _ in range(14):
            project.ask("trigger", task="chatty")
            wait_for(lambda: not ledger_rows(project, f"SELECT 1 FROM runs WHERE {IS_OPEN}"))
        wait_for(lambda: "another program keeps reading it" in health_errors(project))
        assert wal.stat().st_size < DISK_BYTES // 4
    wait_until_healthy(project)
    wait_for(lambda: len(project.runs("chatty", "success")) == 14)
    assert len({len("".join(project.logs(run["id"]))) for run in project.runs("chatty")}) == 1


def test_a_full_disk_stays_a_health_error_while_the_wal_is_reused(project, disk):
    project.write("tasks/job.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start().trigger("job")
    with contextlib.closing(sqlite3.connect(project.locations.history, timeout=30)) as db:
        db.execute("PRAGMA wal_checkpoint(FULL)")  # so that the next one needs no more room
    disk.fill()
    count = 1
    while "full" not in health_errors(project):
        run_to_end(project, "job")
        count += 1
    wait_for(lambda: len(project.runs("job", "success")) == count, "a write into the reused WAL")
    assert "full" in health_errors(project)
    disk.free()
    wait_for(lambda: not health_errors(project), "the recovery, with no further run")


def test_a_silent_run_writes_little_to_the_wal(project):
    project.write("tasks/job.yaml", "every: 500ms\ncommand: 'true'")
    project.start()
    wait_for(lambda: project.runs("job", "success"))
    wal = Path(f"{project.locations.history}-wal")
    with long_reader(project):  # so that every write adds to it
        before = wal.stat().st_size
        wait_for(lambda: len(commit_sizes(wal, before)) >= 9)
        # Six pages, or seven on a busy machine. The median leaves out commits that split a page.
        assert statistics.median(commit_sizes(wal, before)) < 15_000


def commit_sizes(wal, offset):
    """In the header of a transaction's last frame, the second field is not zero."""
    data, frame_bytes = wal.read_bytes(), schema.PAGE_BYTES + 24
    frames = range(offset, len(data), frame_bytes)
    ends = [at + frame_bytes for at in frames if any(data[at + 4 : at + 8])]
    return [end - start for start, end in itertools.pairwise([offset, *ends])]


def test_a_migration_does_not_fill_the_disk_with_its_copy(project, disk):
    project.write("tasks/count.py", COUNTER)
    (disk.path / "room").write_bytes(bytes(900_000))
    project.start().trigger("count")
    project.stop()
    shutil.copy(Path(__file__).parents[1] / "fixtures/0.1.0/ngn.sqlite", disk.path)
    disk.fill()
    (disk.path / "room").unlink()
    assert run_to_end(project.start(), "count") == "success"
    wait_for(lambda: "its migration needs" in health_errors(project))
    assert not list(disk.path.glob("ngn.sqlite.v*"))
    disk.free()
    wait_for(lambda: not health_errors(project) and project.runs("count", "success"))


def test_pending_keys_are_not_passed_to_a_confined_source_that_takes_their_task_over():
    def define(source, trusted):
        origin = Origin(source=source, file="file", trusted=trusted)
        task = Task(key="job", timing=ManualTrigger(), target=FileTarget(()), origin=origin)
        return {key: write.value for (_, key), write in pending.note_source(task, 0).items()}

    pending = PendingKeys({})
    define("root", trusted=True)
    pending.write("job", {"token": "secret"}, 0)
    assert define("team", trusted=False) == {"token": None}
    pending.write("job", {"own": "1"}, 0)
    assert define("team", trusted=False) == define("root", trusted=True) == {}
    assert {key: write.value for (_, key), write in pending.items()} == {"token": None, "own": "1"}


def test_a_job_that_was_waiting_for_its_tick_runs_after_kill_9_on_a_full_disk(project, disk):
    record = "echo $NGN_SCHEDULED_FOR >> fires"
    project.write("tasks/job.yaml", f"every: 2s\ngrace: 1m\ncatch_up: all\ncommand: {record}")
    project.start()
    disk.fill()

    def kill_between_claim_and_tick():
        sql = "SELECT value ->> 'scheduled_for' FROM runs WHERE value ->> 'status' = 'pending'"
        for (fire,) in ledger_rows(project, sql):
            if fire > time.time() * 1000 + 50:
                project.kill()
                return fire
        return None

    fire = wait_for(kill_between_claim_and_tick, "a claim")
    project.start()
    wait_for(lambda: str(fire) in own_record(project, "fires"), "the fire to run")
    disk.free()
    wait_for(lambda: fire in [run["scheduled_for"] for run in project.runs("job", "success")])
    assert project.runs("job", "failure") == []


def test_large_results_wait_on_disk_while_the_history_is_locked(project):
    count = 400 if SOAK else 100
    large = "def task(ctx): return 'x' * 900_000"
    project.write("tasks/large.py", f"timing = '@manual'\noverlap = 'allow'\n{large}")
    daemon = psutil.Process(project.start().daemon.pid)
    before = daemon.memory_info().rss
    with locked_history(project):
        project.ask("pause", task="large")
        wait_for(lambda: health_errors(project))
        for _ in range(count // 5):
            trigger_many(project, "large", 5)
            wait_for(lambda: not ledger_rows(project, f"SELECT 1 FROM runs WHERE {IS_OPEN}"))
        wait_for(lambda: daemon.memory_info().rss - before < 64 << 20, "buffers to be freed", 5)
        project.kill()
        daemon = psutil.Process(project.start().daemon.pid)
        wait_for(lambda: daemon.memory_info().rss - before < 64 << 20, "buffers to be freed", 5)
    whole = "SELECT 1 FROM task_runs WHERE status = 'success' AND length(result) = 900002"
    wait_for(lambda: len(project.rows(whole)) == count, "every result", 60)
    ledger = f"{project.locations.state}/ledger.sqlite"
    wait_for(lambda: os.path.getsize(ledger) < 73 << 20, "the ledger to shrink")


def trigger_many(project, key, count):
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda _: project.ask("trigger", task=key), range(count)))


def test_the_reserve_holds_after_many_tasks_have_come_and_gone(disk):
    def write(**changes):
        ledger.write(LedgerBatch(**changes))
        ledger.tidy()

    state = encode_task_state(TaskState(cursor=1 << 40, timing="every 1h UTC"))
    with contextlib.closing(Ledger(str(disk.path / "ledger.sqlite"))) as ledger:
        for first in range(0, 60_000, 1000):
            write(task_states={f"remind/{number}": state for number in range(first, first + 1000)})
        disk.fill()
        stored = 0
        with pytest.raises(sqlite3.OperationalError, match=r"full|I/O error"):
            while True:
                write(runs={run_id: finished_run(run_id) for run_id in range(stored, stored + 20)})
                stored += 20
    assert stored >= 10_000


def finished_run(run_id):
    at = 1 << 40
    run = Run(run_id, "backup", at, status="success", due_at=at, started_at=at, ended_at=at)
    run.exit_code, run.cpu_ms, run.memory_peak, run.version = 0, 12, 10 << 20, "f" * 16
    run.executor, run.unit = "scope", f"ngn-backup-{run_id}.scope"
    run.address = f"ngn-{'f' * 8}-123456-{'f' * 24}"
    return encode_ledger_run(run)
