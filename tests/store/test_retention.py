"""Keeping the history within its age and size limits."""

import contextlib
import sqlite3

import pytest

from ngnd.core.settings import Retention
from ngnd.store import retention
from tests.support import histories, wait_for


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


def test_the_daemon_keeps_the_history_within_its_size_limit(project):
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


def test_no_run_is_deleted_to_make_room_for_stored_keys(tmp_path):
    path = str(tmp_path / "ngn.sqlite")
    histories.build(path, runs=100, tasks=2, now=1_800_000_000_000)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        runs = db.execute("SELECT id FROM task_runs").fetchall()
        db.execute("INSERT INTO kvs VALUES ('greedy', 'k', hex(zeroblob(3000000)), 0)")
        list(retention.prune(db, Retention(size=2 << 20, keep=1), 0))
        assert db.execute("SELECT id FROM task_runs").fetchall() == runs
