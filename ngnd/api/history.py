"""Reading the history.

Rows are dicts with the columns of ngn-history(5), which are also the names in the commands' JSON.
No query's cost grows with the number of runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ngnd.core.problem import Problem
from ngnd.system.identity import boot_id, process_identity

Row = dict[str, Any]
SqlParameters = Sequence[object] | Mapping[str, object]

STATUSES = ("pending", "running", "success", "failure", "skipped")
OPEN_STATUSES = ("pending", "running")
MAX_ID = (1 << 63) - 1  # SQLite's largest integer

_TIME_SAMPLE_ROWS = 2000  # more fires than are ever prepared ahead of an earlier one
_LOG_PAGE_ROWS = 500
_LOG_OF_RUN = "task_run_id = :run AND (:step IS NULL OR step = :step)"


class History:
    """The queries on one open history database.

    `stream`, `select` and the `columns` arguments take SQL, and are for this package's own use.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def close(self) -> None:
        self.db.close()

    def begin_snapshot(self) -> None:
        """Have all later queries see the history as of one moment."""
        self.db.execute("BEGIN")

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Have the queries in a block see the history as of one moment."""
        self.begin_snapshot()
        try:
            yield
        finally:
            self.db.rollback()

    def stream(self, sql: str, parameters: SqlParameters = ()) -> Iterator[Row]:
        """Rows that are read only as far as they are asked for."""
        cursor = self.db.execute(sql, parameters)
        names = [column[0] for column in cursor.description]
        return (dict(zip(names, values, strict=True)) for values in cursor)

    def select(self, sql: str, parameters: SqlParameters = ()) -> list[Row]:
        return list(self.stream(sql, parameters))

    def select_one(self, sql: str, parameters: SqlParameters = ()) -> Row | None:
        rows = self.select(sql, parameters)
        return rows[0] if rows else None

    # Runs

    def run(self, run_id: int) -> Row | None:
        if not 0 <= run_id <= MAX_ID:
            return None
        return self.select_one("SELECT * FROM task_runs WHERE id = ?", [run_id])

    def runs(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: int | None = None,
        before: int | None = None,
        limit: int = 20,
        columns: str = "*",
    ) -> list[Row]:
        """Runs, newest first: those scheduled for `since` or later, with an id below `before`."""
        values = {"task": task, "status": status, "since": since, "before": before, "limit": limit}
        filters = {
            "task": "task = :task",
            "status": "status = :status",
            "since": "scheduled_for >= :since AND id >= :first_id",
            "before": "id < :before",
        }
        conditions = [sql for name, sql in filters.items() if values[name] is not None]
        if since is not None:
            values["first_id"] = self.first_id_since(since)
            if values["first_id"] is None:
                return []
        if status is None:
            index = "NOT INDEXED" if task is None else "INDEXED BY runs_by_task"
        elif task is None or status in OPEN_STATUSES:
            index = "INDEXED BY runs_by_status"
        else:
            index = "INDEXED BY runs_by_outcome"
            conditions.append("status NOT IN ('pending', 'running')")  # the index's own condition
        where = " AND ".join(conditions) or "true"
        sql = f"SELECT {columns} FROM task_runs {index} WHERE {where} ORDER BY id DESC LIMIT :limit"
        return self.select(sql, values)

    def first_id_since(self, since: int) -> int | None:
        """The lowest id of a run scheduled for `since` or later, or None if there is none.

        Ids follow time closely, so the lowest is among the first fires from `since` on, or among
        the last ones if a clock that was far ahead has been corrected.
        """
        recent = "SELECT id FROM task_runs WHERE scheduled_for >= :since"
        sql = f"""SELECT min(id) FROM (
            SELECT id FROM ({recent} ORDER BY scheduled_for LIMIT :sample)
            UNION ALL SELECT id FROM ({recent} ORDER BY scheduled_for DESC LIMIT :sample))"""
        values = {"since": since, "sample": _TIME_SAMPLE_ROWS}
        lowest: int | None = self.db.execute(sql, values).fetchone()[0]
        return lowest

    def attempts(self, run: Row) -> list[Row]:
        """Every attempt at the fire of `run`, in order."""
        sql = "SELECT * FROM task_runs WHERE id = :first OR retry_of = :first ORDER BY id"
        return self.select(sql, {"first": run["retry_of"] or run["id"]})

    def latest_started(self, task: str) -> Row | None:
        """The task's newest run that was not skipped and is not waiting."""
        candidates = []
        for status in ("running", "success", "failure"):
            candidates += self.runs(task=task, status=status, limit=1)
        return max(candidates, key=lambda row: row["id"], default=None)

    def open_runs(self) -> list[Row]:
        """Pending and running runs, oldest first."""
        return self.select("""SELECT * FROM task_runs INDEXED BY runs_by_status
            WHERE status IN ('pending', 'running') ORDER BY id""")

    def running_counts(self) -> dict[str, int]:
        """The number of running runs, for each task that has any."""
        sql = """SELECT task, count(*) FROM task_runs INDEXED BY runs_by_status
            WHERE status = 'running' GROUP BY task"""
        return dict(self.db.execute(sql))

    # What runs recorded

    def logs(
        self, run_id: int, *, after: int = -1, limit: int = -1, step: str | None = None
    ) -> list[Row]:
        """A run's log in order, from beyond `seq` = `after`. A row may hold several lines."""
        sql = f"SELECT * FROM logs WHERE {_LOG_OF_RUN} AND seq > :after ORDER BY seq LIMIT :limit"
        return self.select(sql, {"run": run_id, "step": step, "after": after, "limit": limit})

    def iter_logs(
        self,
        run_id: int,
        *,
        after: int = -1,
        page_rows: int = _LOG_PAGE_ROWS,
        step: str | None = None,
    ) -> Iterator[Row]:
        """As `logs`, in pages: a huge log needs little memory, and holds up no checkpoint."""
        while page := self.logs(run_id, after=after, limit=page_rows, step=step):
            yield from page
            after = page[-1]["seq"]

    def log_tail(self, run_id: int, lines: int, *, step: str | None = None) -> list[Row]:
        """The rows that hold a run's last `lines` lines, in order, the first cut to fit."""
        sql = f"SELECT * FROM logs WHERE {_LOG_OF_RUN} ORDER BY seq DESC LIMIT :limit"
        tail = []
        for row in self.select(sql, {"run": run_id, "step": step, "limit": lines}):
            if lines <= 0:
                break
            kept = row["value"].split("\n")[-lines:]
            tail.append(row | {"value": "\n".join(kept)})
            lines -= len(kept)
        return tail[::-1]

    def steps(self, run_id: int) -> list[Row]:
        """A run's steps in order. It has none unless it started, with `steps` or `finally`."""
        steps = self.select("SELECT * FROM steps WHERE task_run_id = ? ORDER BY position", [run_id])
        for step in steps:
            if isinstance(step["output"], bytes):
                step["output"] = step["output"].decode(errors="surrogateescape")
        return steps

    def step_outputs(self, run_id: int) -> dict[str, str]:
        """The outputs that a run's steps gave, or that it took over from an earlier run."""
        return {
            row["output_name"]: row["output"] for row in self.steps(run_id) if row["output_name"]
        }

    def timings(self, run_id: int, limit: int = -1) -> list[Row]:
        sql = "SELECT * FROM timings WHERE task_run_id = ? ORDER BY seq LIMIT ?"
        return self.select(sql, [run_id, limit])

    def stored_value(self, task: str, key: str) -> Row | None:
        """One entry of a task's `ctx.kv`."""
        return self.select_one("SELECT * FROM kvs WHERE task = ? AND key = ?", [task, key])

    # Tasks

    def task(self, key: str) -> Row | None:
        """A task, even one whose definition is gone."""
        return self.select_one("SELECT * FROM tasks WHERE key = ?", [key])

    def tasks(self) -> list[Row]:
        """The tasks that are defined, by key."""
        return self.select("SELECT * FROM tasks WHERE defined ORDER BY key")

    def task_values(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """Only the named columns of `tasks()`, which is much faster for many tasks."""
        sql = f"SELECT {', '.join(names)} FROM tasks WHERE defined ORDER BY key"
        return self.db.execute(sql).fetchall()

    def task_keys(self) -> list[str]:
        return [key for (key,) in self.task_values(["key"])]

    def removed_task_keys(self) -> set[str]:
        return {key for (key,) in self.db.execute("SELECT key FROM tasks WHERE NOT defined")}

    def task_counts(self) -> tuple[int, int]:
        """How many tasks are defined, and how many of those are disabled."""
        sql = "SELECT count(*), coalesce(sum(NOT enabled), 0) FROM tasks WHERE defined"
        defined, disabled = self.db.execute(sql).fetchone()
        return defined, disabled

    def upcoming(self, now: int, limit: int) -> list[Row]:
        """The tasks that fire soonest, without those that will be paused then."""
        sql = """
            SELECT * FROM tasks WHERE defined AND enabled AND next_at IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM pauses
                WHERE (task = '*' OR task = key) AND (until IS NULL OR until > max(next_at, ?))
            ) ORDER BY next_at, key LIMIT ?
        """
        return self.select(sql, [now, limit])

    def version(self, version_id: int | None) -> Row | None:
        return self.select_one("SELECT * FROM task_versions WHERE id = ?", [version_id])

    def versions(self, task: str, before: int, limit: int) -> list[Row]:
        """A task's versions with an id below `before`, newest first, without their texts."""
        sql = """SELECT id, digest, created_at FROM task_versions WHERE id IN (
            SELECT id FROM task_versions WHERE task = ? AND id < ? ORDER BY id DESC LIMIT ?
        ) ORDER BY id DESC"""
        return self.select(sql, [task, before, limit])

    # The scheduler

    def pauses(self, now: int) -> list[Row]:
        """The pauses in force. The task `*` stands for all."""
        sql = "SELECT * FROM pauses WHERE until IS NULL OR until > ? ORDER BY task"
        return self.select(sql, [now])

    def problems(self) -> list[Problem]:
        """What the scheduler last rejected."""
        sql = "SELECT file, line, field, message, key FROM problems ORDER BY file, line"
        return [Problem(*values) for values in self.db.execute(sql)]

    def locks(self) -> list[Row]:
        return self.select("SELECT * FROM locks ORDER BY name")

    def daemon(self) -> Row | None:
        """The scheduler's row, with `alive`: false if it crashed. None after a clean stop."""
        row = self.select_one("SELECT * FROM daemon")
        if row is not None:
            row["alive"] = _is_alive(row["pid"], row.pop("identity"))
        return row


def definition_fields(definition: str) -> list[Row]:
    """A version's `definition` as rows of `field`, `value` and `origin`."""
    return [
        {"field": field, "value": value, "origin": origin}
        for field, (value, origin) in json.loads(definition).items()
    ]


def field_values(version: Row | None) -> dict[str, Any]:
    """The value of each field that a version sets."""
    fields = definition_fields(version["definition"]) if version else []
    return {field["field"]: field["value"] for field in fields}


def _is_alive(pid: int, identity: str) -> bool:
    if found := process_identity(pid):
        return found == identity
    try:
        os.kill(pid, 0)
    except PermissionError:  # it exists, but /proc hides other users' processes
        return identity.startswith(boot_id())
    except ProcessLookupError:
        pass
    return False
