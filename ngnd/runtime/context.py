"""`ctx`, which a task and each of its hooks are given."""

from __future__ import annotations

import os
import re
import sys
import time
from _thread import allocate_lock

from ngnd.core.messages import MAX_NAME_CHARS, MAX_VALUE_CHARS
from ngnd.runtime.results import trace
from ngnd.runtime.run_info import LEASE, LOCK_TTL, RunInfo, duration_ms, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

    from ngnd.core.messages import JobContext
    from ngnd.runtime.database import Database, TaskDatabase
    from ngnd.runtime.locks import Lock
    from ngnd.runtime.queue.queue import Queue
    from ngnd.runtime.run_info import Duration
    from ngnd.runtime.supervisor_client import SupervisorClient

# As for the % operator, but with no space flag: "100% done" has no placeholder.
_PLACEHOLDER = r"%(\([^)]*\))?[#0+-]*\d*(\.\d+)?[diouxXeEfFgGcrsa%]"


def _log_line(values: tuple[object, ...]) -> str:
    """As `logging` formats them if the first has placeholders for the rest, or else joined."""
    template, arguments = values[0] if values else None, values[1:]
    if isinstance(template, str) and arguments and "%" in template:
        is_by_name = "%(" in template and len(arguments) == 1
        if "%" not in re.sub(_PLACEHOLDER, "", template):
            try:
                return template % (arguments[0] if is_by_name else arguments)
            except (TypeError, ValueError, LookupError, OverflowError):
                pass
    return " ".join(map(str, values))


def _checked_text(value: object, what: str, limit: int = MAX_NAME_CHARS) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"{what} must be a string, not {type(value).__name__}; use str or json.dumps"
        )
    if len(value) > limit:
        raise ValueError(f"{what} has {len(value)} characters, and the limit is {limit}")
    value.encode()  # refuses a lone surrogate, which could not be stored as it is
    return value


class TaskLog:
    """Lines for the run's log. Several values are formatted as by `logging`, or by `print`."""

    def __init__(self, supervisor: SupervisorClient) -> None:
        self._supervisor = supervisor

    def info(self, *values: object) -> None:
        self._write("info", values)

    def warning(self, *values: object) -> None:
        self._write("warning", values)

    def error(self, *values: object) -> None:
        self._write("error", values)

    def exception(self, *values: object) -> None:
        """An error, followed by the traceback of the exception that is being handled."""
        error = sys.exc_info()[1]
        self.error(f"{_log_line(values)}\n{trace(error) if error else ''}".strip("\n"))

    def _write(self, status: str, values: tuple[object, ...]) -> None:
        self._supervisor.log(status, _log_line(values))


class Stopwatch:
    """Call it, or leave its `with` block, to record the time since it was started."""

    def __init__(self, supervisor: SupervisorClient, label: str) -> None:
        self._supervisor = supervisor
        self._record = {"op": "timing", "label": label, "started_at": now()}
        self._elapsed_ms: float | None = None
        self._start = time.perf_counter()

    def __call__(self) -> float:
        """Returns the milliseconds measured. Only the first call records them."""
        if self._elapsed_ms is None:
            self._elapsed_ms = round((time.perf_counter() - self._start) * 1000, 3)
            self._supervisor.send({**self._record, "duration_ms": self._elapsed_ms})
        return self._elapsed_ms

    def __enter__(self) -> Stopwatch:
        return self

    def __exit__(self, *_: object) -> None:
        self()


class Timings:
    """`ctx.timing`: measures named parts of a run, for its history."""

    def __init__(self, supervisor: SupervisorClient) -> None:
        self._supervisor = supervisor

    def start(self, label: str) -> Stopwatch:
        return Stopwatch(self._supervisor, _checked_text(label, "a timing's label"))


