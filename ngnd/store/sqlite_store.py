"""The engine's `Store`: it collects writes into batches, for the ledger and then the history."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ngnd.core.problem import Problem
from ngnd.core.run import Pause, Run, TaskState
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.store.history import HistoryWriter
from ngnd.store.history_batch import HistoryBatch, LockRow, RunRecords, TaskStateRow, task_digest
from ngnd.store.history_file import HistoryFile
from ngnd.store.ledger import Ledger, LedgerBatch
from ngnd.store.records import (
    OPEN_STATUSES,
    encode_ledger_run,
    encode_pause,
    encode_run,
    encode_task_state,
)
from ngnd.system import clock, threads
from ngnd.system.write_behind import WriteBehind

if TYPE_CHECKING:
    from ngnd.core.messages import Message

# How long each kind of write may wait for others to share its transaction.
_BATCH_DELAY_S = 0.04
_PROGRESS_DELAY_S = 0.1  # open runs and task states, which nobody waits for
_CLEANUP_DELAY_S = 1.0  # removing finished runs from the ledger
_MAX_CLAIM_DELAY_S = 2.0
_CLAIM_WRITE_TIME_S = 0.15  # allowed for a claim to reach the disk
# After this long without a write, a single run is written at once: a timer would only add latency.
_IDLE_AFTER_S = 0.2
_TIMER_SLACK_S = 0.002  # the timer is not moved for less than this

_LEDGER_RETRY_S = 1.0
_FLUSH_TIMEOUT_S = 3.0
_UNHEALTHY_FLUSH_TIMEOUT_S = 0.2
_CLOSE_TIMEOUT_S = 20.0

ClaimCallback = Callable[[str | None], None]


class SqliteStore:
    """Implements `engine.ports.Store` with two SQLite files, each written by its own thread.

    It is created and used on the event loop, and calls back there. A batch reaches the history only
    after the attempt to write it to the ledger, and a run leaves the ledger only when the history
    has its outcome.
    """

    def __init__(
        self, ledger_path: str, history_file: HistoryFile, retention: Retention, boot: str
    ) -> None:
        self.health_errors: dict[str, str] = {}  # by file: "ledger" or "history"
        self.on_health_error: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._call_on_loop = functools.partial(threads.post, self._loop)

        self._ledger = Ledger(ledger_path)
        self.recovered = recovered = self._ledger.recovered
        self._history = HistoryWriter(
            history_file,
            retention,
            on_written=functools.partial(self._call_on_loop, self._history_written),
            on_health_error=functools.partial(
                self._call_on_loop, self._set_health_error, "history"
            ),
        )
        open_ids = {run.id for run in recovered.runs}
        self._last_id = recovered.last_id = self._history.start(open_ids, recovered.last_id)
        self._ledger_writer = WriteBehind(
            "ngn-ledger",
            self._ledger.write,
            LedgerBatch.merge,
            retry_s=_LEDGER_RETRY_S,
            on_error=self._ledger_error_changed,
            keep_thread=True,
        )

        # The next batch. Runs and task states are encoded only when it is submitted, so that
        # several changes to one cost a single write.
        self._ledger_batch = LedgerBatch(boot=boot)
        self._history_batch = HistoryBatch(
            pauses={key: encode_pause(pause) for key, pause in recovered.pauses.items()}
        )
        self._ledger_callbacks: list[ClaimCallback] = []
        self._changed_runs: dict[int, Run] = {}
        self._saved_ids: set[int] = set()  # those of them that get a row; the rest are only claims
        self._changed_states: dict[str, tuple[TaskState | None, Instant | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._submitted_at = 0.0
        self._closed = False

        # What is on its way to the history.
        self._keys_in_flight: dict[tuple[str, str], Message] = {}  # by task and key
        self._saves_in_flight = Counter[int]()  # by run id

    # The `Store` port, which documents these methods

    def claim(self, run: Run, done: ClaimCallback, *, needed_by: Instant) -> None:
        self._changed_runs[run.id] = run
        self._ledger_callbacks.append(done)
        self._ledger_batch.durable = True
        spare_s = (needed_by - clock.now()) / 1000 - _CLAIM_WRITE_TIME_S
        if spare_s <= 0 or self._is_single_write_after_idle():
            self._submit_within(0)
        else:
            self._submit_within(min(spare_s, _MAX_CLAIM_DELAY_S))

    def withdraw(self, run: Run, done: Callable[[], None]) -> None:
        self._changed_runs.pop(run.id, None)
        self._saved_ids.discard(run.id)
        self._ledger_batch.runs[run.id] = None
        self._ledger_callbacks.append(lambda error: done())
        self._submit_within(0)

    def save(self, run: Run, done: Callable[[], None] | None = None) -> None:
        self._changed_runs[run.id] = run
        self._saved_ids.add(run.id)
        if done:
            self._history_batch.callbacks.append(done)
        if run.status != "running":  # a running run's claim is already durable
            self._ledger_batch.durable = True
        if run.over and self._is_single_write_after_idle():
            self._submit_within(0)
        else:
            self._submit_within(_BATCH_DELAY_S if run.over else _PROGRESS_DELAY_S)

    def save_task_state(
        self, key: str, task_state: TaskState | None, next_at: Instant | None
    ) -> None:
        self._changed_states[key] = (task_state, next_at)
        self._submit_within(_PROGRESS_DELAY_S)

    def define(self, task: Task, now: Instant) -> str:
        batch = self._history_batch
        if earlier := batch.tasks.get(task.key):
            batch.replaced_tasks.append(earlier)
        batch.tasks[task.key] = task
        batch.removed_keys.discard(task.key)
        self._submit_within(0)
        return task_digest(task)

    def undefine(self, key: str) -> None:
        self._history_batch.removed_keys.add(key)
        self._submit_within(0)

    def pause(self, key: str, pause: Pause | None) -> None:
        stored = None if pause is None else encode_pause(pause)
        self._ledger_batch.pauses[key] = stored
        self._ledger_batch.durable = True
        self._history_batch.pauses[key] = stored
        self._submit_within(0)

    def lock(self, name: str, holder: Run | None, now: Instant) -> None:
        self._history_batch.locks[name] = LockRow(holder.task, holder.id, now) if holder else None
        self._submit_within(_BATCH_DELAY_S)

    def record(self, run: Run, records: Sequence[Message], done: Callable[[], None]) -> None:
        for record in records:
            if "key" in record:
                self._keys_in_flight[run.task, record["key"]] = record
        self._history_batch.records.append(RunRecords(run.id, run.task, records))
        self._history_batch.callbacks.append(done)
        self._submit_within(_BATCH_DELAY_S)

    def read_key(self, task: str, key: str, done: Callable[[str | None], None]) -> None:
        if record := self._keys_in_flight.get((task, key)):
            done(record["value"])
        else:
            self._history.read_key(task, key, functools.partial(self._call_on_loop, done))

    # For the scheduler

    def save_problems(self, problems: Sequence[Problem]) -> None:
        """Replace the history's list of rejected definitions."""
        self._history_batch.problems = problems
        self._submit_within(0)

    def set_retention(self, retention: Retention) -> None:
        self._history.set_retention(retention)

    async def flush(self, timeout_s: float = _FLUSH_TIMEOUT_S) -> None:
        """Wait until the history has every write so far, unless it cannot be written."""
        written = asyncio.Event()
        self._history_batch.callbacks.append(written.set)
        self._submit_within(0)
        if self.health_errors:
            timeout_s = _UNHEALTHY_FLUSH_TIMEOUT_S
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(written.wait(), timeout_s)

    async def close(self) -> None:
        await self.flush(_CLOSE_TIMEOUT_S)
        self._submit()  # the ledger can now forget the runs whose outcomes the history has
        if self._ledger_writer.close(_CLOSE_TIMEOUT_S):
            self._ledger.close()
        self._history.close(_CLOSE_TIMEOUT_S)
        self._closed = True

    # Batching

    def _is_single_write_after_idle(self) -> bool:
        idle_s = self._loop.time() - self._submitted_at
        return len(self._changed_runs) == 1 and idle_s > _IDLE_AFTER_S

    def _submit_within(self, delay_s: float) -> None:
        """Even with no delay, this waits for the loop: one engine step is one transaction."""
        when = self._loop.time() + delay_s
        if self._timer is None or when < self._timer.when() - _TIMER_SLACK_S:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._submit)

    def _submit(self) -> None:
        """Hand the batch to the ledger's thread, which passes its history part on."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._submitted_at = None, self._loop.time()
        if self._closed:
            return
        self._encode_changed_runs()
        self._encode_changed_states()
        ledger_batch, self._ledger_batch = self._ledger_batch, LedgerBatch()
        history_batch, self._history_batch = self._history_batch, HistoryBatch()
        callbacks, self._ledger_callbacks = self._ledger_callbacks, []
        history_batch.now = clock.now()
        done = functools.partial(self._after_ledger_write, callbacks, history_batch)
        self._ledger_writer.put(ledger_batch, done)

    def _encode_changed_runs(self) -> None:
        for run_id, run in self._changed_runs.items():
            self._ledger_batch.runs[run_id] = encode_ledger_run(run)
            if run_id > self._last_id:
                self._ledger_batch.last_id = self._last_id = run_id
            if run_id in self._saved_ids:
                self._history_batch.runs[run_id] = encode_run(run)
                self._saves_in_flight[run_id] += 1
        self._changed_runs, self._saved_ids = {}, set()

    def _encode_changed_states(self) -> None:
        for key, (state, next_at) in self._changed_states.items():
            if state is None:
                self._ledger_batch.task_states[key] = None
                continue
            stored = self._ledger_batch.task_states[key] = encode_task_state(state)
            row = TaskStateRow(next_at, stored["failures"], stored["last_success_at"], state.faults)
            self._history_batch.task_states[key] = row
        self._changed_states = {}

    # In the ledger's thread

    def _after_ledger_write(
        self, callbacks: list[ClaimCallback], history_batch: HistoryBatch, error: Exception | None
    ) -> None:
        if callbacks:
            self._call_on_loop(_call_each, callbacks, _describe_ledger_error(error))
        if not history_batch.is_empty():
            self._history.put(history_batch)

    def _ledger_error_changed(self, error: Exception | None) -> None:
        self._call_on_loop(self._set_health_error, "ledger", _describe_ledger_error(error))

    # Back on the loop

    def _history_written(self, batches: list[HistoryBatch]) -> None:
        for batch in batches:
            self._drop_finished_runs(batch)
            if self._keys_in_flight:
                self._drop_written_keys(batch)
            for callback in batch.callbacks:
                callback()

    def _drop_finished_runs(self, written: HistoryBatch) -> None:
        """Remove from the ledger each run whose last save was its outcome."""
        for run_id, stored in written.runs.items():
            self._saves_in_flight[run_id] -= 1
            if self._saves_in_flight[run_id] == 0:
                del self._saves_in_flight[run_id]
                if stored["status"] not in OPEN_STATUSES:
                    self._ledger_batch.runs[run_id] = None
                    self._submit_within(_CLEANUP_DELAY_S)

    def _drop_written_keys(self, written: HistoryBatch) -> None:
        for _, task, records in written.records:
            for record in records:
                if "key" in record and self._keys_in_flight.get((task, record["key"])) is record:
                    del self._keys_in_flight[task, record["key"]]

    def _set_health_error(self, file: str, text: str | None) -> None:
        self.health_errors.pop(file, None)
        if text:
            self.health_errors[file] = text
        self.on_health_error()


def _describe_ledger_error(error: Exception | None) -> str | None:
    return None if error is None else f"the ledger cannot be written, so no job can start: {error}"


def _call_each(callbacks: Sequence[ClaimCallback], error: str | None) -> None:
    for callback in callbacks:
        callback(error)
