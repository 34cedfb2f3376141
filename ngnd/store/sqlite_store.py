"""The engine's bookkeeper. It gathers writes, for the ledger first and then the history."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ngnd.core.problem import Problem
from ngnd.core.run import MANUAL_CAUSES, Pause, Run, TaskState
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.store.history import History, HistoryFile
from ngnd.store.history_batch import HistoryBatch, digest
from ngnd.store.ledger import Changes, Ledger
from ngnd.store.records import encode_ledger_run, encode_pause, encode_run, encode_task_state
from ngnd.system import clock, threads

if TYPE_CHECKING:
    from ngnd.core.messages import Message

GATHER = 0.04  # seconds: a short job's start and end then cost one transaction
AFTER_TICK = 0.1  # seconds, for what a tick writes: its jobs start first
CLAIM_BY = 0.15  # seconds before its tick that a claim is written, with all others so far
LONGEST_GATHER = 2
RESTED = 0.2  # seconds without a write, after which a lone run waits for no others


@dataclass(slots=True)
class Batch:
    ledger: Changes = field(default_factory=dict)
    history: HistoryBatch = field(default_factory=HistoryBatch)
    durable: bool = False
    done: list[Callable[[str | None], None]] = field(default_factory=list)


class SqliteStore:
    def __init__(self, ledger: str, file: HistoryFile, retention: Retention, boot: str) -> None:
        self.health_errors: dict[str, str] = {}
        self.on_health_error: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._post = functools.partial(threads.post, self._loop)
        self._ledger = Ledger(ledger)
        self.memory = memory = self._ledger.memory
        self.history = History(
            file,
            retention,
            lambda batches: self._post(self._written, batches),
            lambda text: self._post(self._health_error, "history", text),
        )
        open_ids = {run.id for run in memory.runs}
        self._last_id = memory.last_id = self.history.open(open_ids, memory.last_id)
        self._batch = Batch({("facts", "boot"): boot})
        self._batch.history.pauses = {
            key: encode_pause(each) for key, each in memory.pauses.items()
        }
        self._runs: dict[int, tuple[Run, bool]] = {}  # and whether it has a row
        self._task_states: dict[str, tuple[TaskState | None, Instant | None]] = {}
        self._keys: dict[tuple[str, str], Message] = {}  # stored keys on their way to the history
        self._unwritten: dict[int, int] = {}  # by run: the saves on their way to the history
        self._timer: asyncio.TimerHandle | None = None
        self._flushed_at = 0.0
        self._batches = queue.SimpleQueue[Batch | None]()
        self._thread = threading.Thread(target=self._serve, name="ngn-ledger", daemon=True)
        self._thread.start()

    def claim(self, run: Run, done: Callable[[str | None], None]) -> None:
        self._runs[run.id] = (run, self._runs.get(run.id, (run, False))[1])
        self._batch.done.append(done)
        early = (run.due_at - clock.now()) / 1000 - CLAIM_BY
        self._soon(0 if self._alone(run) else min(max(early, 0), LONGEST_GATHER), durable=True)

    def withdraw(self, run: Run, done: Callable[[], None]) -> None:
        self._runs.pop(run.id, None)
        self._batch.ledger["runs", run.id] = None
        self._batch.done.append(lambda _: done())
        self._soon(0)

    def save(self, run: Run, done: Callable[[], None] | None = None) -> None:
        self._runs[run.id] = (run, True)
        self._batch.history.done += [done] if done else []
        delay = (0 if self._alone(run) else GATHER) if run.over else AFTER_TICK
        self._soon(delay, durable=run.status != "running")

    def save_task_state(
        self, key: str, task_state: TaskState | None, next_at: Instant | None
    ) -> None:
        self._task_states[key] = (task_state, next_at)
        self._soon(AFTER_TICK)

    def define(self, task: Task, now: Instant) -> str:
        entries = self._batch.history
        entries.versions += [earlier] if (earlier := entries.tasks.get(task.key)) else []
        entries.tasks[task.key] = task
        entries.gone.discard(task.key)
        self._soon(0)
        return digest(task)

    def undefine(self, key: str) -> None:
        self._batch.history.gone.add(key)
        self._soon(0)

    def pause(self, key: str, pause: Pause | None) -> None:
        taken = None if pause is None else encode_pause(pause)
        self._batch.ledger["pauses", key] = self._batch.history.pauses[key] = taken
        self._soon(0, durable=True)

    def lock(self, name: str, holder: Run | None, now: Instant) -> None:
        self._batch.history.locks[name] = (holder.task, holder.id, now) if holder else None
        self._soon()

    def problems(self, problems: Sequence[Problem]) -> None:
        self._batch.history.problems = problems
        self._soon(0)

    def record(self, run: Run, records: Sequence[Message], done: Callable[[], None]) -> None:
        self._keys |= {(run.task, item["key"]): item for item in records if "key" in item}
        self._batch.history.records.append((run.id, run.task, records))
        self._batch.history.done.append(done)
        self._soon()

    def read_key(self, task: str, key: str, done: Callable[[str | None], None]) -> None:
        if item := self._keys.get((task, key)):
            done(item["value"])
        else:
            self.history.read_key(task, key, lambda value: self._post(done, value))

    async def settled(self, seconds: float = 3) -> None:
        """Wait until the history has all that came before, unless it cannot be written."""
        written = asyncio.Event()
        self._batch.history.done.append(written.set)
        self._soon(0)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(written.wait(), 0.2 if self.health_errors else seconds)

    async def close(self) -> None:
        await self.settled(20)
        self._flush()  # what the history now has, the ledger can forget
        self._batches.put(None)
        self._thread.join(20)
        self.history.close(20)

    def _alone(self, run: Run) -> bool:
        awaited = run.trigger in MANUAL_CAUSES  # someone may be waiting for it
        return len(self._runs) == 1 and (awaited or self._loop.time() - self._flushed_at > RESTED)

    def _soon(self, delay: float = GATHER, *, durable: bool = False) -> None:
        self._batch.durable |= durable
        when = self._loop.time() + delay
        if self._timer is None or when < self._timer.when() - 0.002:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._batch, self._timer = self._batch, Batch(), None
        ledger, entries = batch.ledger, batch.history
        entries.now = clock.now()
        for run, has_row in self._runs.values():
            ledger["runs", run.id] = encode_ledger_run(run)
            if run.id > self._last_id:
                ledger["facts", "last_id"] = self._last_id = run.id
            if has_row:
                entries.runs[run.id] = encode_run(run)
                self._unwritten[run.id] = self._unwritten.get(run.id, 0) + 1
        for key, (task_state, next_at) in self._task_states.items():
            ledger["standings", key] = None if task_state is None else encode_task_state(task_state)
            if task_state:
                entries.task_states[key] = (
                    next_at,
                    task_state.failures,
                    task_state.last_success_at,
                )
        self._runs, self._task_states, self._flushed_at = {}, {}, self._loop.time()
        self._batches.put(batch)

    def _serve(self) -> None:
        owed: Changes = {}  # what a failure has left unwritten
        complaint = None
        while (batch := self._batches.get()) is not None:
            owed |= batch.ledger
            error = None
            try:
                if owed:
                    self._ledger.write(owed, durable=batch.durable)
                owed = {}
            except sqlite3.Error as failure:
                error = f"the ledger cannot be written, so no job can start: {failure}"
            if error != complaint:
                self._post(self._health_error, "ledger", complaint := error)
            if batch.done:
                self._post(_call_each, batch.done, error)
            if batch.history != HistoryBatch(now=batch.history.now):
                self.history.add(batch.history)
            del batch  # or a large one would stay until the next
        self._ledger.close()

    def _written(self, batches: list[HistoryBatch]) -> None:
        for entries in batches:
            for run_id, run in entries.runs.items():
                if left := self._unwritten.pop(run_id) - 1:
                    self._unwritten[run_id] = left
                elif run["status"] not in ("pending", "running"):
                    self._batch.ledger["runs", run_id] = None
                    self._soon(LONGEST_GATHER / 2)
            for _, task, items in entries.records if self._keys else ():
                for item in items:
                    if "key" in item and self._keys.get((task, item["key"])) is item:
                        del self._keys[task, item["key"]]
            _call_each(entries.done)

    def _health_error(self, part: str, text: str | None) -> None:
        self.health_errors.pop(part, None)
        self.health_errors |= {part: text} if text else {}
        self.on_health_error()


def _call_each(callbacks: Sequence[Callable[..., None]], *arguments: Any) -> None:
    for callback in callbacks:
        callback(*arguments)
