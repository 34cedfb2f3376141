"""The fleet as commands see it."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from ngnd.core.fleet import SharedTaskState
from ngnd.core.timing import Instant
from ngnd.fleet import faults, schema
from ngnd.fleet import statements as sql
from ngnd.fleet.connections import CoordinatorError, Row, open_connection
from ngnd.fleet.intervals import FleetIntervals
from ngnd.fleet.schema import OPEN, UNSUCCESSFUL

_OPEN_STATUSES = ("pending", "running")

# Whole rows are selected, since no upgraded scheduler may have added the newer columns yet.
_FIRE_COLUMNS = (
    *("status", "reason", "detail", "skip_reason", "fires", "scheduled_for", "started_at"),
    *("ended_at", "trigger", "exit_code", "signal", "host"),
)

_HOSTS = f"""SELECT *,
    CASE WHEN stopped = 1 THEN 'stopped' WHEN {sql.ALIVE} THEN 'up' ELSE 'silent' END AS state
FROM ngn_hosts ORDER BY host, seen_at DESC"""

_HOLDS = f"""SELECT f.*, CASE WHEN {sql.SILENT} THEN 1 ELSE 0 END AS silent
FROM ngn_fires f WHERE {OPEN}"""

# The parts of `_FAILING` that the tables of release 0.1 cannot answer.
_NO_SIDE_RUNS = "AND g.side_run = 0"
_NOT_ACKNOWLEDGED = """AND NOT EXISTS (SELECT 1 FROM ngn_acks a
    WHERE a.key = t.key AND a.kind = 'failing' AND a.at >= coalesce(t.failed_at, 0))"""
_FAILING = f"""SELECT f.*, t.failures, t.last_success_at FROM ngn_tasks t CROSS JOIN ngn_fires f
WHERE f.key = t.key AND f.status = 'failure' {_NOT_ACKNOWLEDGED} AND f.scheduled_for = (
    SELECT g.scheduled_for FROM ngn_fires g WHERE g.key = t.key
    AND g.status IN ('success', 'failure') {_NO_SIDE_RUNS} ORDER BY g.scheduled_for DESC LIMIT 1)
