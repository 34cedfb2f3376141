"""Reading the history, for the command line and the dashboard.

Rows are dicts with their table's columns. No query's cost grows with the number of runs.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from ngnd.system.identity import boot_id, process_identity

Row = dict[str, Any]
Arguments = Sequence[object] | Mapping[str, object]

STATUSES = ("pending", "running", "success", "failure", "skipped")
OPEN = ("pending", "running")
FAILING = "defined AND failures_in_row > 0"

_TIME_SAMPLE = 2000  # fires; more than are ever made ready ahead of an earlier one


def stream(db: sqlite3.Connection, sql: str, args: Arguments = ()) -> Iterator[Row]:
    """Rows that are read only as far as they are asked for."""
    cursor = db.execute(sql, args)
    names = [column[0] for column in cursor.description]
    return map(dict, map(zip, repeat(names), cursor))


def select(db: sqlite3.Connection, sql: str, args: Arguments = ()) -> list[Row]:
    return list(stream(db, sql, args))


def select_one(db: sqlite3.Connection, sql: str, args: Sequence[object] = ()) -> Row | None:
    return next(iter(select(db, sql, args)), None)


def run(db: sqlite3.Connection, run_id: int) -> Row | None:
    if not 0 <= run_id < 1 << 63:
        return None
    return select_one(db, "SELECT * FROM task_runs WHERE id = ?", [run_id])


def runs(
    db: sqlite3.Connection,
    *,
    task: str | None = None,
    status: str | None = None,
    since: int | None = None,
    before: int | None = None,
    limit: int = 20,
    columns: str = "*",
) -> list[Row]:
    """Runs, newest first: those scheduled for `since` or later, with an id below `before`."""
    args = {"task": task, "status": status, "since": since, "before": before, "limit": limit}
    tests = {
        "task": "task = :task",
        "status": "status = :status",
        "since": "scheduled_for >= :since AND id >= :floor",
        "before": "id < :before",
    }
    where = [test for name, test in tests.items() if args[name] is not None]
    if since is not None:
        args["floor"] = first_id_since(db, since)
        if args["floor"] is None:
            return []
    if status is None:
        path = "NOT INDEXED" if task is None else "INDEXED BY runs_by_task"
    elif task is None or status in OPEN:
        path = "INDEXED BY runs_by_status"
    else:
        path = "INDEXED BY runs_by_outcome"
        where.append("status NOT IN ('pending', 'running')")
    sql = f"SELECT {columns} FROM task_runs {path} WHERE {' AND '.join(where) or 1}"
    return select(db, f"{sql} ORDER BY id DESC LIMIT :limit", args)


def first_id_since(db: sqlite3.Connection, since: int) -> int | None:
    """Where a walk back through the ids can stop, or None if nothing is that recent.

    Ids follow time closely, so the lowest is among the first fires from `since` on, or among the
    last ones if a clock that was far ahead has been corrected.
    """
    end = "SELECT id FROM (SELECT id FROM task_runs WHERE scheduled_for >= :since"
    sql = (
        f"SELECT min(id) FROM ({end} ORDER BY scheduled_for LIMIT :sample)"
        f" UNION ALL {end} ORDER BY scheduled_for DESC LIMIT :sample))"
    )
    lowest: int | None = db.execute(sql, {"since": since, "sample": _TIME_SAMPLE}).fetchone()[0]
    return lowest


def attempts(db: sqlite3.Connection, run: Row) -> list[Row]:
    """Every attempt at the fire of `run`, in order."""
    sql = "SELECT * FROM task_runs WHERE id = :first OR retry_of = :first ORDER BY id"
    return select(db, sql, {"first": run["retry_of"] or run["id"]})


def latest_started(db: sqlite3.Connection, task: str) -> Row | None:
    """The task's newest run that was not skipped and is not waiting."""
    found = [
        row
        for status in ("running", "success", "failure")
        for row in runs(db, task=task, status=status, limit=1)
    ]
    return max(found, key=lambda row: row["id"], default=None)


def open_runs(db: sqlite3.Connection, now: int) -> list[Row]:
    """Pending and running runs, oldest first. One that outlasted its next fire is `overdue`."""
    # Each due fire has a row, whatever became of it, so no schedule needs to be worked out.
    sql = """
        SELECT *, status = 'running' AND EXISTS (
            SELECT 1 FROM (
                SELECT scheduled_for, trigger FROM task_runs INDEXED BY runs_by_task
                WHERE task = run.task ORDER BY id DESC LIMIT 20
            ) WHERE trigger = 'schedule' AND scheduled_for > run.started_at AND scheduled_for <= ?
        ) AS overdue
        FROM task_runs AS run INDEXED BY runs_by_status
        WHERE status IN ('pending', 'running') ORDER BY id
    """
    return select(db, sql, [now])


