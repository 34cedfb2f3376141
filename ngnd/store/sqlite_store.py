"""The engine's `Store`: it collects writes into batches, for the ledger and then the history."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from ngnd.core.audit import AuditEvent
from ngnd.core.problem import Problem
from ngnd.core.run import MANUAL_CAUSES, Pause, Run, TaskState
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.store.backlog import MAX_KEY_BYTES, Backlog
from ngnd.store.batch_timer import BatchTimer
from ngnd.store.health import StoreHealth
from ngnd.store.history import HistoryWriter
from ngnd.store.history_batch import HistoryBatch, LockRow, RunRecords, TaskStateRow
from ngnd.store.history_file import HistoryFile
from ngnd.store.keys import KeyName, KeyWrite, PendingKeys
from ngnd.store.ledger import MAX_INLINE_RESULT_CHARS, Ledger, LedgerBatch
from ngnd.store.rebuild import SupervisorSurvey, check_recovered_state
from ngnd.store.records import (
    OPEN_STATUSES,
    LedgerRun,
    encode_ledger_run,
    encode_pause,
    encode_run,
    encode_task_state,
)
from ngnd.store.versions import TaskVersion, load_version_key, task_digest
from ngnd.system import clock, threads
from ngnd.system.write_behind import WriteBehind

if TYPE_CHECKING:
    from ngnd.core.messages import Message

log = logging.getLogger("ngnd")

# How long each kind of write may wait for others to share its transaction.
_BATCH_DELAY_S = 0.04
_PROGRESS_DELAY_S = 0.1  # open runs and task states, which nobody waits for
_CLEANUP_DELAY_S = 1.0  # removing finished runs from the ledger
_MAX_CLAIM_DELAY_S = 2.0
_CLAIM_WRITE_TIME_S = 0.15  # allowed for a claim to reach the disk

_LEDGER_RETRY_S = 1.0
_FLUSH_TIMEOUT_S = 3.0
_UNHEALTHY_FLUSH_TIMEOUT_S = 0.2
_CLOSE_TIMEOUT_S = 20.0
_DISK_FULL = "the disk is full"

ClaimCallback = Callable[[str | None], None]
Surveyor = Callable[[Collection[str | None]], SupervisorSurvey]  # takes the addresses in the ledger


class SqliteStore:
    """Implements `engine.ports.Store` with two SQLite files, each written by its own thread.

    It is created and used on the event loop, and calls back there. A batch reaches the history only
    after the attempt to write it to the ledger, and a run leaves the ledger only when the history
    has its outcome.
    """

    def __init__(
        self,
        ledger_path: str,
        history_file: HistoryFile,
        retention: Retention,
        boot: str,
        survey: Surveyor,
    ) -> None:
        self.health = StoreHealth()
        self.on_definition_events: Callable[[Sequence[AuditEvent]], None] = lambda events: None
        self._loop = asyncio.get_running_loop()
        self._call_on_loop = functools.partial(threads.post, self._loop)
        self._boot = boot

        self._ledger = Ledger(ledger_path)
        self._ledger.on_replaced = functools.partial(self._call_on_loop, self._ledger_replaced)
        # The engine keeps its task states and pauses in this object's dictionaries.
        self.recovered = recovered = self._ledger.recovered
        self._backlog = Backlog(self._ledger.read_run, recovered.large_result_ids)
        self._history = HistoryWriter(
            history_file,
            retention,
            self._backlog,
            version_key=load_version_key(os.path.dirname(ledger_path)),
            on_written=functools.partial(self._call_on_loop, self._history_written),
            on_delayed=functools.partial(self._call_on_loop, _call_all),
            on_health_error=functools.partial(self._call_on_loop, self.health.set_error, "history"),
        )
        supervisors = survey({run.address for run in recovered.runs})
        check_recovered_state(recovered, supervisors, self._history, history_file.path)
        self._last_id = recovered.last_id
        self._history.start({run.id for run in recovered.runs}, recovered.last_id)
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
            pauses={key: encode_pause(pause) for key, pause in recovered.pauses.items()},
            keys=recovered.keys,
        )
        self._ledger_callbacks: list[ClaimCallback] = []
        self._changed_runs: dict[int, Run] = {}
        self._saved_ids: set[int] = set()  # those of them that get a row; the rest are only claims
        self._changed_states: dict[str, tuple[TaskState | None, Instant | None]] = {}
        self._timer = BatchTimer(self._submit)
        self._closed = False

        # What is on its way to the history.
        self._pending_keys = PendingKeys(recovered.keys)
        recovered.keys = {}
        self._saves_in_flight = Counter[int]()  # by run id

        # As in the ledger, in case that has to be written anew.
        self._open_runs = {run.id: encode_ledger_run(run) for run in recovered.runs if not run.over}
        if recovered.is_incomplete:
            self._ledger_batch.clears = True
            self._rewrite_ledger({run.id: encode_ledger_run(run) for run in recovered.runs})
        if recovered.fault:
            self._loop.call_soon(self.health.report_rebuilt, recovered.fault)
        elif recovered.unknown_until:
            log.warning("the ledger was missing or a backup, and has been rebuilt")

    # The `Store` port, which documents these methods

    def claim(self, run: Run, done: ClaimCallback, *, needed_by: Instant) -> None:
        self._changed_runs[run.id] = run
        self._ledger_callbacks.append(done)
        self._ledger_batch.durable = True
        spare_s = (needed_by - clock.now()) / 1000 - _CLAIM_WRITE_TIME_S
        if spare_s <= 0 or self._is_single_write_after_idle():
            self._timer.submit_within(0)
        else:
            self._timer.submit_within(min(spare_s, _MAX_CLAIM_DELAY_S))

    def withdraw(self, run: Run, done: Callable[[], None]) -> None:
        self._changed_runs.pop(run.id, None)
        self._saved_ids.discard(run.id)
        self._open_runs.pop(run.id, None)
        self._ledger_batch.runs[run.id] = None
        self._ledger_callbacks.append(lambda error: done())
        self._timer.submit_within(0)

    def save(
        self,
        run: Run,
        done: Callable[[], None] | None = None,
        *,
        delayed: Callable[[], None] | None = None,
    ) -> None:
        self._changed_runs[run.id] = run
        self._saved_ids.add(run.id)
        if done:
            self._history_batch.callbacks.append(done)
        if delayed:
            self._history_batch.delay_callbacks.append(delayed)
        if run.status != "running":  # a running run's claim is already durable
            self._ledger_batch.durable = True
        may_be_awaited = run.request.cause in MANUAL_CAUSES  # as by `ngn trigger --wait`
        if run.over and (may_be_awaited or self._is_single_write_after_idle()):
            self._timer.submit_within(0)
        else:
            self._timer.submit_within(_BATCH_DELAY_S if run.over else _PROGRESS_DELAY_S)

    def reserve_result(self, result: str) -> str | None:
        if len(result) <= MAX_INLINE_RESULT_CHARS:
            return None
        return self._reserve(len(result.encode(errors="replace")))

    def save_task_state(
        self, key: str, task_state: TaskState | None, next_at: Instant | None
    ) -> None:
        self._changed_states[key] = (task_state, next_at)
        self._timer.submit_within(_PROGRESS_DELAY_S)

    def define(self, task: Task, now: Instant) -> str:
        batch = self._history_batch
        if earlier := batch.tasks.get(task.key):
            batch.replaced_tasks.append(earlier)
        batch.tasks[task.key] = version = TaskVersion(task, task_digest(task))
        batch.removed_keys.discard(task.key)
        self._add_keys(self._pending_keys.note_source(task, now))
        self._timer.submit_within(0)
        return version.digest

    def undefine(self, key: str) -> None:
        self._history_batch.removed_keys.add(key)
        self._timer.submit_within(0)

    def pause(self, key: str, pause: Pause | None) -> None:
        stored = None if pause is None else encode_pause(pause)
        self._ledger_batch.pauses[key] = stored
        self._ledger_batch.durable = True
        self._history_batch.pauses[key] = stored
        self._timer.submit_within(0)

    def lock(self, name: str, holder: Run | None, now: Instant) -> None:
        self._history_batch.locks[name] = LockRow(holder.task, holder.id, now) if holder else None
        self._timer.submit_within(_BATCH_DELAY_S)

    def record(self, run: Run, records: Sequence[Message], done: Callable[[], None]) -> None:
        if records:
            self._history_batch.records.append(RunRecords(run.id, run.task, records))
        self._history_batch.callbacks.append(done)
        self._timer.submit_within(_BATCH_DELAY_S)

    def write_keys(self, run: Run, values: Mapping[str, str | None]) -> str | None:
        pending = self._pending_keys
        growth = pending.growth_bytes(run.task, values)
        if growth > 0:
            if self._history.is_failing and pending.size_bytes + growth > MAX_KEY_BYTES:
                return f"the history cannot be written, and {MAX_KEY_BYTES >> 20} MB wait for it"
            if error := self._reserve(growth):
                return error
        self._add_keys(pending.write(run.task, values, clock.now()))
        self._changed_runs[run.id] = run  # for its `last_key_seq`
        self._timer.submit_within(_BATCH_DELAY_S)
        return None

    def read_key(self, run: Run, key: str, done: Callable[[str | None, str | None], None]) -> None:
        if write := self._pending_keys.get((run.task, key)):
            done(write.value, None)
        else:
            source = self._pending_keys.confined_source(run.task)
            on_loop = functools.partial(self._call_on_loop, done)
            self._history.read_key((run.task, key), source, on_loop)

    def _reserve(self, size_bytes: int) -> str | None:
        if not self._ledger.reserve(size_bytes):
            return _DISK_FULL
        self._ledger_batch.reserved_bytes += size_bytes
        return None

    def _add_keys(self, writes: Mapping[KeyName, KeyWrite]) -> None:
        self._ledger_batch.keys.update(writes)
        self._history_batch.keys.update(writes)

    # For the scheduler

    def save_problems(self, problems: Sequence[Problem]) -> None:
        """Replace the history's list of rejected definitions."""
        self._history_batch.problems = problems
        self._timer.submit_within(0)

    def complete_start(self, problems: Sequence[Problem]) -> None:
        """All tasks are loaded, so any other was removed while no scheduler was running."""
        self._history_batch.completes_start = True
        self.save_problems(problems)

    def save_events(self, events: Sequence[AuditEvent]) -> None:
        self._history_batch.events += events
        self._timer.submit_within(0)

    def set_retention(self, retention: Retention) -> None:
        self._history.set_retention(retention)

    def check_ledger(self) -> None:
        """Notice a lost ledger without waiting for the next write. Any thread may call this."""
        if not self._closed and self._ledger.is_lost():
            self._ledger_writer.put(LedgerBatch())

    async def flush(self, timeout_s: float = _FLUSH_TIMEOUT_S) -> None:
        """Wait until the history has every write so far, unless it cannot be written."""
        written = asyncio.Event()
        self._history_batch.callbacks.append(written.set)
        self._timer.submit_within(0)
        if self.health.errors:
            timeout_s = _UNHEALTHY_FLUSH_TIMEOUT_S
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(written.wait(), timeout_s)

    async def close(self) -> None:
        await self.flush(_CLOSE_TIMEOUT_S)
        self._timer.submit_now()  # so that the ledger forgets the runs that the history has
        if self._ledger_writer.close(_CLOSE_TIMEOUT_S):
            self._ledger.close()
        self._history.close(_CLOSE_TIMEOUT_S)
        self._closed = True

    # Rebuilding the ledger

    def _ledger_replaced(self) -> None:
        waiting = {
            run_id: cast(LedgerRun, run)
            for run_id, run in self._backlog.runs().items()
            if run_id in self._saves_in_flight
        }
        self._rewrite_ledger(waiting | self._open_runs)
        self.health.report_rebuilt("was deleted or overwritten")

    def _rewrite_ledger(self, runs: Mapping[int, LedgerRun]) -> None:
        state = self.recovered
        whole = LedgerBatch(
            runs=dict(runs),
            task_states={key: encode_task_state(each) for key, each in state.task_states.items()},
            pauses={key: encode_pause(pause) for key, pause in state.pauses.items()},
            keys=dict(self._pending_keys.items()),
            last_id=self._last_id,
            boot=self._boot,
            durable=True,
            completes=True,
        )
        self._ledger_batch = whole.merge(self._ledger_batch)
        self._timer.submit_within(0)

    # Batching

    def _is_single_write_after_idle(self) -> bool:
        """Such a write is made at once, since waiting for others would only add latency."""
        return len(self._changed_runs) == 1 and self._timer.is_idle

    def _submit(self) -> None:
        """Hand the batch to the ledger's thread, which passes its history part on."""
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
            self._ledger_batch.runs[run_id] = self._open_runs[run_id] = encode_ledger_run(run)
            if run.over:
                del self._open_runs[run_id]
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
            row = TaskStateRow(
                next_at, stored["failures"], stored["last_success_at"], state.faults, stored
            )
            self._history_batch.task_states[key] = row
        self._changed_states = {}

    # In the ledger's thread

    def _after_ledger_write(
        self, callbacks: list[ClaimCallback], history_batch: HistoryBatch, error: Exception | None
    ) -> None:
        if callbacks:
            self._call_on_loop(_call_each, callbacks, _describe_ledger_error(error))
        if not history_batch.is_empty():
            history_batch.is_in_ledger = error is None
            self._history.put(history_batch)
        self._ledger.tidy()

    def _ledger_error_changed(self, error: Exception | None) -> None:
        self._call_on_loop(self.health.set_error, "ledger", _describe_ledger_error(error))

    # Back on the loop

    def _history_written(self, batches: list[HistoryBatch]) -> None:
        for batch in batches:
            self._drop_finished_runs(batch)
            self._drop_written_keys(batch)
            if batch.definition_events:
                self.on_definition_events(batch.definition_events)
            _call_all(batch.callbacks)

    def _drop_finished_runs(self, written: HistoryBatch) -> None:
        """Remove from the ledger each run whose last save was its outcome."""
        for run_id, stored in written.runs.items():
            self._saves_in_flight[run_id] -= 1
            if self._saves_in_flight[run_id] == 0:
                del self._saves_in_flight[run_id]
                if stored["status"] not in OPEN_STATUSES:
                    self._ledger_batch.runs[run_id] = None
                    self._timer.submit_within(_CLEANUP_DELAY_S)

    def _drop_written_keys(self, written: HistoryBatch) -> None:
        for name, write in written.keys.items():
            if self._pending_keys.remove(name, write):
                self._ledger_batch.keys[name] = None
                self._timer.submit_within(_CLEANUP_DELAY_S)


def _describe_ledger_error(error: Exception | None) -> str | None:
    return None if error is None else f"the ledger cannot be written, so no job can start: {error}"


def _call_all(callbacks: Sequence[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()


def _call_each(callbacks: Sequence[ClaimCallback], error: str | None) -> None:
    for callback in callbacks:
        callback(error)
