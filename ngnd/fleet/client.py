"""The fleet as commands see it. Calls block, and none of them makes a table."""

from __future__ import annotations

from typing import Any

from ngnd.core.timing import Instant
from ngnd.fleet import schema
from ngnd.fleet import statements as sql
from ngnd.fleet.links import LinkError, Row, open_link
from ngnd.fleet.pace import Pace
from ngnd.fleet.schema import OPEN

_RUN = """SELECT f.run_id AS id, f.key AS task, f.status, f.reason, f.detail, f.skip_reason,
    f.fires, f.scheduled_for, f.started_at, f.ended_at, coalesce(f.attempt, 1) AS attempt,
    f.trigger, f.exit_code, f.signal, f.host"""

_HOSTS = f"""SELECT host, version, seen_at,
    CASE WHEN stopped = 1 THEN 'stopped' WHEN {sql.ALIVE} THEN 'up' ELSE 'silent' END AS state
FROM ngn_hosts ORDER BY host, seen_at DESC"""

_HOLDS = f"""{_RUN}, f.hold_until, CASE WHEN {sql.SILENT} THEN 1 ELSE 0 END AS silent
FROM ngn_fires f WHERE {OPEN}"""

_FAILING = f"""{_RUN}, t.failures, t.last_success_at FROM ngn_tasks t CROSS JOIN ngn_fires f
WHERE f.key = t.key AND f.status = 'failure' AND f.scheduled_for = (
    SELECT g.scheduled_for FROM ngn_fires g WHERE g.key = t.key
    AND g.status IN ('success', 'failure') ORDER BY g.scheduled_for DESC LIMIT 1)
ORDER BY f.key"""


class FleetClient:
    def __init__(self, url: str, pace: Pace | None = None) -> None:
        self._pace = pace or Pace()
        self._link = open_link(url, 2 * self._pace.patience, create=False)

    def close(self) -> None:
        self._link.close()

    def _ask(self, writes: list[str], reads: list[str], **values: Any) -> list[list[Row]]:
        try:
            if not schema.version(self._link):
                raise LinkError("no scheduler has used it yet")
            silence = round(self._pace.silence * 1000)
            return self._link.exchange(writes, reads, {"silence": silence, **values})
        except LinkError as error:
            raise LinkError(f"cannot read the coordinator: {error}") from None

    def runs(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: Instant | None = None,
        limit: int,
    ) -> list[Row]:
        """Fires, newest first, each with its last attempt's outcome."""
        tests = {"key = :task": task, "status = :status": status, "scheduled_for >= :since": since}
        where = " AND ".join(test for test, value in tests.items() if value is not None) or "true"
        query = f"{_RUN} FROM ngn_fires f WHERE {where} ORDER BY scheduled_for DESC LIMIT :most"
        return self._ask([], [query], task=task, status=status, since=since, most=limit)[0]

    def status(self) -> Row:
        [clock], hosts, holds, failing = self._ask([], [sql.CLOCK, _HOSTS, _HOLDS, _FAILING])
        return {
            "now": clock["now"],
            "hosts": [host | {"alive": host["state"] == "up"} for host in hosts],
            "open": [hold | {"silent": bool(hold["silent"])} for hold in holds],
            "failing": failing,
        }

    def holds(self, task: str) -> list[Row]:
        return self._ask([], [f"{_HOLDS} AND key = :key"], key=task)[0]

    def kill(self, task: str) -> None:
        """Ask each live host to end its runs of a task, and give up those of silent hosts."""
        self._ask(sql.KILL, [], key=task, why="ended by ngn kill")
