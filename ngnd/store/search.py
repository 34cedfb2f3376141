"""Paging and searching back through runs and logs, within a budget of rows and time.

Each row has its time as `at`, and as `mark` the value of `before` that goes on from it.
"""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ngnd.store import queries
from ngnd.store.insights import BRIEF, LAST_ID
from ngnd.store.queries import Row, stream


class Reach(NamedTuple):
    rows: int
    seconds: float


GLANCE = Reach(1000, 0.1)  # so that a page comes at once
DIG = Reach(LAST_ID, 1.0)  # short enough not to hold up the scheduler's checkpoints
LOG_STATUSES = ("info", "warning", "error")
STREAMS = ("stdout", "stderr", "log", "ngn")


class Page(NamedTuple):
    rows: list[Row]
    last: Row | None  # the last row looked at, from which to go on; None if nothing is older
    full: bool  # else it ran out of rows or of reach


def take(
    rows: Iterator[Row], size: int, wanted: Callable[[Row], bool] = bool, reach: Reach | None = None
) -> Page:
    found: list[Row] = []
    last = None
    start = time.monotonic()
    for seen, row in enumerate(rows):
        spent = reach and seen and (seen >= reach.rows or time.monotonic() - start > reach.seconds)
        if spent or len(found) == size:
            return Page(found, last, len(found) == size)
        last = row
        if wanted(row):
            found.append(row)
    return Page(found, None, False)


def runs(
    db: sqlite3.Connection, task: str | None, status: str | None, before: int, *, texts: bool
) -> Iterator[Row]:
    """Runs, newest first. With `texts`, each has all that a search looks in, as `text`."""
    parts = ("task", "reason", "detail", "skip_reason", "trigger", "result")
    text = " || char(10) || ".join(f"ifnull({part}, '')" for part in parts) if texts else "''"
    columns = f"{BRIEF}, id AS mark, scheduled_for AS at, {text} AS text"
    while batch := queries.runs(
        db, task=task, status=status, before=before, limit=64, columns=columns
    ):
        yield from batch
        before = batch[-1]["id"]


def logs(db: sqlite3.Connection, task: str | None, before: int, seq: int) -> Iterator[Row]:
    """Log rows, newest first. To go on from a row, give its `seq` as well as its mark."""
    if task is None:
        sql = """SELECT logs.*, logs.id AS mark, created_at AS at, task FROM logs
            LEFT JOIN task_runs ON task_runs.id = task_run_id
            WHERE logs.id < :before ORDER BY logs.id DESC"""
    else:
        # A run without output gives a row with no value, so that it counts against the reach.
        sql = """SELECT run.id AS mark, task_run_id, task, ifnull(seq, -1) AS seq, logs.status,
                stream, value, ifnull(created_at, scheduled_for) AS at
            FROM task_runs AS run INDEXED BY runs_by_task
            LEFT JOIN logs ON task_run_id = run.id
                AND seq < CASE run.id WHEN :before THEN :seq ELSE :last END
            WHERE task = :task AND run.id <= :before ORDER BY run.id DESC, logs.seq DESC"""
    return stream(db, sql, {"task": task, "before": before, "seq": seq, "last": LAST_ID})
