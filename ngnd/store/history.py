"""The history's only writer. What cannot be written yet waits, in order, until it can."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

import ngnd
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Retention
from ngnd.store import history_file
from ngnd.store.history_batch import HistoryBatch
from ngnd.store.history_file import HistoryFile
from ngnd.store.retention import Pruner
from ngnd.system import clock, memory
from ngnd.system.identity import process_identity

_RETRY_S = 0.5
_REPORT_LOCK_AFTER_S = 2  # another program's shorter transactions are not a health error
_MAX_BACKLOG_BYTES = 64 << 20  # beyond this, jobs' output is dropped until writing works again
_RELEASE_MEMORY_AFTER_BYTES = 1 << 20
_MAX_BATCHES_PER_TRANSACTION = 200
_OPEN_RUNS = "SELECT id FROM task_runs WHERE status IN ('pending', 'running') AND id <= ?"
_MARK_LOST = """
    UPDATE task_runs SET status = 'failure', reason = 'lost', ended_at = ?,
        detail = 'the scheduler lost its ledger, so its outcome is unknown'
    WHERE id = ?
"""

# For the thread: a batch to write, a read to perform, or None to stop.
_Command = HistoryBatch | Callable[[], None] | None


class HistoryWriter:
    """The thread that owns the history's connection. It calls all callbacks in that thread.

    It does not use `WriteBehind`, because it also answers reads and prunes between writes, and
    works off a backlog in several transactions.
    """

    def __init__(
        self,
        file: HistoryFile,
        retention: Retention,
        *,
        on_written: Callable[[list[HistoryBatch]], None],
        on_health_error: Callable[[str | None], None],
    ) -> None:
        self._file = file
        self._on_written = on_written
        self._on_health_error = on_health_error
        self._pruner = Pruner(retention)
        self._started_at = clock.now()
        self._commands = queue.SimpleQueue[_Command]()
        self._thread = threading.Thread(target=self._run, name="ngn-history", daemon=True)

        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._registered = False  # whether the open file has this scheduler's `daemon` row

        self._backlog: deque[HistoryBatch] = deque()
        self._backlog_bytes = 0
        self._bytes_since_release = 0
        # The current tasks, locks, pauses and problems, for a file that is new or has missed some.
        self._current_state = HistoryBatch()
        self._needs_current_state = False
        self._failing_since: float | None = None
        self._prune_error: str | None = None
        self._health_error: str | None = None

        self._recovered_ids: Collection[int] = ()  # the runs that were in the ledger at start-up
        self._last_id_at_start = 0

    def start(self, recovered_ids: Collection[int], last_id: int) -> int:
        """Start the thread. Returns the highest run id in use, here or in the ledger."""
        self._recovered_ids = recovered_ids
        try:
            db = self._connect()
            last_id = max(last_id, db.execute("SELECT max(id) FROM task_runs").fetchone()[0] or 0)
            self._refuse_second_writer(db)
        except (sqlite3.Error, OSError) as error:
            if not last_id:  # with no ledger either, there is no way to know which ids are free
                raise RefusedError(history_file.describe_error(error, self._file.path)) from None
        self._last_id_at_start = last_id
        self._thread.start()
        return last_id

    def put(self, batch: HistoryBatch) -> None:
        self._commands.put(batch)

    def read_key(self, task: str, key: str, done: Callable[[str | None], None]) -> None:
        """Read a `ctx.kv` value. A failed read is retried, since None would mean "not set"."""

        def read() -> None:
            try:
                sql = "SELECT value FROM kvs WHERE task = ? AND key = ?"
                row = self._connect().execute(sql, (task, key)).fetchone()
            except (sqlite3.Error, OSError, RefusedError):
                threading.Timer(_RETRY_S, self._commands.put, [read]).start()
            else:
                done(row[0] if row else None)

        self._commands.put(read)

    def set_retention(self, retention: Retention) -> None:
        self._pruner.policy = retention

    def close(self, timeout_s: float) -> None:
        self._commands.put(None)
        self._thread.join(timeout_s)

    def _refuse_second_writer(self, db: sqlite3.Connection) -> None:
        for pid, identity in db.execute("SELECT pid, identity FROM daemon").fetchall():
            if pid != os.getpid() and process_identity(pid) == identity:
                raise RefusedError(
                    f"pid {pid} is writing to {self._file.path}; give each its own db_path"
                )

    def _connect(self) -> sqlite3.Connection:
        if self._db and history_file.inode_of(self._file.path) != self._inode:
            # It was moved or deleted, so nobody would see further writes. Start a new file.
            self._db.close()
            self._db, self._needs_current_state = None, True
            self._pruner.cancel()
        if self._db is None:
            self._db = history_file.open_history(self._file)
            self._inode, self._registered = history_file.inode_of(self._file.path), False
        return self._db

    def _run(self) -> None:
        running = True
        while running:
            running = self._take_commands()
            self._write_and_prune()
        while self._backlog and not self._failing_since:
            self._write_and_prune()
        if self._db:
            history_file.close_history(self._db, self._file.path)

    def _take_commands(self) -> bool:
        """Take commands until it is time to write. Returns False when told to stop."""
        timeout_s: float | None = None
        if self._failing_since:
            timeout_s = _RETRY_S
        elif self._backlog or self._pruner.in_progress:
            timeout_s = 0
        deadline = time.monotonic() + (timeout_s or 0)
        with contextlib.suppress(queue.Empty):
            while (command := self._commands.get(timeout=timeout_s)) is not None:
                if isinstance(command, HistoryBatch):
                    self._add_to_backlog(command)
                else:
                    command()
                timeout_s = max(0, deadline - time.monotonic())
            return False
        return True

    def _add_to_backlog(self, batch: HistoryBatch) -> None:
        self._current_state.update_current_state(batch)
        if self._failing_since:
            # Keep the backlog small: only the latest locks and task states matter.
            batch.locks, batch.task_states = {}, {}
            self._needs_current_state = True
            if self._backlog_bytes > _MAX_BACKLOG_BYTES:
                batch.drop_output()
        self._backlog_bytes += batch.size_bytes()
        self._backlog.append(batch)

    def _write_and_prune(self) -> None:
        try:
            if self._backlog:
                self._write()
        except Exception as error:  # whatever it is, the operator must hear of it
            self._pruner.cancel()
            self._write_failed(error)
        else:
            self._prune()

    def _prune(self) -> None:
        """A pass that fails is tried again after the next write."""
        if self._db is None:
            return
        try:
            self._pruner.step(self._db, self._last_id_at_start)
        except Exception as error:
            self._pruner.cancel()
            if not history_file.is_locked(error):  # a lock that lasts fails the writes too
                self._prune_error = (
                    f"old runs cannot be deleted from the history {self._file.path}, "
                    f"so it keeps growing: {error}"
                )
        else:
            if not self._pruner.in_progress:
                self._prune_error = None
        self._set_health_error(self._prune_error)

    def _write(self) -> None:
        """Write the oldest batches of the backlog in one transaction."""
        db, host = self._connect(), self._file.host
        batches = list(itertools.islice(self._backlog, _MAX_BATCHES_PER_TRANSACTION))
        empties_backlog = len(batches) == len(self._backlog)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not self._registered:
                self._register(db)
            for batch in batches:
                batch.write(db, host)
            if self._needs_current_state and empties_backlog:
                db.execute("DELETE FROM locks")
                self._current_state.write(db, host)
        self._registered = True
        if empties_backlog:
            self._needs_current_state = False
        written_bytes = sum(self._backlog.popleft().size_bytes() for _ in batches)
        self._backlog_bytes -= written_bytes
        self._pruner.note_written(written_bytes)
        self._failing_since = None
        self._set_health_error(self._prune_error)
        self._on_written(batches)
        self._bytes_since_release += written_bytes
        if empties_backlog and self._bytes_since_release > _RELEASE_MEMORY_AFTER_BYTES:
            self._bytes_since_release = 0
            memory.release_free_memory()

    def _register(self, db: sqlite3.Connection) -> None:
        """Replace the previous scheduler's state with this one's."""
        file, pid = self._file, os.getpid()
        for table in ("daemon", "locks", "pauses", "problems"):
            db.execute(f"DELETE FROM {table}")
        db.execute("UPDATE tasks SET defined = 0 WHERE defined")
        identity, version = process_identity(pid), ngnd.__version__
        db.execute(
            "INSERT INTO daemon (pid, identity, started_at, host, executor, version)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (pid, identity, self._started_at, file.host, file.executor, version),
        )
        for (run_id,) in db.execute(_OPEN_RUNS, (self._last_id_at_start,)).fetchall():
            if run_id not in self._recovered_ids:
                db.execute(_MARK_LOST, (clock.now(), run_id))
        if self._needs_current_state:
            self._current_state.write(db, file.host)

    def _write_failed(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if not history_file.is_locked(error) or now - self._failing_since >= _REPORT_LOCK_AFTER_S:
            fault = history_file.describe_error(error, self._file.path)
            self._set_health_error(f"{fault}. Jobs still run, and their outcomes are kept")

    def _set_health_error(self, text: str | None) -> None:
        if text != self._health_error:
            self._health_error = text
            self._on_health_error(text)
