"""Keeping the history within its age and size, a little at a time."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator

from ngnd.core.settings import Retention
from ngnd.core.timing import Instant

AT_ONCE = 200  # runs
OLDEST = """
    SELECT scheduled_for, id, task, status FROM task_runs
    WHERE (scheduled_for, id) > (?, ?) AND scheduled_for < ? ORDER BY scheduled_for, id LIMIT ?
"""
STORED_KEYS = "SELECT total(length(CAST(value AS BLOB)) + 2 * length(task || key) + 50) FROM kvs"
OLDEST_KEPT = "SELECT id FROM task_runs WHERE task = ? ORDER BY id DESC LIMIT 1 OFFSET ?"
DROP_VERSIONS = """
    DELETE FROM task_versions WHERE task = ?1
    AND id < (SELECT version_id FROM task_runs WHERE task = ?1 ORDER BY id LIMIT 1)
    AND id NOT IN (SELECT version_id FROM tasks WHERE key = ?1)
    AND NOT EXISTS (SELECT 1 FROM task_runs WHERE task = ?1 AND version_id = task_versions.id)
"""


def used(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def prune(db: sqlite3.Connection, policy: Retention, now: Instant) -> Iterator[None]:
    """One pass, oldest first. It yields between transactions, to let other writing through."""
    place = (-(1 << 62), 0)
    # Well under the cap once it is reached, or each new run would start another pass.
    goal = policy.size
    if used(db) > goal:
        goal += db.execute(STORED_KEYS).fetchone()[0]  # no run is dropped to make room for those
        goal -= policy.size // 10 * (used(db) > goal)
    while True:
        over = used(db) > goal
        before, count = (1 << 62, AT_ONCE // 10) if over else (now - policy.age, AT_ONCE)
        if not (rows := db.execute(OLDEST, (*place, before, count)).fetchall()):
            break
        place = rows[-1][:2]
        kept = {task: _oldest_kept(db, task, policy.keep) for task in {row[2] for row in rows}}
        doomed = {
            run_id: task
            for _, run_id, task, status in rows
            if run_id < kept[task] and status not in ("pending", "running")
        }
        if doomed:
            _delete(db, doomed)
        yield
    # Free pages are soon used again; only a surplus goes back to the file system.
    while (free := db.execute("PRAGMA freelist_count").fetchone()[0]) > 256:
        db.executescript("PRAGMA incremental_vacuum(1000)")
        if db.execute("PRAGMA freelist_count").fetchone()[0] >= free:
            break
        yield


def _oldest_kept(db: sqlite3.Connection, task: str, keep: int) -> int:
    row = db.execute(OLDEST_KEPT, (task, max(keep, 1) - 1)).fetchone()
    return row[0] if row else 0


def _delete(db: sqlite3.Connection, runs: dict[int, str]) -> None:
    ids = (json.dumps(list(runs)),)
    with db:
        db.execute("BEGIN IMMEDIATE")
        for table, column in (
            ("logs", "task_run_id"),
            ("timings", "task_run_id"),
            ("task_runs", "id"),
        ):
            db.execute(
                f"DELETE FROM {table} WHERE {column} IN (SELECT value FROM json_each(?))", ids
            )
        db.executemany(DROP_VERSIONS, ((task,) for task in set(runs.values())))
