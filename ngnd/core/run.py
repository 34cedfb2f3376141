"""A run, which is one attempt at a fire, and what is remembered of a task between runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ngnd.core.timing import Instant

Status = Literal["pending", "running", "success", "failure", "skipped"]
Reason = Literal["exit", "status", "throw", "timeout", "unknown", "oom", "killed", "spawn", "lost"]
RunCause = Literal["schedule", "catch_up", "manual", "after", "reboot", "once", "live"]

MANUAL_CAUSES = ("manual", "once", "live")

STILL_RUNNING = "previous run still in progress"
CIRCUIT_OPEN = "circuit open after repeated failures"
PAUSED = "paused"
MISSED = "missed"
CANCELLED = "called off"
BACKLOG = "too many fires are waiting"
UNCLAIMED = "could not be claimed"
ALL_TASKS = "*"  # the key of a pause that covers every task


def lock_held(name: str) -> str:
    return f'lock "{name}" is held'


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """How a run ended, as its executor saw it."""

    status: Status
    reason: Reason | None = None
    detail: str | None = None
    skip_reason: str | None = None
    started_at: Instant | None = None
    ended_at: Instant | None = None
    exit_code: int | None = None
    signal: int | None = None
    result: str | None = None  # JSON
    cpu_ms: int | None = None
    memory_peak: int | None = None
    retry: bool = True  # false if the job failed to load, or its should_retry said no
    raw: object = None  # for an embedding program: what a handler returned or raised
    tail: str = ""  # the last lines of output, masked, for alerts


@dataclass(slots=True)
class Run:
    """A row of `task_runs`. The engine changes it in place: copy what must not move."""

    id: int
    task: str
    scheduled_for: Instant
    trigger: RunCause = "schedule"
    attempt: int = 1
    retry_of: int | None = None
    status: Status = "pending"
    reason: Reason | None = None
    detail: str | None = None
    skip_reason: str | None = None
    fires: int = 1  # how many fires a skipped row stands for
    due_at: Instant = 0  # when it was meant to start: jitter and retry waits included
    started_at: Instant | None = None
    ended_at: Instant | None = None
    exit_code: int | None = None
    signal: int | None = None
    result: str | None = None
    unit: str | None = None
    executor: str | None = None
    cpu_ms: int | None = None
    memory_peak: int | None = None
    retried: bool = False  # another attempt follows, so this is not the fire's outcome
    version: str | None = None  # the digest of the task's version
    # For the ledger only, so that a later scheduler can adopt the run.
    address: str | None = None  # where its supervisor listens
    holds: tuple[str, ...] = ()  # its `exclusive` locks

    @property
    def over(self) -> bool:
        return self.status not in ("pending", "running")


@dataclass(slots=True)
class TaskState:
    """What the engine remembers of a task across restarts and retention."""

    cursor: Instant = 0  # every fire up to here is accounted for
    peak: Instant = 0  # the cursor before a wrong clock was corrected
    timing: str = ""  # what the cursor counts in; empty while the task is not scheduled
    boot: str = ""  # the boot in which an @reboot task was last seen
    failures: int = 0  # fires in a row
    held_back: int = 0  # fires that the breaker has skipped since the last failure
    last_success_at: Instant | None = None
    satisfied: tuple[str, ...] = ()  # the `after` keys that have succeeded
    paused_row: tuple[int, ...] = ()  # id, first fire and count of the row that paused fires share


@dataclass(frozen=True, slots=True)
class Pause:
    since: Instant
    until: Instant | None = None
    reason: str = ""
