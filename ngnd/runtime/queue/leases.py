"""Ending and renewing leases. Each change applies only while the claimer still holds the lease."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from sqlite3 import Connection, Cursor

    from ngnd.runtime.queue.job import Job

MAX_ERROR_CHARS = 4000

_HELD = "status = 'leased' AND lease = :lease AND id IN (SELECT value FROM json_each(:ids))"
_END = "UPDATE _ngn_jobs SET lease = NULL, updated_at = :now, wake_at = :wake_at"
_PAUSED_GROUPS = """
    SELECT name, wake_at FROM _ngn_line AS line WHERE queue = ? AND wake_at <= ? AND EXISTS (
        SELECT 1 FROM _ngn_jobs INDEXED BY _ngn_jobs_ready
        WHERE group_id = line.group_id AND status = 'ready' AND wake_at IS NULL
    ) ORDER BY wake_at
"""


def complete(db: Connection, jobs: Sequence[Job], now: int) -> int:
    return _update(db, f"{_END}, status = 'done'", jobs, now=now, wake_at=None)


def fail(
    db: Connection, job: Job, error: str, now: int, wake_at: int | None, *, final: bool = False
) -> str | None:
    """The job's new status, or None if its lease has been lost."""
    status = "ready" if job["attempts"] < job["max_attempts"] and not final else "dead"
    wake_at = wake_at if status == "ready" else None
    change = f"{_END}, status = :status, last_error = :error"
    failed = _update(
        db, change, [job], now=now, wake_at=wake_at, status=status, error=error[:MAX_ERROR_CHARS]
    )
    return status if failed else None


def release(db: Connection, jobs: Sequence[Job], now: int, wake_at: int | None = None) -> int:
    change = f"{_END}, status = 'ready', attempts = attempts - 1"
    return _update(db, change, jobs, now=now, wake_at=wake_at)


def renew(db: Connection, jobs: Sequence[Job], until: int) -> int:
    return _update(db, "UPDATE _ngn_jobs SET wake_at = :until", jobs, until=until)


def pause_group(db: Connection, queue: str, group: str, until: int) -> None:
    db.execute(
        "INSERT INTO _ngn_line (group_id, queue, name, priority, wake_at)"
        " SELECT id, queue, name, 0, ? FROM _ngn_groups WHERE queue = ? AND name = ?"
        " ON CONFLICT (group_id)"
        " DO UPDATE SET wake_at = max(coalesce(wake_at, 0), excluded.wake_at)",
        (until, queue, group),
    )


def paused_groups(db: Connection, queue: str, until: int) -> Cursor:
    """The name and `wake_at` of each group with a job to take by then, the soonest first."""
    return db.execute(_PAUSED_GROUPS, (queue, until))


def _update(db: Connection, change: str, jobs: Sequence[Job], **values: object) -> int:
    """Returns how many jobs were still held. They must all come from one claim."""
    if not jobs:
        return 0
    values.update(lease=jobs[0]._lease, ids=str([job._id for job in jobs]))
    return db.execute(f"{change} WHERE {_HELD}", values).rowcount
