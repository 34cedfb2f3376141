"""Choosing jobs and leasing them. The cost depends on the jobs taken, not on those that wait.

The highest priority goes first. Among equals, groups take turns, and a group's oldest job leads.
"""

from __future__ import annotations

import heapq
from itertools import count, islice

from ngnd.runtime.queue import counts
from ngnd.runtime.queue.holders import ABANDONED
from ngnd.runtime.queue.job import COLUMNS, from_row

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections import Counter
    from collections.abc import Callable, Iterator
    from sqlite3 import Connection
    from typing import Any

    from ngnd.runtime.queue.job import Job

    Row = Any  # of COLUMNS

WAKE_BATCH_JOBS = 5000  # per transaction, so that other writers get their turn
_BATCH_PAYLOAD_BYTES = 4 << 20

_PRIORITY, _ID, _ATTEMPTS, _MAX_ATTEMPTS, _PAYLOAD = 0, 1, 2, 3, 6  # positions in COLUMNS

_DUE = """
    SELECT id FROM _ngn_jobs INDEXED BY _ngn_jobs_asleep
    WHERE queue = :queue AND wake_at <= :now LIMIT :most
"""
_WAKE = f"""
    UPDATE _ngn_jobs SET wake_at = NULL, lease = NULL,
        status = CASE WHEN status != 'leased' THEN status
                      WHEN attempts < max_attempts THEN 'ready' ELSE 'dead' END,
        last_error = CASE WHEN status != 'leased' THEN last_error
                          WHEN wake_at = {ABANDONED} THEN 'its worker ended while it held the job'
                          ELSE 'the lease ran out' END,
        updated_at = CASE status WHEN 'leased' THEN :now ELSE updated_at END
    WHERE id IN ({_DUE})
"""
_FREE_GROUPS = """
    SELECT -priority, turn, group_id, name FROM _ngn_line AS line INDEXED BY _ngn_line_in_order
    WHERE queue = ? AND wake_at IS NULL AND NOT EXISTS (
        SELECT 1 FROM _ngn_jobs INDEXED BY _ngn_jobs_held
        WHERE group_id = line.group_id AND status = 'leased' AND group_key != ''
    ) ORDER BY priority DESC, turn
"""
# The parameter is the working side's `max_attempts`, or null.
_MAX_ATTEMPTS_SQL = "coalesce(CASE WHEN takes_default THEN ? END, max_attempts)"
_RUNNABLE = f"""
    SELECT {COLUMNS.replace("max_attempts", _MAX_ATTEMPTS_SQL)}
    FROM _ngn_jobs INDEXED BY _ngn_jobs_ready
    WHERE group_id = ? AND status = 'ready' AND wake_at IS NULL
    ORDER BY priority DESC, id LIMIT ? OFFSET ?
"""
_LEASE = f"""
    UPDATE _ngn_jobs SET status = 'leased', attempts = attempts + 1, lease = ?, wake_at = ?,
    fresh = 0, updated_at = ?, max_attempts = {_MAX_ATTEMPTS_SQL}
    WHERE id IN (SELECT value FROM json_each(?))
"""
_LAST_TURN = 1 << 62  # above every turn in the table


def wake(db: Connection, queue: str, now: int, tally: Counter[str]) -> bool:
    """End the delays and leases that are over. False if there may be more to end."""
    due = {"queue": queue, "now": now, "most": WAKE_BATCH_JOBS}
    db.execute("UPDATE _ngn_line SET wake_at = NULL WHERE queue = ? AND wake_at <= ?", (queue, now))
    if not db.execute(_DUE, {**due, "most": 1}).fetchall():
        return True
    dead = counts.dead(db, queue)
    woken = db.execute(_WAKE, due).rowcount
    tally["dead"] += counts.dead(db, queue) - dead
    return woken < WAKE_BATCH_JOBS


def lease(
    db: Connection, rows: list[Row], token: int, now: int, lease_ms: int, max_attempts: int | None
) -> list[Job]:
    """Lease the chosen rows under one new token. A row that cannot be read is marked dead."""
    jobs, ids = [], []
    for row in rows:
        try:
            jobs.append(from_row(row, token))
        except (ValueError, TypeError, RecursionError):
            # Only SQL can have put it there. Left ready, it would block its group for good.
            db.execute(
                "UPDATE _ngn_jobs SET status = 'dead', last_error = ?, updated_at = ? WHERE id = ?",
                ("the payload is not JSON", now, row[_ID]),
            )
        else:
            ids.append(row[_ID])
    if ids:
        db.execute(_LEASE, (token, now + lease_ms, now, max_attempts, str(ids)))
    return jobs


