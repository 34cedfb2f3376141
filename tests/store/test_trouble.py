"""A history that is locked, damaged, moved, too new or too large."""

import contextlib
import sqlite3
import subprocess

import pytest

from ngnd.core.settings import Retention
from ngnd.store import retention, schema
from tests.support import histories, wait_for
from tests.support.project import BIN, Project

PULSE = "every: 500ms\noverlap: allow\ncommand: echo $NGN_RUN_ID | tee -a ran"


def ran(project):
    path = project.root / "ran"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def more_runs(project, count=3):
    enough = len(ran(project)) + count
    wait_for(lambda: len(ran(project)) >= enough, "jobs to go on starting")


def assert_all_recorded(project, ids):
    wait_for(lambda: {run["id"] for run in project.runs("pulse", "success")} >= set(ids))
    assert all(project.logs(run_id) == [str(run_id)] for run_id in ids)


def refusal(project):
    done = subprocess.run([BIN / "ngnd", "--root", project.root], capture_output=True, timeout=60)
    assert done.returncode == 1
    return done.stderr.decode()


@pytest.mark.parametrize("restart", [False, True])
def test_a_locked_history_stops_no_job_and_loses_no_outcome(project, restart):
    project.write("tasks/pulse.yaml", PULSE)
    project.start()
    with contextlib.closing(sqlite3.connect(project.locations.history, timeout=30)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        wait_for(lambda: "locked by another program" in project.ngn("status").stdout)
        assert project.ngn("status").returncode == 1
        more_runs(project)
        if restart:
            project.kill()
            more_runs(project.start())
    assert_all_recorded(project, ran(project))
    wait_for(lambda: not project.ask("status")["troubles"], "the trouble to clear")


def test_a_damaged_history_is_left_alone_while_jobs_go_on(project):
    project.write("tasks/pulse.yaml", PULSE)
    more_runs(project.start(), 1)
    project.stop()
    earlier, history = len(ran(project)), project.root / "ngn.sqlite"
    history.write_bytes(damage := b"not a database" * 1000)
    more_runs(project.start())
    assert "is damaged" in project.ask("status")["troubles"][0]
    assert history.read_bytes() == damage
    history.rename(project.root / "damaged.sqlite")
    wait_for(lambda: not project.ask("status")["troubles"], "a new history")
    assert_all_recorded(project, ran(project)[earlier + 1 :])
    assert project.rows("SELECT key FROM tasks WHERE defined") == [{"key": "pulse"}]


def test_a_history_from_a_newer_release_is_refused(project):
    project.start().stop()
    with contextlib.closing(sqlite3.connect(project.locations.history)) as db:
        db.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
    assert "newer release" in refusal(project)


def test_two_schedulers_cannot_share_a_history(project, tmp_path):
    other = Project(tmp_path / "other", f"db_path: {project.start().locations.history}")
    assert "its own db_path" in refusal(other)


def test_somebody_elses_database_is_refused(project):
    with contextlib.closing(sqlite3.connect(project.locations.history)) as db:
        db.execute("CREATE TABLE customers (name)")
    before = (project.root / "ngn.sqlite").read_bytes()
    assert "not a history" in refusal(project)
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


@pytest.mark.parametrize("policy", [Retention(age=1, keep=5), Retention(size=1, keep=5)])
def test_retention_keeps_the_latest_runs_and_the_counts(tmp_path, policy):
    path = str(tmp_path / "ngn.sqlite")
    histories.build(path, runs=2000, tasks=4, now=1_800_000_000_000)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        latest = """SELECT id FROM task_runs AS run WHERE status IN ('pending', 'running') OR id IN
            (SELECT id FROM task_runs WHERE task = run.task ORDER BY id DESC LIMIT 5) ORDER BY id"""
        kept, tasks = db.execute(latest).fetchall(), db.execute("SELECT * FROM tasks").fetchall()
        assert sum(1 for _ in retention.prune(db, policy, 1_800_000_001_000)) > 5
        assert db.execute("SELECT id FROM task_runs ORDER BY id").fetchall() == kept
        assert db.execute("SELECT * FROM tasks").fetchall() == tasks
        orphans = "SELECT 1 FROM logs WHERE task_run_id NOT IN (SELECT id FROM task_runs)"
        assert not db.execute(orphans).fetchall()


def test_the_daemon_holds_the_file_to_its_cap(project):
    project.configure("retention: {size: 2M, keep: 2}")
    project.write("tasks/loud.yaml", "schedule: '@manual'\ncommand: seq 60000")
    project.start()

    def pruned():
        project.trigger("loud")
        return project.rows("SELECT successes FROM tasks")[0]["successes"] > 2 * len(
            project.runs("loud")
        )

    wait_for(pruned, "old runs to go", seconds=120)
    assert project.logs(project.runs("loud")[-1]["id"])[-1] == "60000"


def test_a_run_that_the_ledger_has_forgotten_does_not_stay_running(project):
    project.start().stop()
    with contextlib.closing(sqlite3.connect(project.locations.history)) as db, db:
        histories.insert(db, "task_runs", id=9, task="old", status="running", scheduled_for=1)
    assert project.start().runs("old")[0]["reason"] == "lost"


def test_text_that_is_not_unicode_stops_no_writing(project):
    project.write("tasks/pulse.yaml", PULSE)
    project.start().ask("pause", task="pulse", reason="caf\udce9")
    assert project.rows("SELECT reason FROM pauses") == [{"reason": "caf?"}]
    assert project.trigger("pulse")["status"] == "success"


def test_stored_keys_push_out_no_runs(tmp_path):
    path = str(tmp_path / "ngn.sqlite")
    histories.build(path, runs=100, tasks=2, now=1_800_000_000_000)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        runs = db.execute("SELECT id FROM task_runs").fetchall()
        db.execute("INSERT INTO kvs VALUES ('greedy', 'k', hex(zeroblob(3000000)), 0)")
        list(retention.prune(db, Retention(size=2 << 20, keep=1), 0))
        assert db.execute("SELECT id FROM task_runs").fetchall() == runs