def logs(db: sqlite3.Connection, run_id: int, *, after: int = -1, limit: int = -1) -> list[Row]:
    """A run's log in order, from beyond `seq` = `after`. A row may hold several lines."""
    sql = "SELECT * FROM logs WHERE task_run_id = ? AND seq > ? ORDER BY seq LIMIT ?"
    return select(db, sql, [run_id, after, limit])


def log_tail(db: sqlite3.Connection, run_id: int, lines: int) -> list[Row]:
    """The rows that hold a run's last `lines` lines, in order, the first cut to fit."""
    sql = "SELECT * FROM logs WHERE task_run_id = ? ORDER BY seq DESC LIMIT ?"
    tail = []
    for row in select(db, sql, [run_id, lines]):
        if lines <= 0:
            break
        kept = row["value"].split("\n")[-lines:]
        tail.append(row | {"value": "\n".join(kept)})
        lines -= len(kept)
    return tail[::-1]


def timings(db: sqlite3.Connection, run_id: int, limit: int = -1) -> list[Row]:
    sql = "SELECT * FROM timings WHERE task_run_id = ? ORDER BY seq LIMIT ?"
    return select(db, sql, [run_id, limit])


def task(db: sqlite3.Connection, key: str) -> Row | None:
    """A task, even one whose definition is gone."""
    return select_one(db, "SELECT * FROM tasks WHERE key = ?", [key])


def tasks(db: sqlite3.Connection, columns: str = "*") -> list[Row]:
    """The tasks that are defined, by key."""
    return select(db, f"SELECT {columns} FROM tasks WHERE defined ORDER BY key")


def task_keys(db: sqlite3.Connection) -> list[str]:
    return [row[0] for row in db.execute("SELECT key FROM tasks WHERE defined ORDER BY key")]


def task_counts(db: sqlite3.Connection) -> Row:
    """How many `tasks` are defined, and how many of them are `disabled`."""
    sql = "SELECT count(*) AS tasks, coalesce(sum(NOT enabled), 0) AS disabled FROM tasks"
    return select(db, f"{sql} WHERE defined")[0]


def failing_count(db: sqlite3.Connection) -> int:
    count: int = db.execute(f"SELECT count(*) FROM tasks WHERE {FAILING}").fetchone()[0]
    return count


def failing(db: sqlite3.Connection, limit: int = -1) -> list[Row]:
    """The tasks whose latest fire failed, the freshest failure first."""
    sql = f"SELECT * FROM tasks WHERE {FAILING} ORDER BY last_ended_at DESC LIMIT ?"
    return select(db, sql, [limit])


def upcoming(db: sqlite3.Connection, now: int, limit: int) -> list[Row]:
    """The tasks that fire soonest, less those that will be paused then."""
    sql = """
        SELECT * FROM tasks WHERE defined AND enabled AND next_at IS NOT NULL AND NOT EXISTS (
            SELECT 1 FROM pauses
            WHERE (task = '*' OR task = key) AND (until IS NULL OR until > max(next_at, ?))
        ) ORDER BY next_at, key LIMIT ?
    """
    return select(db, sql, [now, limit])


def version(db: sqlite3.Connection, version_id: int | None) -> Row | None:
    return select_one(db, "SELECT * FROM task_versions WHERE id = ?", [version_id])


def definition(shown: str) -> list[Row]:
    """A version's `definition` as rows of `field`, `value` and `origin`."""
    return [
        {"field": field, "value": value, "origin": origin}
        for field, (value, origin) in json.loads(shown).items()
    ]


def pauses(db: sqlite3.Connection, now: int) -> list[Row]:
    """The pauses in force. The task `*` stands for all."""
    return select(db, "SELECT * FROM pauses WHERE until IS NULL OR until > ? ORDER BY task", [now])


def problems(db: sqlite3.Connection) -> list[Row]:
    return select(db, "SELECT * FROM problems ORDER BY file, line")


def locks(db: sqlite3.Connection) -> list[Row]:
    return select(db, "SELECT * FROM locks ORDER BY name")


def daemon(db: sqlite3.Connection) -> Row | None:
    """The scheduler's row, with `alive`: false if it crashed. None after a clean stop."""
    row = select_one(db, "SELECT * FROM daemon")
    return row and row | {"alive": _alive(row["pid"], row["identity"])}


def _alive(pid: int, identity: str) -> bool:
    if found := process_identity(pid):
        return found == identity
    try:
        os.kill(pid, 0)
    except PermissionError:  # it is there, but /proc hides other users' processes
        return identity.startswith(boot_id())
    except ProcessLookupError:
        pass
    return False