class _GroupReader:
    """A group's runnable jobs, read a few at a time."""

    def __init__(
        self, db: Connection, group_id: int, name: str, room: int, max_attempts: int | None
    ) -> None:
        self.id = group_id
        self.name = name
        self.room = room  # how many more jobs may be taken from it
        self._rows = self._read(db, max_attempts)
        self.head: Row | None = next(self._rows, None)

    def take(self) -> Row:
        row, self.head = self.head, next(self._rows, None)
        self.room -= 1
        return row

    def _read(self, db: Connection, max_attempts: int | None) -> Iterator[Row]:
        offset, size = 0, 2
        while True:
            rows = db.execute(_RUNNABLE, (max_attempts, self.id, size, offset)).fetchall()
            yield from rows
            if len(rows) < size:
                return
            offset += size
            size = max(2, min(size * 4, _BATCH_PAYLOAD_BYTES // (len(rows[-1][_PAYLOAD]) + 1), 256))


def choose(
    db: Connection,
    queue: str,
    limit: int,
    room: Callable[[str], int],
    *,
    sequential: bool,
    one_group: bool,
    max_attempts: int | None,
) -> list[Row]:
    """Up to `limit` jobs, and `room(group)` of each free group. Moves their groups to the back.

    `sequential` means that one worker will do the jobs one after another. They all lose an attempt
    if it dies, so a job that has lost one before, or has only one, is taken alone. With
    `one_group`, the jobs all come from one group, which leaves the others to idle workers.
    """
    cursor = db.execute(_FREE_GROUPS, (queue,))
    line = (tuple(entry) for entry in cursor if room(entry[3]) > 0)
    # The line is read lazily: the heap holds the groups seen so far, and the next one.
    heap: list[tuple[Any, ...]] = list(islice(line, 1))
    groups: dict[str, _GroupReader] = {}
    turns = count(_LAST_TURN)
    chosen: list[Row] = []
    served: dict[str, _GroupReader] = {}
    size = 0
    while heap and len(chosen) < limit:
        negated_priority, turn, group_id, name = heapq.heappop(heap)
        group = groups.get(name)
        if group is None:
            group = groups[name] = _GroupReader(db, group_id, name, room(name), max_attempts)
            for entry in islice(line, 1):
                heapq.heappush(heap, entry)
        if group.head is not None and -group.head[_PRIORITY] == negated_priority:
            alone = sequential and (group.head[_ATTEMPTS] > 0 or group.head[_MAX_ATTEMPTS] == 1)
            if chosen and (alone or (one_group and name not in served)):
                break
            chosen.append(group.take())
            served[name] = served.pop(name, group)  # keeps them in the order last served
            turn = next(turns)
            size += len(chosen[-1][_PAYLOAD])
            if alone or (sequential and size > _BATCH_PAYLOAD_BYTES):
                break
        if group.head is not None and group.room > 0:
            heapq.heappush(heap, (-group.head[_PRIORITY], turn, group_id, name))
    cursor.close()
    _update_line(db, queue, groups, served)
    return chosen


def _update_line(
    db: Connection, queue: str, seen: dict[str, _GroupReader], served: dict[str, _GroupReader]
) -> None:
    """Move served groups to the back, drop empty ones, and correct the others' priorities."""
    gone = [(group.id,) for group in seen.values() if group.name in served or not group.head]
    db.executemany("DELETE FROM _ngn_line WHERE group_id = ?", gone)
    db.executemany(
        "INSERT INTO _ngn_line (group_id, queue, name, priority) VALUES (?, ?, ?, ?)",
        [
            (group.id, queue, group.name, group.head[_PRIORITY])
            for group in served.values()
            if group.head
        ],
    )
    if len(seen) > len(gone):
        db.executemany(
            "UPDATE _ngn_line SET priority = ? WHERE group_id = ?",
            [
                (group.head[_PRIORITY], group.id)
                for group in seen.values()
                if group.head and group.name not in served
            ],
        )
