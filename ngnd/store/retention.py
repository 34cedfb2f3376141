"""Keeping the history within its age and size limits, in small transactions."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator

from ngnd.core.settings import Retention
from ngnd.core.timing import Instant
from ngnd.core.units import DAY_MS
from ngnd.store.records import OPEN_STATUSES
from ngnd.system import clock

_EXPIRED_RUNS_PER_STEP = 200
_OVERSIZE_RUNS_PER_STEP = 20  # fewer, so that little more is deleted than the size limit needs
_EVENTS_PER_STEP = 2000
_ONE_OFFS_PER_STEP = 1000
_EVENT_BYTES = 200  # a usual row, with its indexes
_EVENTS_SHARE = 0.2  # of the size limit, so that events cannot crowd out the runs
_MAX_INTERVAL_S = 600  # between passes, while there are writes
_SPARE_PAGES = 512  # free pages that stay in the file, since they are soon used again
_YEAR_MS = 365 * DAY_MS
_FAR_FUTURE: Instant = 1 << 62

_OLDEST_RUNS = """
    SELECT scheduled_for, id, task, status FROM task_runs
    WHERE (scheduled_for, id) > (?, ?) AND scheduled_for < ? ORDER BY scheduled_for, id LIMIT ?
"""
_DELETE_EXPIRED_EVENTS = """
    DELETE FROM events WHERE id IN (SELECT id FROM events WHERE at < ? ORDER BY at LIMIT ?)
"""
_DELETE_SURPLUS_EVENTS = """
    DELETE FROM events WHERE id IN (
        SELECT id FROM events WHERE id <= (SELECT max(id) FROM events) - ? ORDER BY id LIMIT ?)
"""
_KV_BYTES = "SELECT total(length(CAST(value AS BLOB)) + 2 * length(task || key) + 50) FROM kvs"
_NTH_LATEST_RUN = "SELECT id FROM task_runs WHERE task = ? ORDER BY id DESC LIMIT 1 OFFSET ?"
_LATEST_FIRE_UP_TO_ID = "SELECT scheduled_for FROM task_runs WHERE id <= ? ORDER BY id DESC LIMIT 1"
_DELETE_UNUSED_VERSIONS = """
    DELETE FROM task_versions WHERE task = ?1
    AND id < (SELECT version_id FROM task_runs WHERE task = ?1 ORDER BY id LIMIT 1)
    AND id NOT IN (SELECT version_id FROM tasks WHERE key = ?1)
    AND NOT EXISTS (SELECT 1 FROM task_runs WHERE task = ?1 AND version_id = task_versions.id)
"""
_IS_ENDED_ONE_OFF = "SELECT 1 FROM _one_offs JOIN tasks ON key = task WHERE key = ? AND NOT defined"
_NEXT_ONE_OFFS = "SELECT task FROM _one_offs WHERE task > ? ORDER BY task LIMIT ?"
# A task that has values in `kvs` keeps its row, which says whose they are.
_UNNEEDED_ONE_OFFS = """
    SELECT task FROM _one_offs AS job JOIN tasks ON tasks.key = job.task
    WHERE job.task IN (SELECT value FROM json_each(?)) AND NOT defined
    AND NOT EXISTS (SELECT 1 FROM task_runs WHERE task = job.task)
    AND NOT EXISTS (SELECT 1 FROM kvs WHERE task = job.task)
