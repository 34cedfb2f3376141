"""The fleet as commands see it."""

from __future__ import annotations

from typing import Any

from ngnd.core.timing import Instant
from ngnd.fleet import schema
from ngnd.fleet import statements as sql
from ngnd.fleet.connections import CoordinatorError, Row, open_connection
from ngnd.fleet.intervals import FleetIntervals
from ngnd.fleet.schema import OPEN

_SELECT_RUN = """SELECT f.run_id AS id, f.key AS task, f.status, f.reason, f.detail, f.skip_reason,
    f.fires, f.scheduled_for, f.started_at, f.ended_at, coalesce(f.attempt, 1) AS attempt,
    f.trigger, f.exit_code, f.signal, f.host"""

_HOSTS = f"""SELECT host, version, seen_at,
    CASE WHEN stopped = 1 THEN 'stopped' WHEN {sql.ALIVE} THEN 'up' ELSE 'silent' END AS state
FROM ngn_hosts ORDER BY host, seen_at DESC"""

_HOLDS = f"""{_SELECT_RUN}, f.hold_until, CASE WHEN {sql.SILENT} THEN 1 ELSE 0 END AS silent
FROM ngn_fires f WHERE {OPEN}"""

_NO_SIDE_RUNS = "AND g.side_run = 0"
_FAILING = f"""{_SELECT_RUN}, t.failures, t.last_success_at FROM ngn_tasks t CROSS JOIN ngn_fires f
WHERE f.key = t.key AND f.status = 'failure' AND f.scheduled_for = (
    SELECT g.scheduled_for FROM ngn_fires g WHERE g.key = t.key
    AND g.status IN ('success', 'failure') {_NO_SIDE_RUNS} ORDER BY g.scheduled_for DESC LIMIT 1)
ORDER BY f.key"""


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
            if version == 1:  # no upgraded scheduler has added the column yet
                reads = [read.replace(_NO_SIDE_RUNS, "") for read in reads]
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
            "status = :status": status,
            "scheduled_for >= :since": since,
            "scheduled_for < :until": until,
        }
        conditions = [condition for condition, value in filters.items() if value is not None]
        where = " AND ".join(conditions) or "true"
        query = (
            f"{_SELECT_RUN} FROM ngn_fires f WHERE {where} ORDER BY scheduled_for DESC LIMIT :limit"
        )
        return self._exchange(
            [], [query], task=task, status=status, since=since, until=until, limit=limit
        )[0]

    def status(self) -> Row:
        """The hosts, the open fires, and the tasks whose latest fire failed."""
        [clock], hosts, holds, failing = self._exchange([], [sql.CLOCK, _HOSTS, _HOLDS, _FAILING])
        return {
            "now": clock["now"],
            "hosts": [host | {"alive": host["state"] == "up"} for host in hosts],
            "open": [hold | {"silent": bool(hold["silent"])} for hold in holds],
            "failing": failing,
        }

    def holds(self, task: str) -> list[Row]:
        """A task's fires that are running or waiting, on any host."""
        return self._exchange([], [f"{_HOLDS} AND key = :key"], key=task)[0]

    def kill(self, task: str) -> None:
        """Ask each live host to end its runs of a task, and give up those of silent hosts."""
        self._exchange(sql.KILL, [], key=task, why="ended by ngn kill")