ORDER BY f.key"""

# The id of a retry is only in its fire's report, so the fires that were retried are candidates.
_FIND_RUN = """SELECT * FROM ngn_fires WHERE host = :host
    AND (run_id = :run_id OR run_id < :run_id AND attempt > 1) ORDER BY run_id DESC LIMIT 100"""
_FIND_FIRE = "SELECT * FROM ngn_fires WHERE key = :task AND scheduled_for = :at AND host = :host"
_STORED_VALUES = """SELECT task, name, value, updated_at FROM ngn_keys
WHERE task = :task AND value IS NOT NULL ORDER BY name"""


def _has_status(status: str | None) -> str:
    """The condition on `:status`, with that of the partial index that has such rows, if any."""
    if status == "success":
        return "status = :status"
    return f"status = :status AND {OPEN if status in _OPEN_STATUSES else UNSUCCESSFUL}"


def _run(row: Row, *extra_columns: str) -> Row:
    """A row of `ngn_fires` under the names of `task_runs`, with what its JSON columns hold."""
    request = json.loads(row.get("request") or "{}")
    run = {"id": row["run_id"], "task": row["key"], "attempt": row["attempt"] or 1}
    run |= {name: row[name] for name in (*_FIRE_COLUMNS, *extra_columns)}
    run |= {
        "side_run": row.get("side_run", 0),
        "for_time": request.get("for_time", row["scheduled_for"]),
        "params": request.get("params"),
    }
    report: Row = json.loads(row.get("report") or "{}")
    if "id" in report:
        run["retry_of"] = row["run_id"]
    return run | report


def _hold(row: Row) -> Row:
    return _run(row, "hold_until") | {"silent": bool(row["silent"])}


def _host(row: Row) -> Row:
    host = {name: row[name] for name in ("host", "version", "seen_at", "state")}
    return host | {"alive": row["state"] == "up", "labels": json.loads(row.get("labels") or "[]")}


class FleetClient:
    """Reads the shared tables and asks for kills. Calls block, and never create a table."""

    def __init__(self, url: str, intervals: FleetIntervals | None = None) -> None:
        self._intervals = intervals or FleetIntervals()
        self._connection = open_connection(url, 2 * self._intervals.timeout_s, create=False)

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, writes: list[str], reads: list[str], **values: Any) -> list[list[Row]]:
        try:
            if not (version := schema.version(self._connection)):
                raise CoordinatorError("no scheduler has used it yet")
            if version == 1:  # no upgraded scheduler has migrated the tables yet
                reads = [
                    read.replace(_NO_SIDE_RUNS, "").replace(_NOT_ACKNOWLEDGED, "") for read in reads
                ]
            values["silent_after_ms"] = round(self._intervals.silent_after_s * 1000)
            return self._connection.exchange(writes, reads, values)
        except CoordinatorError as error:
            raise CoordinatorError(f"cannot read the coordinator: {error}") from None

    def runs(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: Instant | None = None,
        until: Instant | None = None,
        limit: int,
    ) -> list[Row]:
        """Fires, newest first, each with its last attempt's outcome."""
        filters = {
            "key = :task": task,
            _has_status(status): status,
            "scheduled_for >= :since": since,
            "scheduled_for < :until": until,
        }
        conditions = [condition for condition, value in filters.items() if value is not None]
        where = " AND ".join(conditions) or "true"
        # Open fires are few. The sum keeps SQLite from reading the whole table in order of time.
        time = "scheduled_for + 0" if status in _OPEN_STATUSES else "scheduled_for"
        query = f"""SELECT * FROM ngn_fires WHERE {where}
            ORDER BY {time} DESC, key LIMIT :limit"""
        [rows] = self._exchange(
            [], [query], task=task, status=status, since=since, until=until, limit=limit
        )
        return [_run(row) for row in rows]

    def latest(self, task: str, status: str | None = None) -> Row | None:
        """A task's latest fire with this status. With none, that started, or else of any kind."""
        conditions = [_has_status(status)] if status else ["started_at IS NOT NULL", "true"]
        for condition in conditions:
            query = f"""SELECT * FROM ngn_fires WHERE key = :task AND {condition}
                ORDER BY scheduled_for DESC LIMIT 1"""
            if rows := self._exchange([], [query], task=task, status=status)[0]:
                return _run(rows[0])
        return None

    def find(self, host: str, run_id: int, fire: tuple[str, Instant] | None = None) -> Row | None:
        """The fire whose first or last attempt was this run.

        No index has run ids, so this reads the whole table unless given the task and due time.
        """
        if fire:
            [rows] = self._exchange([], [_FIND_FIRE], host=host, task=fire[0], at=fire[1])
        else:
            [rows] = self._exchange([], [_FIND_RUN], host=host, run_id=run_id)
        found = [run for run in map(_run, rows) if run_id in (run["id"], run.get("retry_of"))]
        return max(found, key=lambda run: run["scheduled_for"], default=None)

    def hosts(self) -> list[Row]:
        return [_host(row) for row in self._exchange([], [_HOSTS])[0]]

    def status(self) -> Row:
        """The hosts, the open fires, and the tasks whose latest fire failed."""
        [clock], hosts, holds, failing = self._exchange([], [sql.CLOCK, _HOSTS, _HOLDS, _FAILING])
        return {
            "now": clock["now"],
            "hosts": [_host(row) for row in hosts],
            "open": [_hold(row) for row in holds],
            "failing": [_run(row, "failures", "last_success_at") for row in failing],
        }

    def task_states(self, keys: Collection[str]) -> list[SharedTaskState]:
        if schema.version(self._connection) < len(schema.STEPS):
            return []
        reads = [faults.READ_STATES, faults.READ_ACKS]
        states, acks = self._exchange([], reads, fault_keys=list(keys))
        return faults.task_states(states, acks, lambda member: False)

    def holds(self, task: str | None = None) -> list[Row]:
        """The fires that are running or waiting on any host, of one task or of all."""
        query = _HOLDS if task is None else f"{_HOLDS} AND key = :key"
        return [_hold(row) for row in self._exchange([], [query], key=task)[0]]

    def stored_values(self, task: str) -> list[Row]:
        """A task's `ctx.kv`, with the columns of the history's `kvs`."""
        return [
            {
                "task": row["task"],
                "key": json.loads(row["name"]),
                "value": json.loads(row["value"]),
                "updated_at": row["updated_at"],
            }
            for row in self._exchange([], [_STORED_VALUES], task=task)[0]
        ]

    def kill(self, task: str, fire: Instant | None = None) -> None:
        """Ask live hosts to end a task's fires, or one of them. A silent host's are given up."""
        self._exchange(sql.KILL, [], key=task, fire=fire, why="ended by ngn kill")
