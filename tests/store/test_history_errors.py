"""A history that is locked, damaged, moved, shared or of another version."""

import contextlib
import sqlite3
import subprocess

import pytest

from ngnd.store import schema
from tests.support import histories, wait_for
from tests.support.project import BIN, Project

PULSE = "every: 500ms\noverlap: allow\ncommand: echo $NGN_RUN_ID | tee -a ran"


def started_ids(project):
    path = project.root / "ran"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def wait_for_more_runs(project, count=3):
    enough = len(started_ids(project)) + count
    wait_for(lambda: len(started_ids(project)) >= enough, "jobs to keep starting")


def assert_all_recorded(project, ids):
    wait_for(lambda: {run["id"] for run in project.runs("pulse", "success")} >= set(ids))
    assert all(project.logs(run_id) == [str(run_id)] for run_id in ids)


def start_up_error(project):
    done = subprocess.run([BIN / "ngnd", "--root", project.root], capture_output=True, timeout=60)
    assert done.returncode == 1
    return done.stderr.decode()


@pytest.mark.parametrize("restart", [False, True])
def test_a_locked_history_stops_no_job_and_loses_no_outcome(project, restart):
    project.write("tasks/pulse.yaml", PULSE)
    project.start()
    with contextlib.closing(
        sqlite3.connect(project.locations.history, timeout=30)
    ) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        wait_for(lambda: "locked by another program" in project.ngn("status").stdout)
        assert project.ngn("status").returncode == 1
        wait_for_more_runs(project)
        if restart:
            project.kill()
            wait_for_more_runs(project.start())
    assert_all_recorded(project, started_ids(project))
    wait_for(lambda: not project.ask("status")["troubles"], "the health error to clear")


def test_a_damaged_history_is_left_alone_while_jobs_keep_running(project):
    project.write("tasks/pulse.yaml", PULSE)
    wait_for_more_runs(project.start(), 1)
    project.stop()
    earlier, history = len(started_ids(project)), project.root / "ngn.sqlite"
    history.write_bytes(damage := b"not a database" * 1000)
    wait_for_more_runs(project.start())
    assert "is damaged" in project.ask("status")["troubles"][0]
    assert history.read_bytes() == damage
    history.rename(project.root / "damaged.sqlite")
    wait_for(lambda: not project.ask("status")["troubles"], "a new history")
    assert_all_recorded(project, started_ids(project)[earlier + 1 :])
    assert project.rows("SELECT key FROM tasks WHERE defined") == [{"key": "pulse"}]


def test_a_history_from_a_newer_release_is_refused(project):
    project.start().stop()
    with contextlib.closing(sqlite3.connect(project.locations.history)) as db:
        db.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
    assert "newer release" in start_up_error(project)


def test_two_schedulers_cannot_share_a_history(project, tmp_path):
    other = Project(tmp_path / "other", f"db_path: {project.start().locations.history}")
    assert "its own db_path" in start_up_error(other)


def test_another_programs_database_is_refused(project):
    with contextlib.closing(sqlite3.connect(project.locations.history)) as db:
        db.execute("CREATE TABLE customers (name)")
    before = (project.root / "ngn.sqlite").read_bytes()
    assert "not a history" in start_up_error(project)
    assert (project.root / "ngn.sqlite").read_bytes() == before


def test_a_migration_keeps_a_copy_and_is_all_or_nothing(tmp_path, monkeypatch):
    path = str(tmp_path / "ngn.sqlite")
    histories.build(path, runs=50, tasks=2)
    version, step = schema.VERSION, tmp_path / f"{schema.VERSION + 1:03}.sql"
    monkeypatch.setattr(schema, "VERSION", version + 1)
    monkeypatch.setattr(schema, "MIGRATIONS", str(tmp_path))

    def migrate(script):
        step.write_text(script)
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            schema.migrate(db, path)

    def state(file):
        with contextlib.closing(sqlite3.connect(file)) as db:
            runs = db.execute("SELECT count(*) FROM task_runs").fetchone()[0]
            return schema.check_readable(db), runs

    _, runs = state(path)
    with pytest.raises(sqlite3.Error):
        migrate("DELETE FROM task_runs; nonsense")
    assert state(path) == (version, runs)
    migrate("DELETE FROM task_runs")
    assert (state(path), state(f"{path}.v{version}")) == ((version + 1, 0), (version, runs))


def test_a_run_that_the_ledger_has_forgotten_does_not_stay_running(project):
    project.start().stop()
    with contextlib.closing(sqlite3.connect(project.locations.history)) as db, db:
        histories.insert(db, "task_runs", id=9, task="old", status="running", scheduled_for=1)
    assert project.start().runs("old")[0]["reason"] == "lost"


def test_text_that_is_not_unicode_is_still_written(project):
    project.write("tasks/pulse.yaml", PULSE)
    project.start().ask("pause", task="pulse", reason="caf\udce9")
    assert project.rows("SELECT reason FROM pauses") == [{"reason": "caf?"}]
    assert project.trigger("pulse")["status"] == "success"
