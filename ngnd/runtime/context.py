"""`ctx`, which a task and each of its hooks are given."""

from __future__ import annotations

import os
import time
from _thread import allocate_lock

from ngnd.core.messages import MAX_NAME, MAX_VALUE
from ngnd.runtime.slot import LEASE, LOCK_TTL, RunInfo, millis, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

    from ngnd.core.messages import JobContext
    from ngnd.runtime.channel import Channel
    from ngnd.runtime.database import Database, TaskDatabase
    from ngnd.runtime.locks import Lock
    from ngnd.runtime.queue.queue import Queue
    from ngnd.runtime.slot import Duration


def _text(value: object, what: str, limit: int = MAX_NAME) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"{what} must be a string, not {type(value).__name__}; use str or json.dumps"
        )
    if len(value) > limit:
        raise ValueError(f"{what} has {len(value)} characters, and the limit is {limit}")
    value.encode()  # refuses a lone surrogate, which could not be stored as it is
    return value


class Log:
    """Lines for the run's log. Several values are joined by spaces, as by `print`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def info(self, *values: object) -> None:
        self._write("info", values)

    def warning(self, *values: object) -> None:
        self._write("warning", values)

    def error(self, *values: object) -> None:
        self._write("error", values)

    def _write(self, status: str, values: tuple[object, ...]) -> None:
        self._channel.log(status, " ".join(map(str, values)))


class Stopwatch:
    """Call it, or leave its `with` block, to record the time since it was started."""

    def __init__(self, channel: Channel, label: str) -> None:
        self._channel = channel
        self._record = {"op": "timing", "label": label, "started_at": now()}
        self._elapsed: float | None = None
        self._start = time.perf_counter()

    def __call__(self) -> float:
        """Returns the milliseconds measured. Only the first call records them."""
        if self._elapsed is None:
            self._elapsed = round((time.perf_counter() - self._start) * 1000, 3)
            self._channel.send({**self._record, "duration_ms": self._elapsed})
        return self._elapsed

    def __enter__(self) -> Stopwatch:
        return self

    def __exit__(self, *_: object) -> None:
        self()


class Timings:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def start(self, label: str) -> Stopwatch:
        return Stopwatch(self._channel, _text(label, "a timing's label"))


class KeyValues:
    """Strings that the task keeps between runs."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def get(self, key: str, default: str | None = None) -> str | None:
        request = self._channel.ask({"op": "kv_get", "key": _text(key, "a key")})
        value: str | None = self._channel.answer(request)
        return default if value is None else value

    def set(self, key: str, value: str) -> None:
        self._store(key, _text(value, "a value", MAX_VALUE))

    def delete(self, key: str) -> None:
        self._store(key, None)

    def _store(self, key: str, value: str | None) -> None:
        _text(key, "a key")
        for name, secret in self._channel.secrets.items():
            if secret and (secret in key or secret in (value or "")):
                raise ValueError(f"ctx.kv is part of the history, so it may not hold {name}")
        self._channel.send({"op": "kv_set", "key": key, "value": value})


class Meta:
    def __init__(self, brief: JobContext) -> None:
        self.key: str = brief["task"]
        self.description: str = brief["description"]
        self.file: str = brief["target"]["path"]
        self.data_folder: str = brief["data_folder"]
        self.attempt: int = brief["attempt"]
        self.trigger: str = brief["trigger"]


class TaskContext:
    """What a task can use: see ngn-tasks(7)."""

    def __init__(self, brief: JobContext, channel: Channel) -> None:
        self.log: Log = Log(channel)
        self.timing: Timings = Timings(channel)
        self.kv: KeyValues = KeyValues(channel)
        self.env: MutableMapping[str, str] = os.environ
        self.meta: Meta = Meta(brief)
        self.run: RunInfo = RunInfo(brief)
        self._channel = channel
        self._database = brief["database"]
        self._sqlite: TaskDatabase | None = None
        self._opening = allocate_lock()

    @property
    def sqlite(self) -> TaskDatabase:
        """The task's own database. Its file is made on first use."""
        if self._sqlite is None:
            from ngnd.runtime.database import TaskDatabase

            with self._opening:
                self._sqlite = self._sqlite or TaskDatabase(self.meta.data_folder, self._database)
        return self._sqlite

    def lock(self, name: str, wait: bool | Duration = True, ttl: Duration = LOCK_TTL) -> Lock:
        """A named lock, for `with` or `async with`. Entering it may raise LockBusyError."""
        from ngnd.runtime.locks import Lock

        if not _text(name, "a lock's name"):
            raise ValueError("a lock's name is empty")
        millis(ttl, "ttl")  # only checked: a dead holder's lock is freed at once
        patience = None if wait is True else millis(wait or 0, "wait")
        return Lock(self._channel, self.run, name, patience)

    def queue(
        self,
        name: str,
        db: Database | None = None,
        max_attempts: int = 3,
        backoff: Duration | Mapping[str, Duration] = "next-tick",
        lease: Duration = LEASE,
    ) -> Queue:
        """A queue of jobs in `db`, or else in the task's own database: see ngn-queues(7)."""
        from ngnd.runtime.queue.queue import Queue

        return Queue(
            self.sqlite if db is None else db,
            _text(name, "a queue's name"),
            self.run,
            self._channel.log,
            max_attempts=max_attempts,
            backoff=backoff,
            lease=lease,
        )

    def _finish(self) -> None:
        for path in self._sqlite._abandon_all() if self._sqlite else ():
            self.log.error(f"a transaction on {path} was never committed, so it was rolled back")

    def _flush(self) -> None:
        if self._sqlite is not None:
            self._sqlite._flush_all()
