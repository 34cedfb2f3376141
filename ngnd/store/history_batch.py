"""A batch of what the history is to learn, and the SQL that writes it."""

from __future__ import annotations

import sqlite3
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ngnd.core.problem import Problem
from ngnd.core.task import PythonTarget, Task
from ngnd.core.text import storable
from ngnd.core.timing import Instant
from ngnd.store.records import StoredPause, StoredRun

if TYPE_CHECKING:
    from ngnd.core.messages import Message

# The keys of a `StoredRun` that are columns of `task_runs`.
RUN_COLUMNS = (
    *("id", "task", "scheduled_for", "trigger", "attempt", "retry_of", "retried", "fires"),
    *("status", "reason", "detail", "skip_reason", "exit_code", "signal", "result"),
    *("due_at", "started_at", "ended_at", "unit", "executor", "cpu_ms", "memory_peak"),
)
CHANGING = [name for name in RUN_COLUMNS if name not in ("id", "task", "trigger", "attempt")]
# An outcome is never replaced, except that paused fires go on sharing their row.
SAVE_RUN = f"""
    INSERT INTO task_runs ({", ".join(RUN_COLUMNS)}, host, version_id)
    VALUES ({", ".join(f":{name}" for name in RUN_COLUMNS)}, :host,
            (SELECT id FROM task_versions WHERE task = :task AND digest = :version))
    ON CONFLICT (id) DO UPDATE SET
        {", ".join(f"{name} = excluded.{name}" for name in CHANGING)},
        version_id = excluded.version_id
    WHERE status IN ('pending', 'running') OR excluded.fires > fires
"""
SAVE_VERSION = """
    INSERT OR IGNORE INTO task_versions (task, digest, definition, code, created_at)
    VALUES (?, ?, ?, ?, ?)
"""
SAVE_TASK = """
    INSERT INTO tasks (key, enabled, description, schedule, timezone, source, file, line,
                       created_at, defined, version_id)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, 1,
            (SELECT id FROM task_versions WHERE task = ?1 AND digest = ?10))
    ON CONFLICT (key) DO UPDATE SET
        defined = 1, enabled = ?2, description = ?3, schedule = ?4, timezone = ?5, source = ?6,
        file = ?7, line = ?8, version_id = excluded.version_id
"""
# A less trusted source that takes over a key must not read what its last owner stored.
DISINHERIT = """
    DELETE FROM kvs WHERE task = ?1 AND EXISTS (SELECT 1 FROM tasks WHERE key = ?1 AND source != ?2)
"""
SAVE_STANDING = """
    UPDATE tasks SET next_at = ?2, failures_in_row = ?3, last_success_at = ?4 WHERE key = ?1
"""
SAVE_RECORD = {
    "log": """INSERT OR IGNORE INTO logs (task_run_id, seq, status, stream, value, created_at)
              VALUES (:run, :seq, :status, :stream, :value, :at)""",
    "timing": """INSERT OR IGNORE INTO timings (task_run_id, seq, label, started_at, duration_ms)
                 VALUES (:run, :seq, :label, :started_at, :duration_ms)""",
    "kv_set": "REPLACE INTO kvs VALUES (:task, :key, :value, :now)",
    "kv_delete": "DELETE FROM kvs WHERE task = :task AND key = :key",
}


def digest(task: Task) -> str:
    """Of what the history may show, so that it cannot be used to guess what it may not."""
    text = f"{task.shown}\0{_code(task)}".encode(errors="replace")
    return f"{zlib.crc32(text):08x}{zlib.adler32(text):08x}"  # hashlib would load all of OpenSSL


def _code(task: Task) -> str | None:
    return task.target.shown_code if isinstance(task.target, PythonTarget) else None


