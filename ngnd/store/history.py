"""The history's only writer. What cannot be written yet waits, in order, until it can."""

from __future__ import annotations

import contextlib
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator

import ngnd
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Retention
from ngnd.store import history_file
from ngnd.store.backlog import Backlog
from ngnd.store.history_batch import HistoryBatch
from ngnd.store.history_file import HistoryFile
from ngnd.store.keys import KeyName
from ngnd.store.retention import Pruner
from ngnd.system import clock, memory
from ngnd.system.identity import process_identity
from ngnd.system.sqlite import open_readonly

_RETRY_S = 0.5
_REPORT_LOCK_AFTER_S = 2  # another program's shorter transactions are not a health error
_READ_TIMEOUT_S = 1
_RELEASE_MEMORY_AFTER_BYTES = 1 << 20
# A confined source must not read the keys of an earlier owner, which are about to be deleted.
_READ_KEY = """
    SELECT value FROM kvs WHERE task = ?1 AND key = ?2
    AND NOT EXISTS (SELECT 1 FROM tasks WHERE tasks.key = ?1 AND source != ?3)
"""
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
        backlog: Backlog,
        *,
        version_key: bytes,
        on_written: Callable[[list[HistoryBatch]], None],
        on_delayed: Callable[[list[Callable[[], None]]], None],
        on_health_error: Callable[[str | None], None],
    ) -> None:
        self._file = file
        self._version_key = version_key
        self._on_written = on_written
        self._on_delayed = on_delayed
        self._on_health_error = on_health_error
        self._pruner = Pruner(retention)
        self._started_at = clock.now()
        self._commands = queue.SimpleQueue[_Command]()
        self._thread = threading.Thread(target=self._run, name="ngn-history", daemon=True)

        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._registered = False  # whether the open file has this scheduler's `daemon` row

        self._backlog = backlog
        self._delay_callbacks: list[Callable[[], None]] = []  # of the batches not yet tried
        self._bytes_since_release = 0
        # The current tasks, locks, pauses and problems, for a file that is new or has missed some.
        self._current_state = HistoryBatch()
        self._needs_current_state = False
        self._failing_since: float | None = None
        self._full_disk_error: str | None = None
        self._prune_error: str | None = None
        self._health_error: str | None = None

        self._recovered_ids: Collection[int] = ()  # the runs that were in the ledger at start-up
        self._last_id_at_start = 0

    @property
    def is_failing(self) -> bool:
        return self._failing_since is not None

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A connection for queries, before `start` or in the thread.

        A full disk or a reader can keep the file from being opened for writing, but not reading.
        """
        path, db = self._file.path, None
        if self._db or not self.is_failing or not history_file.inode_of(path):
            with contextlib.suppress(sqlite3.Error, OSError):
                db = self._connect()
        if db:
            yield db
        else:
            with contextlib.closing(open_readonly(path, _READ_TIMEOUT_S)) as db:
                yield db

    def start(self, recovered_ids: Collection[int], last_id: int) -> None:
        """Start the thread. Open rows up to `last_id` are lost, unless they were recovered."""
        self._recovered_ids = recovered_ids
        self._last_id_at_start = last_id
        self._thread.start()

    def put(self, batch: HistoryBatch) -> None:
        self._commands.put(batch)

    def read_key(
        self,
        name: KeyName,
        confined_source: str | None,
        done: Callable[[str | None, str | None], None],
    ) -> None:
        """Read a `ctx.kv` value. `done` gets that, and any error."""

        def read() -> None:
            try:
                with self.reading() as db:
                    row = db.execute(_READ_KEY, (*name, confined_source)).fetchone()
            except (sqlite3.Error, RefusedError) as error:
                done(None, history_file.describe_error(error, self._file.path))
            else:
                done(row[0] if row else None, None)

        self._commands.put(read)

    def set_retention(self, retention: Retention) -> None:
        self._pruner.policy = retention

    def close(self, timeout_s: float) -> None:
        self._commands.put(None)
        self._thread.join(timeout_s)

    def refuse_second_writer(self, db: sqlite3.Connection) -> None:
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
        elif self._full_disk_error:
            timeout_s = _RETRY_S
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
            self._bytes_since_release += batch.size_bytes()
        if batch.is_in_ledger:
            self._delay_callbacks += batch.delay_callbacks
        batch.delay_callbacks = []
        if callbacks := self._backlog.add(batch, is_failing=self.is_failing):
            self._on_written([HistoryBatch(callbacks=callbacks)])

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
            if self._pruner.in_progress:
                history_file.limit_wal(self._db, self._file.path)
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
        self._report_lasting_errors()

    def _write(self) -> None:
        """Write the oldest batches of the backlog in one transaction."""
        db, host = self._connect(), self._file.host
        history_file.limit_wal(db, self._file.path)
        transaction = self._backlog.oldest()
        batches, empties_backlog = transaction.batches, transaction.is_last
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not self._registered:
                self._register(db)
            for batch in batches:
                batch.write(db, host, self._version_key)
            if self._needs_current_state and empties_backlog:
                db.execute("DELETE FROM locks")
                self._current_state.write(db, host, self._version_key)
        self._registered = True
        if empties_backlog:
            self._needs_current_state = False
            self._delay_callbacks = []
        self._backlog.remove(transaction)
        written_bytes = sum(batch.size_bytes() for batch in batches)
        self._pruner.note_written(written_bytes)
        self._bytes_since_release += written_bytes
        self._failing_since = None
        self._report_lasting_errors()
        self._on_written(batches)
        if empties_backlog:
            self._release_memory()

    def _release_memory(self) -> None:
        if self._bytes_since_release > _RELEASE_MEMORY_AFTER_BYTES:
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
            self._current_state.write(db, file.host, self._version_key)

    def _write_failed(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        self._release_memory()
        if self._db:
            history_file.reuse_wal(self._db)
        if callbacks := self._delay_callbacks:
            self._delay_callbacks = []
            self._on_delayed(callbacks)
        if not history_file.is_locked(error) or now - self._failing_since >= _REPORT_LOCK_AFTER_S:
            fault = history_file.describe_error(error, self._file.path)
            self._set_health_error(f"{fault}. Jobs still run, and their outcomes are kept")
            if history_file.is_disk_full(self._file.path):
                self._full_disk_error = self._health_error

    def _report_lasting_errors(self) -> None:
        """Report what is still wrong although writes succeed.

        On a full disk, they succeed for a while each time that the WAL is reused. To call that a
        recovery would turn the status green, and send two more alerts, every few runs.
        """
        if self._full_disk_error and not history_file.is_disk_full(self._file.path):
            self._full_disk_error = None
        self._set_health_error(self._full_disk_error or self._prune_error)

    def _set_health_error(self, text: str | None) -> None:
        if text != self._health_error:
            self._health_error = text
            self._on_health_error(text)
