"""A batch of changes to the history, and the SQL that writes it."""

from __future__ import annotations

import json
import sqlite3
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ngnd.core import policy
from ngnd.core.audit import AuditEvent
from ngnd.core.faults import Fault, encode_fault
from ngnd.core.json_text import compact_json
from ngnd.core.problem import Problem
from ngnd.core.task import Task
from ngnd.core.text import storable
from ngnd.core.timing import Instant
from ngnd.store import audit_rows
from ngnd.store.grant_rows import save_grants
from ngnd.store.keys import KeyName, KeyWrite
from ngnd.store.log_rows import save_log_record
from ngnd.store.records import StoredPause, StoredRun, StoredTaskState, without_nulls
from ngnd.store.step_rows import close_lost_steps, save_step
from ngnd.store.versions import TaskVersion, save_version

if TYPE_CHECKING:
    from ngnd.core.messages import Message

# The keys of a `StoredRun` that are columns of `task_runs`.
_RUN_COLUMNS = (
    *("id", "task", "scheduled_for", "trigger", "attempt", "retry_of", "retried", "fires"),
    *("status", "reason", "detail", "skip_reason", "exit_code", "signal", "result"),
    *("due_at", "started_at", "ended_at", "unit", "executor", "cpu_ms", "memory_peak"),
    *("for_time", "params", "side_run", "upstream_runs", "file"),
)
_FIXED_COLUMNS = ("id", "task", "attempt", "for_time", "side_run", "upstream_runs")
_UPDATED_COLUMNS = [name for name in _RUN_COLUMNS if name not in _FIXED_COLUMNS]
# An outcome is never replaced, except that paused fires keep adding to the row that they share.
_SAVE_RUN = f"""
    INSERT INTO task_runs ({", ".join(_RUN_COLUMNS)}, host, version_id)
    VALUES ({", ".join(f":{name}" for name in _RUN_COLUMNS)}, :host,
            (SELECT max(id) FROM task_versions WHERE task = :task AND digest = :version))
    ON CONFLICT (id) DO UPDATE SET
        {", ".join(f"{name} = excluded.{name}" for name in _UPDATED_COLUMNS)},
        version_id = CASE status WHEN 'running' THEN coalesce(version_id, excluded.version_id)
            ELSE coalesce(excluded.version_id, version_id) END
    WHERE status IN ('pending', 'running') OR excluded.fires > fires
"""
_SAVE_FOLLOWER = "INSERT OR IGNORE INTO run_followers SELECT value, ?1 FROM json_each(?2)"
_SAVE_TASK = """
    INSERT INTO tasks (key, enabled, description, schedule, timezone, source, file, line,
                       created_at, grace_ms, schedule_words, blackout, each_host, defined,
                       version_id)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?11, ?12, ?13, ?14, 1, ?10)
    ON CONFLICT (key) DO UPDATE SET
        defined = 1, enabled = ?2, description = ?3, schedule = ?4, timezone = ?5, source = ?6,
        file = ?7, line = ?8, grace_ms = ?11, schedule_words = ?12, blackout = ?13,
        each_host = ?14, version_id = excluded.version_id
"""
_MARK_ONE_OFF = "INSERT OR IGNORE INTO _one_offs VALUES (?)"
_UNMARK_ONE_OFFS = "DELETE FROM _one_offs WHERE task IN (SELECT value FROM json_each(?))"
# A less trusted source that takes over a key must not read what its last owner stored.
_DELETE_KEYS_OF_OTHER_SOURCE = """
    DELETE FROM kvs WHERE task = ?1 AND EXISTS (SELECT 1 FROM tasks WHERE key = ?1 AND source != ?2)
"""
_SAVE_TASK_STATE = """
    UPDATE tasks SET next_at = ?2, failures_in_row = ?3, last_success_at = ?4, faults = ?5,
        fault_at = ?6, _state = ?7
    WHERE key = ?1
"""
_SAVE_TIMING = """
    INSERT OR IGNORE INTO timings (task_run_id, seq, label, started_at, duration_ms)
    VALUES (:run, :seq, :label, :started_at, :duration_ms)
"""
_SAVE_LOCK = "REPLACE INTO locks (name, task, task_run_id, acquired_at) VALUES (?, ?, ?, ?)"
_SAVE_PAUSE = """
    REPLACE INTO pauses (task, since, until, reason) VALUES (:task, :since, :until, :reason)
"""
_SAVE_PROBLEM = "INSERT INTO problems (file, line, field, message, key) VALUES (?, ?, ?, ?, ?)"

