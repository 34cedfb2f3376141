"""Keeping the history within its age and size limits."""

import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

from ngnd import Registry, RowParser, Schedule, SqliteSource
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


def test_nothing_of_a_one_off_job_outlasts_the_retention(tmp_path):
    path, now = tmp_path / "history.db", datetime.now(UTC)
    chain = Schedule().source(SqliteSource(tmp_path / "jobs.db")).task(RowParser)
    chain = chain.registry(Registry("pass", lambda: None)).executor("process").history(path)
    target = {"type": "handler", "key": "pass"}
    with chain.sync("60s", allow_empty=True).background() as schedule:
        for key in ("waiting", "cancelled", "reused"):
            schedule.add({"key": key, "at": now + timedelta(days=1), "target": target})
        schedule.add({"key": "reused", "schedule": "@yearly", "target": target})
        schedule.add({"key": "done", "at": now, "target": target})
        schedule.trigger("reused")
        wait_for(lambda: len(schedule.runs(status="success")) == 2, "the runs")
        schedule.remove("cancelled")
        schedule.remove("reused")
        wait_for(lambda: [task.key for task in schedule.status().tasks] == ["waiting"])

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:

        def keys_after(days):
            then = round((now + timedelta(days=days)).timestamp() * 1000)
            list(retention.prune(db, Retention(), then))
            queries = ("key FROM tasks", "task FROM task_versions", "task FROM task_runs")
            return [{key for (key,) in db.execute(f"SELECT {query}")} for query in queries]

        assert keys_after(29) == [{"waiting", "reused", "done"}] * 2 + [{"reused", "done"}]
        assert keys_after(31) == [{"waiting", "reused"}] * 2 + [{"reused"}]
        assert db.execute("SELECT task FROM _one_offs").fetchall() == [("waiting",)]
