"""A queue's statistics, worked out without reading the jobs that wait."""

from __future__ import annotations

from ngnd.runtime.queue.job import STATUSES, each_status
from ngnd.runtime.queue.schema import ENDED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sqlite3 import Connection
    from typing import Any

_FIRST_FRESH = """(
    SELECT id FROM _ngn_jobs NOT INDEXED
    WHERE id >= first_fresh AND queue = name AND status = 'ready' AND fresh ORDER BY id LIMIT 1
)"""
_FIRST_RETURNED = """(
    SELECT id FROM _ngn_jobs INDEXED BY _ngn_jobs_back
    WHERE queue = name AND status = 'ready' AND NOT fresh ORDER BY id LIMIT 1
)"""
_STATS = f"""
    SELECT {each_status("coalesce(sum(@), 0)")}, max(:now - min(oldest), 0) FROM (
        SELECT {each_status("@")}, (
            SELECT min(created_at) FROM _ngn_jobs
            WHERE id = {_FIRST_FRESH} OR id = {_FIRST_RETURNED}
        ) AS oldest FROM _ngn_queues WHERE name = :queue
        UNION ALL
        SELECT {each_status("sum(status = '@')")}, min(CASE status WHEN 'ready' THEN created_at END)
        FROM _ngn_jobs NOT INDEXED WHERE id > (SELECT through FROM _ngn_filed) AND queue = :queue
    )
"""
_LATEST_DEATH = f"""
    SELECT coalesce(max(updated_at), 0) FROM _ngn_jobs INDEXED BY _ngn_jobs_ended
    WHERE queue = ? AND status = 'dead' AND {ENDED}
"""
_ADVANCE = f"UPDATE _ngn_queues SET first_fresh = {_FIRST_FRESH} WHERE name = ?"


def stats(db: Connection, queue: str, now: int) -> dict[str, Any]:
    (found,) = db.execute(_STATS, {"now": now, "queue": queue})
    return dict(zip((*STATUSES, "oldest_age_ms"), found))  # noqa: B905 - Python 3.9


def dead(db: Connection, queue: str) -> int:
    return _number(db, "SELECT dead FROM _ngn_queues WHERE name = ?", queue)


def latest_death(db: Connection, queue: str) -> int:
    """When the latest of the dead jobs died, or 0."""
    return _number(db, _LATEST_DEATH, queue)


def _number(db: Connection, sql: str, queue: str) -> int:
    cursor = db.cursor()
    cursor.row_factory = None  # the task may have set its own on the connection
    rows = cursor.execute(sql, (queue,)).fetchall()
    return int(rows[0][0]) if rows else 0


def advance_first_fresh(db: Connection, queue: str) -> None:
    """Call this after taking jobs, so that later searches for the oldest start past them."""
    db.execute(_ADVANCE, (queue,))