_OVERHEAD_BYTES = 500  # the memory that a record takes besides its text
_RUN_BYTES = 1200


class TaskStateRow(NamedTuple):
    """The part of a task's state that the `tasks` table shows."""

    next_at: Instant | None
    failures_in_row: int
    last_success_at: Instant | None
    faults: Sequence[Fault]
    whole: StoredTaskState  # for rebuilding a lost ledger


class LockRow(NamedTuple):
    """The run that holds a lock."""

    task: str
    run_id: int
    acquired_at: Instant


class RunRecords(NamedTuple):
    """Log lines and timings from one run."""

    run_id: int
    task: str
    records: Sequence[Message]


@dataclass(slots=True)
class HistoryBatch:
    """Changes that reach the history together. In `locks` and `pauses`, None deletes the row."""

    now: Instant = 0
    tasks: dict[str, TaskVersion] = field(default_factory=dict)
    replaced_tasks: list[TaskVersion] = field(default_factory=list)  # replaced within this batch
    removed_keys: set[str] = field(default_factory=set)
    task_states: dict[str, TaskStateRow] = field(default_factory=dict)
    runs: dict[int, StoredRun] = field(default_factory=dict)
    records: list[RunRecords] = field(default_factory=list)
    keys: dict[KeyName, KeyWrite] = field(default_factory=dict)
    locks: dict[str, LockRow | None] = field(default_factory=dict)
    pauses: dict[str, StoredPause | None] = field(default_factory=dict)
    problems: Sequence[Problem] | None = None  # None if unchanged
    events: list[AuditEvent] = field(default_factory=list)  # of requests
    completes_start: bool = False  # each task that this scheduler started with is now defined
    # What `write` found to have changed in the definitions.
    definition_events: list[AuditEvent] = field(default_factory=list, compare=False)
    callbacks: list[Callable[[], None]] = field(default_factory=list)  # for when it is written
    # For when it is in the ledger, but the history cannot take it for now.
    delay_callbacks: list[Callable[[], None]] = field(default_factory=list)
    is_in_ledger: bool = field(default=False, compare=False)

    def is_empty(self) -> bool:
        return self == HistoryBatch(now=self.now)

    def size_bytes(self) -> int:
        """An estimate of the memory that its runs and records take."""
        texts = [run["result"] for run in self.runs.values()]
        texts += [
            record.get("styled", "") + record.get("value", "")
            for group in self.records
            for record in group.records
        ]
        texts += [write.value for write in self.keys.values()]
        texts += [event.detail for event in self.events]
        text_bytes = sum(sys.getsizeof(text) + _OVERHEAD_BYTES for text in texts)
        return text_bytes + _RUN_BYTES * len(self.runs)

    def update_current_state(self, later: HistoryBatch) -> None:
        """Apply a later batch's tasks, task states, locks, pauses and problems, but no runs."""
        self.now = later.now
        self.tasks |= later.tasks
        self.task_states |= later.task_states
        for key in later.removed_keys:
            self.tasks.pop(key, None)
            self.task_states.pop(key, None)
        if later.locks:
            self.locks = {name: row for name, row in (self.locks | later.locks).items() if row}
        if later.pauses:
            self.pauses = {key: row for key, row in (self.pauses | later.pauses).items() if row}
        if later.problems is not None:
            self.problems = later.problems

    def write(self, db: sqlite3.Connection, host: str, version_key: bytes) -> None:
        """Execute the changes, within the caller's transaction."""
        self._write_tasks(db, version_key)
        db.executemany(_SAVE_RUN, (_run_row(run, host) for run in self.runs.values()))
        if followers := [run for run in self.runs.values() if run["upstream_runs"]]:
            db.executemany(_SAVE_FOLLOWER, ((run["id"], run["upstream_runs"]) for run in followers))
        self._write_records(db)
        close_lost_steps(db, [run["id"] for run in self.runs.values() if run["reason"] == "lost"])
        self._write_keys(db)
        for name, holder in self.locks.items():
            if holder:
                db.execute(_SAVE_LOCK, (name, *holder))
            else:
                db.execute("DELETE FROM locks WHERE name = ?", (name,))
        for key, pause in self.pauses.items():
            if pause:
                db.execute(_SAVE_PAUSE, {**pause, "task": key})
            else:
                db.execute("DELETE FROM pauses WHERE task = ?", (key,))
        if self.problems is not None:
            db.execute("DELETE FROM problems")
            db.executemany(_SAVE_PROBLEM, map(_problem_row, self.problems))
        self._write_events(db)

    def _write_events(self, db: sqlite3.Connection) -> None:
        found = audit_rows.note_definitions(db, self.tasks, self.now) if self.tasks else []
        if self.completes_start or self.removed_keys:
            keys = None if self.completes_start else self.removed_keys
            found += audit_rows.note_removals(db, keys, self.now)
        if self.problems is not None:
            found += audit_rows.note_rejections(db, self.problems, self.now)
        self.definition_events = found
        if found or self.events:
            audit_rows.save_events(db, [*found, *self.events])

    def _write_tasks(self, db: sqlite3.Connection, version_key: bytes) -> None:
        if versions := [*self.replaced_tasks, *self.tasks.values()]:
            tasks = [version.task for version in versions]
            confined = [(task.key, task.origin.source) for task in tasks if not task.origin.trusted]
            db.executemany(_DELETE_KEYS_OF_OTHER_SOURCE, confined)
            save_grants(db, tasks)
            # In the order of the indexes, so that a large batch does not read their pages again.
            for version in sorted(versions, key=lambda version: version.task.key):
                version_id = save_version(db, version, version_key, self.now)
                db.execute(_SAVE_TASK, _task_row(version.task, version_id, self.now))
            db.execute(_UNMARK_ONE_OFFS, [json.dumps(list(self.tasks))])
            one_offs = (key for key, (task, _) in self.tasks.items() if task.timing.one_off_times)
            db.executemany(_MARK_ONE_OFF, zip(one_offs))
        for key in self.removed_keys:
            db.execute("UPDATE tasks SET defined = 0, next_at = NULL WHERE key = ?", (key,))
        states = self.task_states
        db.executemany(_SAVE_TASK_STATE, (_state_row(key, states[key]) for key in sorted(states)))

    def _write_records(self, db: sqlite3.Connection) -> None:
        for run_id, _, records in self.records:
            for record in records:
                if record["op"] == "step":
                    save_step(db, run_id, record)
                elif record["op"] == "timing":
                    db.execute(_SAVE_TIMING, record | {"run": run_id})
                else:
                    save_log_record(db, run_id, record)

    def _write_keys(self, db: sqlite3.Connection) -> None:
        for name, (value, written_at, _) in self.keys.items():
            if value is None:
                db.execute("DELETE FROM kvs WHERE task = ? AND key = ?", name)
            else:
                db.execute("REPLACE INTO kvs VALUES (?, ?, ?, ?)", (*name, value, written_at))