"""


class Pruner:
    """Decides when a pass of `prune` is due, and advances it between the history's writes.

    It has no timer: an idle history does not grow.
    """

    def __init__(self, policy: Retention) -> None:
        self.policy = policy
        self._pass: Iterator[None] | None = None
        self._finished_at = float("-inf")  # in monotonic seconds
        self._bytes_since_size_check = 0
        self._early_pass_bytes = 0  # the size at which a pass starts without waiting its turn
        self._started_at, self._clock_offset_at_start = clock.now(), clock.offset()

    @property
    def in_progress(self) -> bool:
        return self._pass is not None

    def note_written(self, size_bytes: int) -> None:
        self._bytes_since_size_check += size_bytes

    def cancel(self) -> None:
        """Give up the pass, if there is one. The next step starts it again."""
        if self._pass is not None:
            self._pass, self._finished_at = None, float("-inf")

    def step(self, db: sqlite3.Connection, last_id_at_start: int) -> None:
        """Run one transaction of a pass, if one is in progress or due."""
        if self._pass is None:
            if not (self._interval_has_passed() or self._has_grown_too_large(db)):
                return
            self._pass = prune(db, self.policy, self._trusted_now(db, last_id_at_start))
        try:
            next(self._pass)
        except StopIteration:
            self._pass, self._finished_at = None, time.monotonic()
            # If the runs that must be kept are over the limit by themselves, wait for 5% growth.
            self._early_pass_bytes = max(self.policy.size, used_bytes(db) * 105 // 100)

    def _interval_has_passed(self) -> bool:
        max_age_s = self.policy.age / 1000
        return time.monotonic() - self._finished_at >= min(_MAX_INTERVAL_S, max_age_s / 10)

    def _has_grown_too_large(self, db: sqlite3.Connection) -> bool:
        if self._bytes_since_size_check < self.policy.size // 50:
            return False
        self._bytes_since_size_check = 0
        return used_bytes(db) > self._early_pass_bytes

    def _trusted_now(self, db: sqlite3.Connection, last_id_at_start: int) -> Instant:
        """The time against which runs age. A clock that jumps ahead must not empty the history."""
        jumped_ahead_ms = max(0, clock.offset() - self._clock_offset_at_start)
        now = clock.now() - jumped_ahead_ms
        # It may also have been wrong from the start. A gap of a year is believed only after a day.
        row = db.execute(_LATEST_FIRE_UP_TO_ID, (last_id_at_start,)).fetchone()
        previous_fire: Instant = row[0] if row else now
        if now - previous_fire > _YEAR_MS and now - self._started_at < DAY_MS:
            return previous_fire
        return now


def used_bytes(db: sqlite3.Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def prune(db: sqlite3.Connection, policy: Retention, now: Instant) -> Iterator[None]:
    """One pass, oldest first. It yields between transactions, to let other writes through."""
    yield from _prune_events(db, policy, now)
    yield from _prune_cancelled_one_offs(db)
    target_bytes = _target_bytes(db, policy)
    position = (-_FAR_FUTURE, 0)  # the `scheduled_for` and id of the last run examined
    while True:
        if used_bytes(db) > target_bytes:
            before, limit = _FAR_FUTURE, _OVERSIZE_RUNS_PER_STEP
        else:
            before, limit = now - policy.age, _EXPIRED_RUNS_PER_STEP
        rows = db.execute(_OLDEST_RUNS, (*position, before, limit)).fetchall()
        if not rows:
            break
        position = rows[-1][:2]
        tasks = {task for _, _, task, _ in rows}
        oldest_kept = {task: _oldest_kept_id(db, task, policy.keep) for task in tasks}
        deletable = {
            run_id: task
            for _, run_id, task, status in rows
            if run_id < oldest_kept[task] and status not in OPEN_STATUSES
        }
        if deletable:
            _delete_runs(db, deletable)
        yield
    yield from _shrink_file(db)


def _prune_events(db: sqlite3.Connection, policy: Retention, now: Instant) -> Iterator[None]:
    max_rows = int(policy.size * _EVENTS_SHARE) // _EVENT_BYTES
    bounds = {_DELETE_EXPIRED_EVENTS: now - policy.age, _DELETE_SURPLUS_EVENTS: max_rows}
    for sql, bound in bounds.items():
        while db.execute(sql, (bound, _EVENTS_PER_STEP)).rowcount:
            yield


def _prune_cancelled_one_offs(db: sqlite3.Connection) -> Iterator[None]:
    """These never had a run. The others go with their last run."""
    keys = [""]
    while keys := [key for (key,) in db.execute(_NEXT_ONE_OFFS, (keys[-1], _ONE_OFFS_PER_STEP))]:
        with db:
            db.execute("BEGIN IMMEDIATE")
            _delete_unneeded_one_offs(db, keys)
        yield


def _target_bytes(db: sqlite3.Connection, policy: Retention) -> float:
    used = used_bytes(db)
    if used <= policy.size:
        return policy.size
    # No run is deleted to make room for `ctx.kv` values.
    limit: float = policy.size + db.execute(_KV_BYTES).fetchone()[0]
    if used <= limit:
        return limit
    return limit - policy.size // 10  # well under it, or each new run would start another pass


def _shrink_file(db: sqlite3.Connection) -> Iterator[None]:
    while (free_pages := _pragma(db, "freelist_count")) > _SPARE_PAGES:
        db.executescript("PRAGMA incremental_vacuum(1000)")
        if _pragma(db, "freelist_count") >= free_pages:
            break
        yield


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _oldest_kept_id(db: sqlite3.Connection, task: str, keep: int) -> int:
    if db.execute(_IS_ENDED_ONE_OFF, (task,)).fetchone():  # there is no end to such keys
        return _FAR_FUTURE
    row = db.execute(_NTH_LATEST_RUN, (task, max(keep, 1) - 1)).fetchone()
    return row[0] if row else 0


def _delete_runs(db: sqlite3.Connection, tasks_by_run_id: dict[int, str]) -> None:
    ids = json.dumps(list(tasks_by_run_id))
    id_columns = {
        "logs": "task_run_id",
        "timings": "task_run_id",
        "steps": "task_run_id",
        "run_followers": "upstream_run_id",
        "task_runs": "id",
    }
    with db:
        db.execute("BEGIN IMMEDIATE")
        for table, column in id_columns.items():
            sql = f"DELETE FROM {table} WHERE {column} IN (SELECT value FROM json_each(?))"
            db.execute(sql, (ids,))
        db.executemany(_DELETE_UNUSED_VERSIONS, ((task,) for task in set(tasks_by_run_id.values())))
        _delete_unneeded_one_offs(db, tasks_by_run_id.values())


def _delete_unneeded_one_offs(db: sqlite3.Connection, keys: Iterable[str]) -> None:
    unneeded = db.execute(_UNNEEDED_ONE_OFFS, (json.dumps(list(keys)),)).fetchall()
    db.executemany("DELETE FROM tasks WHERE key = ?", unneeded)
    for table in ("task_versions", "_grants", "_one_offs"):
        db.executemany(f"DELETE FROM {table} WHERE task = ?", unneeded)