class KeyValueStore:
    """`ctx.kv`: strings that the task keeps between runs."""

    def __init__(self, supervisor: SupervisorClient) -> None:
        self._supervisor = supervisor

    def get(self, key: str, default: str | None = None) -> str | None:
        request = self._supervisor.ask({"op": "kv_get", "key": _checked_text(key, "a key")})
        value: str | None = self._supervisor.answer(request)
        return default if value is None else value

    def set(self, key: str, value: str) -> None:
        self._store(key, _checked_text(value, "a value", MAX_VALUE_CHARS))

    def delete(self, key: str) -> None:
        self._store(key, None)

    def _store(self, key: str, value: str | None) -> None:
        _checked_text(key, "a key")
        for name, secret in self._supervisor.secrets.items():
            if secret and (secret in key or secret in (value or "")):
                raise ValueError(f"ctx.kv is part of the history, so it may not hold {name}")
        supervisor = self._supervisor
        # The coordinator may refuse it, so the job waits to know. A forked child cannot wait.
        if supervisor.is_shared and not supervisor.forked:
            supervisor.answer(supervisor.ask({"op": "kv_put", "key": key, "value": value}))
        else:
            supervisor.send({"op": "kv_set", "key": key, "value": value})


class TaskMeta:
    """`ctx.meta`: facts about the task, and about why this run was started."""

    def __init__(self, context: JobContext) -> None:
        self.key: str = context["task"]
        self.description: str = context["description"]
        self.file: str = context["target"]["path"]
        self.data_folder: str = context["data_folder"]
        self.attempt: int = context["attempt"]
        self.trigger: str = context["trigger"]


class TaskContext:
    """What a task can use: see ngn-tasks(7)."""

    _of_this_run: TaskContext | None = None  # in a task file's process, for `open_queue`

    def __init__(self, context: JobContext, supervisor: SupervisorClient) -> None:
        self.log: TaskLog = TaskLog(supervisor)
        self.timing: Timings = Timings(supervisor)
        self.kv: KeyValueStore = KeyValueStore(supervisor)
        self.env: MutableMapping[str, str] = os.environ
        self.params: Mapping[str, str] = context.get("params", {})
        self.meta: TaskMeta = TaskMeta(context)
        self.run: RunInfo = RunInfo(context)
        self._supervisor = supervisor
        self._database_name = context["database"]
        # A supervisor of release 0.1 would end the run at a message that it does not know.
        self._report_queue = supervisor.send if context.get("reports_queues") else None
        self._sqlite: TaskDatabase | None = None
        self._open_lock = allocate_lock()

    @property
    def sqlite(self) -> TaskDatabase:
        """The task's own database. Its file is made on first use."""
        if self._sqlite is None:
            from ngnd.runtime.database import TaskDatabase

            with self._open_lock:
                self._sqlite = self._sqlite or TaskDatabase(
                    self.meta.data_folder, self._database_name
                )
        return self._sqlite

    def lock(self, name: str, wait: bool | Duration = True, ttl: Duration = LOCK_TTL) -> Lock:
        """A named lock, for `with` or `async with`. Entering it may raise LockBusyError."""
        from ngnd.runtime.locks import Lock

        if not _checked_text(name, "a lock's name"):
            raise ValueError("a lock's name is empty")
        duration_ms(ttl, "ttl")  # only checked: a dead holder's lock is freed at once
        wait_ms = None if wait is True else duration_ms(wait or 0, "wait")
        return Lock(self._supervisor, self.run, name, wait_ms)

    def queue(
        self,
        name: str,
        db: Database | None = None,
        max_attempts: int | None = None,
        backoff: Duration | Mapping[str, Duration] = "next-tick",
        lease: Duration = LEASE,
    ) -> Queue:
        """A queue of jobs in `db`, or else in the task's own database: see ngn-queues(7)."""
        from ngnd.runtime.queue.queue import Queue

        return Queue(
            self.sqlite if db is None else db,
            _checked_text(name, "a queue's name"),
            self.run,
            self._supervisor.log,
            max_attempts=max_attempts,
            backoff=backoff,
            lease=lease,
            report=self._report_queue,
        )

    def _roll_back_open_transactions(self) -> list[str]:
        """Returns the files that had one."""
        return [] if self._sqlite is None else self._sqlite._roll_back_all()

    def _flush(self) -> None:
        if self._sqlite is not None:
            self._sqlite._flush_all()
