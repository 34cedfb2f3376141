"""The history's one writer. What cannot be written yet waits, in order, until it can."""

from __future__ import annotations

import contextlib
import os
import queue
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import ngnd
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Retention
from ngnd.store import retention, schema
from ngnd.store.history_batch import HistoryBatch
from ngnd.system import clock, memory
from ngnd.system.identity import process_identity
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

BUSY, RETRY = 0.25, 0.5  # seconds
TROUBLE_AFTER = 2  # seconds for which a lock is nobody's business
MAX_WAITING = 64 << 20  # bytes of output
LARGE = 1 << 20  # bytes written, after which there is memory to give back
AT_ONCE = 200  # batches
DAY, YEAR = 86_400_000, 365 * 86_400_000
ORPHANS = """
    UPDATE task_runs SET status = 'failure', reason = 'lost', ended_at = ?,
        detail = 'the scheduler lost its ledger, so its outcome is unknown'
    WHERE id = ?
"""

Job = HistoryBatch | Callable[[], None] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryFile:
    path: str
    host: str
    executor: str
    group: int | None = None  # who else may read it


class History:
    """Made on the engine's thread; `written` and `trouble` are then called on its own."""

    def __init__(
        self,
        file: HistoryFile,
        policy: Retention,
        written: Callable[[list[HistoryBatch]], None],
        health_error: Callable[[str | None], None],
    ) -> None:
        self.policy = policy
        self._file, self._written, self._health_error = file, written, health_error
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._jobs = queue.SimpleQueue[Job]()
        self._waiting: deque[HistoryBatch] = deque()
        self._waiting_size = self._written_size = self._untrimmed = 0
        self._present = HistoryBatch()  # for a file that is new or behind
        self._introduced = self._behind = False
        self._allowance = 0  # bytes beyond which to prune without waiting
        self._failing_since: float | None = None
        self._complaint: str | None = None
        self._pruning: Iterator[None] | None = None
        self._pruned_at = float("-inf")
        self._started_at, self._offset = clock.now(), clock.offset()
        self._open_ids: Collection[int] = ()
        self._last_id = 0
        self._thread = threading.Thread(target=self._serve, name="ngn-history", daemon=True)

    def open(self, open_ids: Collection[int], last_id: int) -> int:
        """Start writing. Returns the highest run id in use, here or in the ledger."""
        self._open_ids = open_ids
        try:
            db = self._connect()
            last_id = max(last_id, db.execute("SELECT max(id) FROM task_runs").fetchone()[0] or 0)
            for pid, identity in db.execute("SELECT pid, identity FROM daemon").fetchall():
                if pid != os.getpid() and process_identity(pid) == identity:
                    raise RefusedError(
                        f"pid {pid} is writing to {self._file.path}; give each its own db_path"
                    )
        except (sqlite3.Error, OSError) as error:
            if not last_id:  # there is no telling which ids are free
                raise RefusedError(self._explain(error)) from None
        self._last_id = last_id
        self._thread.start()
        return last_id

    def add(self, entries: HistoryBatch) -> None:
        self._jobs.put(entries)

    def read_key(self, task: str, key: str, done: Callable[[str | None], None]) -> None:
        def read() -> None:
            try:
                sql = "SELECT value FROM kvs WHERE task = ? AND key = ?"
                row = self._connect().execute(sql, (task, key)).fetchone()
            except (sqlite3.Error, OSError, RefusedError):
                threading.Timer(RETRY, self._jobs.put, [read]).start()  # never a false "not set"
            else:
                done(row[0] if row else None)

        self._jobs.put(read)

    def close(self, seconds: float) -> None:
        self._jobs.put(None)
        self._thread.join(seconds)

    def _connect(self) -> sqlite3.Connection:
        path = self._file.path
        if self._db and path != MEMORY and _inode(path) != self._inode:
            self._disconnect()  # moved away or deleted: what we wrote now would reach nobody
        if self._db is None:
            new = not _inode(path)
            db = open_writable(path, 0o600 if self._file.group is None else 0o640, BUSY)
            try:
                if new and self._file.group is not None:
                    os.chown(path, -1, self._file.group)
                    os.chmod(path, 0o640)
                schema.migrate(db, path)
                db.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                    "PRAGMA journal_size_limit = 8000000; PRAGMA cache_size = -1000"
                )
            except BaseException:
                db.close()
                raise
            self._db, self._inode, self._introduced = db, _inode(path), False
        return self._db

    def _disconnect(self) -> None:
        self._pruning, self._behind = None, True
        if self._db:
            self._db.close()
        self._db = None

    def _serve(self) -> None:
        closing = False
        while not closing:
            wait = RETRY if self._failing_since else 0 if self._waiting or self._pruning else None
            until = time.monotonic() + (wait or 0)
            with contextlib.suppress(queue.Empty):
                while not closing:
                    job = self._jobs.get(timeout=wait)
                    if isinstance(job, HistoryBatch):
                        self._queue(job)
                    elif job:
                        job()
                    closing, wait = job is None, max(0, until - time.monotonic())
                    del job  # or a large one would stay until the next
            self._work()
        while self._waiting and not self._failing_since:
            self._work()
        self._leave()

    def _queue(self, entries: HistoryBatch) -> None:
        self._present.absorb(entries)
        if self._failing_since:  # only their latest state matters, and the present has that
            entries.locks, entries.task_states, self._behind = {}, {}, True
            if self._waiting_size > MAX_WAITING:
                entries.drop_output()
        self._waiting_size += entries.size
        self._waiting.append(entries)

    def _work(self) -> None:
        try:
            if self._waiting:
                self._write()
            self._prune()
        except Exception as error:  # whatever it is, the operator must hear of it
            self._pruning = None
            if self._waiting:
                self._fail(error)

    def _write(self) -> None:
        db, host = self._connect(), self._file.host
        batches = [self._waiting[index] for index in range(min(len(self._waiting), AT_ONCE))]
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not self._introduced:
                self._introduce(db)
            for entries in batches:
                entries.write(db, host)
            if caught_up := self._behind and len(batches) == len(self._waiting):
                db.execute("DELETE FROM locks")
                self._present.write(db, host)
        self._introduced, self._behind = True, self._behind and not caught_up
        for _ in batches:
            size = self._waiting.popleft().size
            self._waiting_size -= size
            self._written_size += size
            self._untrimmed += size
        self._failing_since = None
        self._complain(None)
        self._written(batches)
        if not self._waiting and self._untrimmed > LARGE:
            self._untrimmed = 0
            memory.release_free_memory()

    def _introduce(self, db: sqlite3.Connection) -> None:
        """Replace what an earlier scheduler said of the present."""
        file, pid, now = self._file, os.getpid(), clock.now()
        for table in ("daemon", "locks", "pauses", "problems"):
            db.execute(f"DELETE FROM {table}")
        db.execute("UPDATE tasks SET defined = 0 WHERE defined")
        us = (pid, process_identity(pid), self._started_at, file.host, file.executor)
        db.execute("INSERT INTO daemon VALUES (?, ?, ?, ?, ?, ?)", (*us, ngnd.__version__))
        unfinished = "SELECT id FROM task_runs WHERE status IN ('pending', 'running') AND id <= ?"
        for (run_id,) in db.execute(unfinished, (self._last_id,)).fetchall():
            if run_id not in self._open_ids:
                db.execute(ORPHANS, (now, run_id))
        if self._behind:
            self._present.write(db, file.host)

    def _fail(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if not _is(error, "BUSY") or now - self._failing_since >= TROUBLE_AFTER:
            self._complain(f"{self._explain(error)}. Jobs still run, and their outcomes are kept")

    def _explain(self, error: Exception) -> str:
        if _is(error, "BUSY"):
            why = "is locked by another program; end its transaction"
        elif _is(error, "FULL") or _is_full(self._file.path):
            why = "cannot be written: its disk is full; make room"
        elif _is(error, "CORRUPT") or _is(error, "NOTADB"):
            why = f"is damaged ({error}); move it away, and a new one is made"
        else:
            why = f"cannot be written: {getattr(error, 'strerror', None) or error}"
        return f"the history {self._file.path} {why}"

    def _complain(self, complaint: str | None) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            self._health_error(complaint)

    def _prune(self) -> None:
        """Only in the wake of a write: an idle history does not grow."""
        if (db := self._db) is None:
            return
        if self._pruning is None:
            rested = time.monotonic() - self._pruned_at
            if rested < min(600, self.policy.age / 10_000) and not self._has_outgrown(db):
                return
            self._pruning = retention.prune(db, self.policy, self._trusted_now(db))
        if next(self._pruning, False) is False:
            self._pruning, self._pruned_at = None, time.monotonic()
            # If the latest runs alone are over the cap, trying again at once would be in vain.
            self._allowance = max(self.policy.size, retention.used(db) * 21 // 20)

    def _has_outgrown(self, db: sqlite3.Connection) -> bool:
        if self._written_size < self.policy.size // 50:
            return False
        self._written_size = 0
        return retention.used(db) > self._allowance

    def _trusted_now(self, db: sqlite3.Connection) -> int:
        """The time for ageing runs. A clock that leaps ahead must not empty the history."""
        now = clock.now() - max(0, clock.offset() - self._offset)
        sql = "SELECT scheduled_for FROM task_runs WHERE id <= ? ORDER BY id DESC LIMIT 1"
        before_us = (db.execute(sql, (self._last_id,)).fetchone() or [now])[0]
        return before_us if now - before_us > YEAR and now - self._started_at < DAY else now

    def _leave(self) -> None:
        if (db := self._db) is None:
            return
        try:
            db.execute("DELETE FROM daemon")
            # A reader who may not write cannot open a WAL database once its log is gone.
            db.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.Error:  # so keep the log: SQLite deletes none from a read-only connection
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(open_readonly(self._file.path)) as keeper,
            ):
                keeper.execute("SELECT 1 FROM daemon").fetchall()
                db.close()
        self._disconnect()


def _inode(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return 0


def _is(error: Exception, name: str) -> bool:
    return str(getattr(error, "sqlite_errorname", "")).startswith(f"SQLITE_{name}")


def _is_full(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.statvfs(os.path.dirname(path)).f_bavail == 0
    return False