def _task_row(task: Task, version_id: int, now: Instant) -> tuple[object, ...]:
    origin = task.origin
    shown = (task.enabled, task.description, task.timing.label, task.timezone)
    place = (origin.source, _storable(origin.file), origin.line)
    blackout = task.blackout.to_json() if task.blackout else None
    when = (policy.missed_after(task), task.schedule_words, blackout)
    return task.key, *shown, *place, now, version_id, *when, task.each_host


def _state_row(key: str, state: TaskStateRow) -> tuple[object, ...]:
    faults = fault_at = None
    if state.faults:
        faults = json.dumps([encode_fault(fault) for fault in state.faults])
        fault_at = min(fault.at for fault in state.faults)
    shown = (state.next_at, state.failures_in_row, state.last_success_at, faults, fault_at)
    return key, *shown, compact_json(without_nulls(state.whole))


def _problem_row(problem: Problem) -> list[object]:
    values = (problem.file, problem.line, problem.field, problem.message, problem.key)
    return [_storable(value) for value in values]


def _run_row(run: StoredRun, host: str) -> dict[str, object]:
    return {
        **run,
        "detail": _storable(run["detail"]),
        "skip_reason": _storable(run["skip_reason"]),
        "result": _storable(run["result"]),
        "file": _storable(run.get("file")),
        "host": host,
    }


def _storable(value: object) -> object:
    """SQLite refuses text with lone surrogates, which file names and job output can contain."""
    return storable(value) if isinstance(value, str) else value
