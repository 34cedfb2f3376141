"""Choosing jobs and leasing them. The cost follows the jobs taken, never those that wait.

The highest priority goes first. Among equals, groups take turns, and a group's oldest job leads.
"""

from __future__ import annotations

import heapq
import os
from itertools import count, islice

from ngnd.runtime.queue import counts
from ngnd.runtime.queue.job import COLUMNS, from_row

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections import Counter
    from collections.abc import Callable, Iterator
    from sqlite3 import Connection
    from typing import Any

    from ngnd.runtime.queue.job import Job

    Row = Any  # of COLUMNS

WAKE_AT_ONCE = 5000  # jobs per transaction, so that other writers get their turn
BATCH_BYTES = 4 << 20  # of payload

_DUE = """
    SELECT id FROM _ngn_jobs INDEXED BY _ngn_jobs_asleep
    WHERE queue = :queue AND wake_at <= :now LIMIT :most
"""
_WAKE = f"""
    UPDATE _ngn_jobs SET wake_at = NULL, lease = NULL,
        status = CASE WHEN status != 'leased' THEN status
                      WHEN attempts < max_attempts THEN 'ready' ELSE 'dead' END,
        last_error = CASE status WHEN 'leased' THEN 'the lease ran out' ELSE last_error END,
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
_RUNNABLE = f"""
    SELECT {COLUMNS} FROM _ngn_jobs INDEXED BY _ngn_jobs_ready
    WHERE group_id = ? AND status = 'ready' AND wake_at IS NULL
    ORDER BY priority DESC, id LIMIT ? OFFSET ?
"""
_LEASE = """
    UPDATE _ngn_jobs SET status = 'leased', attempts = attempts + 1, lease = ?, wake_at = ?,
    fresh = 0, updated_at = ? WHERE id IN (SELECT value FROM json_each(?))
"""
_BACK = 1 << 62  # above every turn in the table


def wake(db: Connection, queue: str, now: int, tally: Counter[str]) -> bool:
    """End the delays and leases that are over. False if there may be more to end."""
    due = {"queue": queue, "now": now, "most": WAKE_AT_ONCE}
    db.execute("UPDATE _ngn_line SET wake_at = NULL WHERE queue = ? AND wake_at <= ?", (queue, now))
    if not db.execute(_DUE, {**due, "most": 1}).fetchall():
        return True
    dead = counts.dead(db, queue)
    woken = db.execute(_WAKE, due).rowcount
    tally["dead"] += counts.dead(db, queue) - dead
    return woken < WAKE_AT_ONCE


def lease(db: Connection, rows: list[Row], now: int, length: int) -> list[Job]:
    token = int.from_bytes(os.urandom(7), "big") + 1
    jobs, ids = [], []
    for row in rows:
        try:
            jobs.append(from_row(row, token))
        except (ValueError, TypeError, RecursionError):
            # Only SQL can have put it there. Left ready, it would block its group for good.
            db.execute(
                "UPDATE _ngn_jobs SET status = 'dead', last_error = ?, updated_at = ? WHERE id = ?",
                ("the payload is not JSON", now, row[1]),
            )
        else:
            ids.append(row[1])
    if ids:
        db.execute(_LEASE, (token, now + length, now, str(ids)))
    return jobs


class _Group:
    """A group's runnable jobs, read a few at a time."""

    def __init__(self, db: Connection, number: int, name: str, room: int) -> None:
        self.number = number
        self.name = name
        self.room = room
        self._rows = self._read(db)
        self.head: Row | None = next(self._rows, None)

    def take(self) -> Row:
        row, self.head = self.head, next(self._rows, None)
        self.room -= 1
        return row

    def _read(self, db: Connection) -> Iterator[Row]:
        offset, size = 0, 2
        while True:
            rows = db.execute(_RUNNABLE, (self.number, size, offset)).fetchall()
            yield from rows
            if len(rows) < size:
                return
            offset += size
            size = max(2, min(size * 4, BATCH_BYTES // (len(rows[-1][6]) + 1), 256))


def choose(
    db: Connection,
    queue: str,
    most: int,
    room: Callable[[str], int],
    *,
    in_turn: bool,
    shared: bool,
) -> list[Row]:
    """Up to `most` jobs, and `room(group)` of each free group. Moves their groups to the back.

    Jobs that one worker will do `in_turn` all lose an attempt if it dies. So a job that has lost
    one before, or has only one, is taken alone. While the groups are to be `shared` with idle
    workers, the jobs all come from one.
    """
    cursor = db.execute(_FREE_GROUPS, (queue,))
    line = (tuple(entry) for entry in cursor if room(entry[3]) > 0)
    heap: list[tuple[Any, ...]] = list(islice(line, 1))
    groups: dict[str, _Group] = {}
    turns = count(_BACK)
    chosen: list[Row] = []
    served: dict[str, _Group] = {}
    size = 0
    while heap and len(chosen) < most:
        rank, turn, number, name = heapq.heappop(heap)
        group = groups.get(name)
        if group is None:
            group = groups[name] = _Group(db, number, name, room(name))
            for entry in islice(line, 1):
                heapq.heappush(heap, entry)
        if group.head is not None and -group.head[0] == rank:
            alone = in_turn and (group.head[2] > 0 or group.head[3] == 1)
            if chosen and (alone or (shared and name not in served)):
                break
            chosen.append(group.take())
            served[name] = served.pop(name, group)
            turn = next(turns)
            size += len(chosen[-1][6])
            if alone or (in_turn and size > BATCH_BYTES):
                break
        if group.head is not None and group.room > 0:
            heapq.heappush(heap, (-group.head[0], turn, number, name))
    cursor.close()
    _line_up(db, queue, groups, served)
    return chosen


def _line_up(
    db: Connection, queue: str, seen: dict[str, _Group], served: dict[str, _Group]
) -> None:
    gone = [(it.number,) for it in seen.values() if it.name in served or not it.head]
    db.executemany("DELETE FROM _ngn_line WHERE group_id = ?", gone)
    db.executemany(
        "INSERT INTO _ngn_line (group_id, queue, name, priority) VALUES (?, ?, ?, ?)",
        [(it.number, queue, it.name, it.head[0]) for it in served.values() if it.head],
    )
    if len(seen) > len(gone):
        db.executemany(
            "UPDATE _ngn_line SET priority = ? WHERE group_id = ?",
            [(it.head[0], it.number) for it in seen.values() if it.head and it.name not in served],
        )
