"""Reading the history.

Rows are dicts with the columns of ngn-history(5), which are also the names in the commands' JSON.
No query's cost grows with the number of runs.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from ngnd.api.log_rows import in_current_form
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


QueryT = TypeVar("QueryT", bound=Callable[..., Any])
DELEGATED_QUERIES: dict[str, Callable[..., Any]] = {}  # by name


def delegated(query: QueryT) -> QueryT:
    """Marks a query that a delegate may make. Its first argument is a `History`.

    The delegate chooses its other arguments, as JSON, so none of them may be SQL. It is run by
    api/history_reader.py, which must import its module, on a `GrantedHistory`.
    """
    DELEGATED_QUERIES[query.__name__] = query

    @functools.wraps(query)
    def call(history: History, /, *arguments: object, **options: object) -> object:
        if history.is_remote:
            return history.forward(query.__name__, arguments, options)
        return query(history, *arguments, **options)

    return cast(QueryT, call)


class RunSpan(NamedTuple):
    """A range of times, and the ids between which the runs that were scheduled in it lie."""

    since: int | None
    until: int | None
    first_id: int
    last_id: int


class History:
    """The queries on one open history database.

    `stream`, `select` and the `columns` arguments take SQL, and are for this package's own use.
    """

    is_remote = False  # true for a delegate's, which has no `db`

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def forward(self, name: str, arguments: Sequence[object], options: Mapping[str, object]) -> Any:
        """Have the scheduler answer a query of a remote history."""
        raise NotImplementedError

    def check_columns(self, columns: Sequence[str]) -> None:
        """Raises RefusedError if this history's user may not choose these, which are SQL."""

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

    @delegated
    def run(self, run_id: int) -> Row | None:
        if not 0 <= run_id <= MAX_ID:
            return None
        return self.select_one("SELECT * FROM task_runs WHERE id = ?", [run_id])

    @delegated
    def runs(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: int | None = None,
        until: int | None = None,
        before: int | None = None,
        limit: int = 20,
        columns: str = "*",
    ) -> list[Row]:
        """Runs, newest first: scheduled in [`since`, `until`), with an id below `before`."""
        span = self.run_span(since, until)
        rows = self.stream_runs(
            span, task=task, status=status, before=before, limit=limit, columns=columns
        )
        return list(rows)

    def stream_runs(
        self,
        span: RunSpan,
        *,
        task: str | None,
        status: str | None,
        before: int | None,
        columns: str,
        limit: int = -1,
    ) -> Iterator[Row]:
        source, values = _runs_source(span, task, status, before)
        sql = f"SELECT {columns} FROM {source} ORDER BY id DESC LIMIT :limit"
        return self.stream(sql, values | {"limit": limit})

    def count_runs(self, span: RunSpan, *, task: str | None, status: str | None, limit: int) -> int:
        source, values = _runs_source(span, task, status, None)
        sql = f"SELECT count(*) FROM (SELECT 1 FROM {source} LIMIT :limit)"
        return int(self.db.execute(sql, values | {"limit": limit}).fetchone()[0])

    def run_span(self, since: int | None, until: int | None) -> RunSpan:
        first_id = 0 if since is None else self.first_id_since(since) or MAX_ID
        last_id = MAX_ID if until is None else self._last_id_before(until)
        return RunSpan(since, until, first_id, last_id)

    def _last_id_before(self, until: int) -> int:
        """No run that was scheduled before `until` has a higher id.

        The highest is among the last fires before then, or among the retries of the last retried.
        """
        values = {"until": until, "sample": _TIME_SAMPLE_ROWS}
        sql = """SELECT max(id) FROM (SELECT id FROM task_runs WHERE scheduled_for < :until
            ORDER BY scheduled_for DESC LIMIT :sample)"""
        last_fire: int = self.db.execute(sql, values).fetchone()[0] or 0
        sql = """SELECT max(id) FROM (SELECT id FROM task_runs INDEXED BY runs_by_fire
            WHERE retry_of <= :last_fire ORDER BY retry_of DESC LIMIT :sample)"""
        last_retry: int = self.db.execute(sql, values | {"last_fire": last_fire}).fetchone()[0] or 0
        return max(last_fire, last_retry)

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

    @delegated
    def attempts(self, run: Row) -> list[Row]:
        """Every attempt at the fire of `run`, in order."""
        sql = "SELECT * FROM task_runs WHERE id = :first OR retry_of = :first ORDER BY id"
        return self.select(sql, {"first": run["retry_of"] or run["id"]})

    @delegated
    def latest_started(self, task: str) -> Row | None:
        """The task's newest run that was not skipped and is not waiting."""
        candidates = []
        for status in ("running", "success", "failure"):
            candidates += self.runs(task=task, status=status, limit=1)
        return max(candidates, key=lambda row: row["id"], default=None)

    @delegated
    def open_runs(self) -> list[Row]:
        """Pending and running runs, oldest first."""
        return self.select("""SELECT * FROM task_runs INDEXED BY runs_by_status
            WHERE status IN ('pending', 'running') ORDER BY id""")

    @delegated
    def running_counts(self) -> dict[str, int]:
        """The number of running runs, for each task that has any."""
        sql = """SELECT task, count(*) FROM task_runs INDEXED BY runs_by_status
            WHERE status = 'running' GROUP BY task"""
        return dict(self.db.execute(sql))

    # What runs recorded

    @delegated
    def logs(
        self, run_id: int, *, after: int = -1, limit: int = -1, step: str | None = None
    ) -> list[Row]:
        """A run's log in order, from beyond `seq` = `after`. A row may hold several lines."""
        sql = f"SELECT * FROM logs WHERE {_LOG_OF_RUN} AND seq > :after ORDER BY seq LIMIT :limit"
        rows = self.stream(sql, {"run": run_id, "step": step, "after": after, "limit": limit})
        return [in_current_form(row) for row in rows]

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

    @delegated
    def log_tail(self, run_id: int, lines: int, *, step: str | None = None) -> list[Row]:
        """The rows that hold a run's last `lines` lines, in order, the first cut to fit."""
        sql = f"SELECT * FROM logs WHERE {_LOG_OF_RUN} ORDER BY seq DESC"
        tail: list[Row] = []
        for row in map(in_current_form, self.stream(sql, {"run": run_id, "step": step})):
            is_piece = bool(tail and row["continued"] and not tail[-1]["left_out"])
            if is_piece:  # of a line that has been counted
                tail.append(row)
                continue
            if lines <= 0:
                break
            kept = row["value"].split("\n")[-lines:]
            styled = row["styled"] and "\n".join(row["styled"].split("\n")[-lines:])
            tail.append(row | {"value": "\n".join(kept), "styled": styled})
            is_cut = row["value"].count("\n") >= lines
            lines -= len(kept)
            if is_cut:
                break
        return tail[::-1]

    @delegated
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

    @delegated
    def timings(self, run_id: int, limit: int = -1) -> list[Row]:
        sql = "SELECT * FROM timings WHERE task_run_id = ? ORDER BY seq LIMIT ?"
        return self.select(sql, [run_id, limit])

    def stored_value(self, task: str, key: str) -> Row | None:
        """One entry of a task's `ctx.kv`."""
        return self.select_one("SELECT * FROM kvs WHERE task = ? AND key = ?", [task, key])

    # Tasks

    @delegated
    def task(self, key: str) -> Row | None:
        """A task, even one whose definition is gone."""
        return self.select_one("SELECT * FROM tasks WHERE key = ?", [key])

    @delegated
    def tasks(self) -> list[Row]:
        """The tasks that are defined, by key."""
        return self.select("SELECT * FROM tasks WHERE defined ORDER BY key")

    @delegated
    def task_values(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """Only the named columns of `tasks()`, which is much faster for many tasks."""
        self.check_columns(names)
        sql = f"SELECT {', '.join(names)} FROM tasks WHERE defined ORDER BY key"
        return self.db.execute(sql).fetchall()

    def task_keys(self) -> list[str]:
        return [key for (key,) in self.task_values(["key"])]

    def removed_task_keys(self) -> set[str]:
        return {key for (key,) in self.db.execute("SELECT key FROM tasks WHERE defined = 0")}

    @delegated
    def task_counts(self) -> tuple[int, int]:
        """How many tasks are defined, and how many of those are disabled."""
        sql = """SELECT (SELECT count(*) FROM tasks WHERE defined = 1),
            (SELECT count(*) FROM tasks WHERE defined = 1 AND enabled = 0)"""
        defined, disabled = self.db.execute(sql).fetchone()
        return defined, disabled

    @delegated
    def upcoming(self, now: int, limit: int) -> list[Row]:
        """The tasks that fire soonest, without those that will be paused then."""
        sql = """
            SELECT * FROM tasks
            WHERE defined = 1 AND enabled = 1 AND next_at IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM pauses
                WHERE (task = '*' OR task = key) AND (until IS NULL OR until > max(next_at, ?))
            ) ORDER BY next_at, key LIMIT ?
        """
        return self.select(sql, [now, limit])

    @delegated
    def version(self, version_id: int | None) -> Row | None:
        return self.select_one("SELECT * FROM task_versions WHERE id = ?", [version_id])

    def previous_version(self, version: Row) -> Row | None:
        """The version that this one replaced, unless retention has removed it."""
        if version["previous_id"] is not None:
            return self.version(version["previous_id"])
        earlier = self.versions(version["task"], version["id"], 1)  # release 0.1.0 did not say
        return self.version(earlier[0]["id"]) if earlier else None

    def versions(self, task: str, before: int, limit: int) -> list[Row]:
        """A task's versions with an id below `before`, newest first, without their texts."""
        sql = """SELECT id, digest, created_at, hidden_changes FROM task_versions WHERE id IN (
            SELECT id FROM task_versions WHERE task = ? AND id < ? ORDER BY id DESC LIMIT ?
        ) ORDER BY id DESC"""
        return self.select(sql, [task, before, limit])

    # The scheduler

    @delegated
    def pauses(self, now: int) -> list[Row]:
        """The pauses in force. The task `*` stands for all."""
        sql = "SELECT * FROM pauses WHERE until IS NULL OR until > ? ORDER BY task"
        return self.select(sql, [now])

    @delegated
    def problems(self) -> list[Problem]:
        """What the scheduler last rejected."""
        sql = "SELECT file, line, field, message, key FROM problems ORDER BY file, line"
        return [Problem(*values) for values in self.db.execute(sql)]

    def locks(self) -> list[Row]:
        return self.select("SELECT * FROM locks ORDER BY name")

    @delegated
    def daemon(self) -> Row | None:
        """The scheduler's row, with `alive`: false if it crashed. None after a clean stop."""
        row = self.select_one("SELECT * FROM daemon")
        if row is not None:
            row["alive"] = _is_alive(row["pid"], row.pop("identity"))
        return row


def _runs_source(
    span: RunSpan, task: str | None, status: str | None, before: int | None
) -> tuple[str, Row]:
    """What follows FROM in a query for these runs, and its parameters."""
    last_id = span.last_id if before is None else min(span.last_id, before - 1)
    values = span._asdict() | {"task": task, "status": status, "last_id": last_id}
    filters = {
        "task": "task = :task",
        "status": "status = :status",
        "since": "scheduled_for >= :since",
        "until": "scheduled_for < :until",
    }
    conditions = [sql for name, sql in filters.items() if values[name] is not None]
    conditions.append("id BETWEEN :first_id AND :last_id")
    if status is None:
        index = "NOT INDEXED" if task is None else "INDEXED BY runs_by_task"
    elif task is None or status in OPEN_STATUSES:
        index = "INDEXED BY runs_by_status"
    else:
        index = "INDEXED BY runs_by_outcome"
        conditions.append("status NOT IN ('pending', 'running')")  # the index's own condition
    where = " AND ".join(conditions)
    return f"task_runs {index} WHERE {where}", values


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
