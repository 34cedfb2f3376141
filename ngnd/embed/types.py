"""What an embedding program gives to a schedule, and what it gets back. Times are aware, in UTC."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal, Protocol

from ngnd.core.health import TaskHealth
from ngnd.core.problem import SOURCE_KEY
from ngnd.core.run import Outcome, Reason, Run, Status
from ngnd.core.task import ApiTarget, FileTarget, HandlerTarget, StepsTarget, Target, Task
from ngnd.core.timing import Instant

Duration = str | timedelta | Literal[0]  # text is such as "30s"
CascadePolicy = Literal["drain", "stop", "keep"]
TaskFailure = Reason

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class TaskDefinition:
    """What a parser may return in place of a dict. `options` takes any other field of ngn.d(5)."""

    key: str
    expression: str | None = None
    target: Mapping[str, Any] | None = field(default=None, repr=False)  # it may hold a password
    timezone: str | None = None
    enabled: bool | None = None
    retry: int | Mapping[str, Any] | None = None
    timeout: Duration | int | None = None  # as in a row, a number is milliseconds
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class TaskEvent:
    """The outcome of one attempt, or an error that belongs to no run."""

    key: str
    scheduled_for: datetime
    started_at: datetime
    duration_ms: int
    attempt: int  # 1 for the first try
    ok: bool
    reason: TaskFailure | None = None
    detail: str | None = None
    raw: Any = None  # what a handler returned or raised, a response's body, or a program's stdout


@dataclass(frozen=True, slots=True)
class TaskRun:
    """One run, as `runs()` returns it. ngn-history(5) describes the columns of these names."""

    id: int | None  # each worker numbers its own; None for a fire that no worker claimed
    task: str
    status: Status
    trigger: str
    attempt: int
    scheduled_for: datetime
    started_at: datetime | None
    ended_at: datetime | None
    reason: TaskFailure | None
    detail: str | None
    skip_reason: str | None


@dataclass(frozen=True, slots=True)
class TaskStatus:
    """One task in a `ScheduleStatus`."""

    key: str
    enabled: bool
    expression: str
    timezone: str
    next_at: datetime | None
    running: bool
    last_run_at: datetime | None
    last_ok: bool | None
    runs: int  # fires that have ended since start(), however many attempts each took
    failures: int
    skips: int
    state: TaskHealth = "ok"
    faults: tuple[str, ...] = ()  # the kind of each fault, of which `state` shows only one


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    """A snapshot of a schedule and its tasks, as `status()` returns it."""

    running: bool
    last_sync_at: datetime | None = None
    last_sync_ok: bool | None = None
    tasks: list[TaskStatus] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # with the source, entries or coordinator
    ok: bool = False  # whether `ngn status` would exit 0


class Source(Protocol):
    """Where a schedule's entries come from."""

    @property
    def read(self) -> Callable[..., Sequence[Any] | Awaitable[Sequence[Any]]]:
        """`read()` or `read(context)` gives every entry."""


class Parser(Protocol):
    """Turns each of a source's entries into task definitions."""

    def parse(self, entry: Any, /) -> object:
        """A dict or a TaskDefinition, or a list of them."""


class Coordinator(Protocol):
    """Decides which of several instances of a schedule runs each fire."""

    def claim(self, key: str, scheduled_for: datetime, /) -> bool | Awaitable[bool]:
        """True for exactly one of the instances that ask."""

    def release(self, key: str, scheduled_for: datetime, event: TaskEvent, /) -> object: ...


ErrorHandler = Callable[[TaskEvent, TaskDefinition], object]
NotFoundHandler = Callable[[str, TaskDefinition], object]


def to_datetime(at: Instant) -> datetime:
    return _EPOCH + timedelta(milliseconds=at)


def times_as_text(value: object) -> object:
    """A value with each date, time and timedelta in it spelled as a definition does."""
    if type(value) is dict:
        return {name: times_as_text(item) for name, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(times_as_text(item) for item in value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    return value


def event_of(run: Run, outcome: Outcome) -> TaskEvent:
    ended, ok = run.ended_at or 0, run.status == "success"
    started = run.started_at or ended
    return TaskEvent(
        key=run.task,
        scheduled_for=to_datetime(run.scheduled_for),
        started_at=to_datetime(started),
        duration_ms=max(0, ended - started),
        attempt=run.attempt,
        ok=ok,
        reason=None if ok else run.reason or "unknown",
        detail=run.detail or run.skip_reason,
        raw=outcome.raw,
    )


def run_of_row(row: Mapping[str, Any]) -> TaskRun:
    values = {name: row[name] for name in TaskRun.__dataclass_fields__}
    for name in ("scheduled_for", "started_at", "ended_at"):
        if values[name] is not None:
            values[name] = to_datetime(values[name])
    return TaskRun(**values)


def error_event(key: str | None, now: Instant, detail: str, raw: object = None) -> TaskEvent:
    """The event for an error of the source, an entry or the coordinator."""
    reason: Reason = "throw" if isinstance(raw, BaseException) else "unknown"
    return TaskEvent(
        key=key or SOURCE_KEY,
        scheduled_for=to_datetime(now),
        started_at=to_datetime(now),
        duration_ms=0,
        attempt=1,
        ok=False,
        reason=reason,
        detail=detail,
        raw=raw,
    )


def definition_of(task: Task) -> TaskDefinition:
    return TaskDefinition(
        key=task.key,
        expression=task.timing.label,
        target=_target_fields(task.target),
        timezone=task.timezone,
        enabled=task.enabled,
        retry=task.retry.attempts - 1,
        timeout=task.timeout,
    )


def _target_fields(target: Target) -> dict[str, Any]:
    match target:
        case HandlerTarget(key, args):
            return {"type": "handler", "key": key, **({"args": json.loads(args)} if args else {})}
        case ApiTarget(url, method, headers, body):
            request = {"url": url, "method": method, "headers": dict(headers), "body": body}
            return {"type": "api", **request}
        case FileTarget(argv):
            return {"type": "file", "path": argv[0], "args": list(argv[1:])}
        case StepsTarget(steps):
            return {"type": "steps", "names": [step.name for step in steps]}
        case _:
            return {"type": "file", "path": target.path, "args": []}