@dataclass(slots=True)
class HistoryBatch:
    now: Instant = 0
    tasks: dict[str, Task] = field(default_factory=dict)
    versions: list[Task] = field(default_factory=list)  # those replaced within this batch
    gone: set[str] = field(default_factory=set)
    task_states: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    runs: dict[int, StoredRun] = field(default_factory=dict)
    records: list[tuple[int, str, Sequence[Message]]] = field(default_factory=list)
    locks: dict[str, tuple[str, int, Instant] | None] = field(default_factory=dict)
    pauses: dict[str, StoredPause | None] = field(default_factory=dict)
    problems: Sequence[Problem] | None = None
    done: list[Callable[[], None]] = field(default_factory=list)

    @property
    def size(self) -> int:
        """Roughly, the bytes that its runs and records take."""
        texts = [run["result"] for run in self.runs.values()]
        texts += [record.get("value") for *_, records in self.records for record in records]
        return sum(len(text or "") + 400 for text in texts)

    def drop_output(self) -> None:
        note = {"stream": "ngn", "status": "warning"}
        note["value"] = "output left out: the history could not be written for too long"
        for index, (run_id, task, items) in enumerate(self.records):
            first = [item | note for item in items if item["op"] == "log"][:1]
            self.records[index] = (run_id, task, first + [i for i in items if i["op"] != "log"])

    def absorb(self, later: HistoryBatch) -> None:
        """Keep track of the present: tasks, standings, locks, pauses and problems."""
        self.now = later.now
        self.tasks |= later.tasks
        self.task_states |= later.task_states
        for key in later.gone:
            self.tasks.pop(key, None)
            self.task_states.pop(key, None)
        if later.locks or later.pauses:
            self.locks = {name: by for name, by in (self.locks | later.locks).items() if by}
            self.pauses = {key: p for key, p in (self.pauses | later.pauses).items() if p}
        self.problems = self.problems if later.problems is None else later.problems

    def write(self, db: sqlite3.Connection, host: str) -> None:
        self._write_tasks(db)
        db.executemany(SAVE_RUN, (_storable_run(run, host) for run in self.runs.values()))
        for run_id, task, items in self.records:
            about = {"run": run_id, "task": task, "now": self.now}
            for item in items:
                kind = "kv_delete" if item.get("value", "") is None else item["op"]
                db.execute(SAVE_RECORD[kind], item | about)
        for name, holder in self.locks.items():
            db.execute("DELETE FROM locks WHERE name = ?", (name,))
            if holder:
                db.execute("INSERT INTO locks VALUES (?, ?, ?, ?)", (name, *holder))
        for key, pause in self.pauses.items():
            db.execute("DELETE FROM pauses WHERE task = ?", (key,))
            if pause:
                values = {**pause, "key": key}
                db.execute("INSERT INTO pauses VALUES (:key, :since, :until, :reason)", values)
        if self.problems is not None:
            db.execute("DELETE FROM problems")
            rows = (_problem_row(problem) for problem in self.problems)
            db.executemany("INSERT INTO problems VALUES (?, ?, ?, ?, ?)", rows)

    def _write_tasks(self, db: sqlite3.Connection) -> None:
        if tasks := [(task, digest(task)) for task in (*self.versions, *self.tasks.values())]:
            untrusted = (task for task, _ in tasks if not task.origin.trusted)
            db.executemany(DISINHERIT, ((task.key, task.origin.source) for task in untrusted))
            db.executemany(SAVE_VERSION, (_version_row(*each, self.now) for each in tasks))
            db.executemany(SAVE_TASK, (_task_row(*each, self.now) for each in tasks))
        for key in self.gone:
            db.execute("UPDATE tasks SET defined = 0, next_at = NULL WHERE key = ?", (key,))
        db.executemany(SAVE_STANDING, ((key, *rest) for key, rest in self.task_states.items()))


def _version_row(task: Task, version: str, now: Instant) -> tuple[object, ...]:
    return task.key, version, _storable(task.shown), _code(task), now


def _task_row(task: Task, version: str, now: Instant) -> tuple[object, ...]:
    origin = task.origin
    shown = (task.enabled, task.description, task.timing.label, task.timezone)
    return task.key, *shown, origin.source, _storable(origin.file), origin.line, now, version


def _problem_row(problem: Problem) -> list[object]:
    values = (problem.file, problem.line, problem.field, problem.message, problem.key)
    return [_storable(value) for value in values]


def _storable_run(run: StoredRun, host: str) -> dict[str, object]:
    return {
        **run,
        "detail": _storable(run["detail"]),
        "skip_reason": _storable(run["skip_reason"]),
        "result": _storable(run["result"]),
        "host": host,
    }


def _storable(value: Any) -> Any:
    return storable(value) if isinstance(value, str) else value
