"""A run, which is one attempt at a fire, and what is remembered of a task between runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ngnd.core.backfill import Backfill
from ngnd.core.chains import Blocker, ChainLink, Round, SideChain, SideRound
from ngnd.core.faults import Fault
from ngnd.core.queues import QueueCount
from ngnd.core.timing import Instant
from ngnd.core.watch import FinishedFile, WatchedFile

Status = Literal["pending", "running", "success", "failure", "skipped"]
Reason = Literal["exit", "status", "throw", "timeout", "unknown", "oom", "killed", "spawn", "lost"]
RunCause = Literal[
    "schedule",
    "catch_up",
    "manual",
    "after",
    "reboot",
    "once",
    "live",
    "rerun",
    "backfill",
    "watch",
]

CLOCK_CAUSES = ("schedule", "catch_up")  # a fire's time has come, or has gone by
MANUAL_CAUSES = ("manual", "once", "live", "rerun", "backfill")
# These arise on one host, so no coordinator hears of them, even once their task is gone.
HOST_CAUSES = ("reboot", "watch", "live")

# Reasons for a skip, as the history shows them.
STILL_RUNNING = "previous run still in progress"
NOT_STARTED = "previous run has not started"
CIRCUIT_OPEN = "circuit open after repeated failures"
PAUSED = "paused"
MISSED = "missed"
CANCELLED = "called off"
BACKLOG = "too many fires are waiting"
UNCLAIMED = "could not be claimed"
NO_HOST = "no live host matches"
EXCEPTED = "excepted"
BAD_PARAMS = "invalid parameters"

ALL_TASKS = "*"  # the key of a pause that covers every task


def lock_held(name: str) -> str:
    return f'lock "{name}" is held'


@dataclass(frozen=True, slots=True)
class ResumePoint:
    """The step at which a run starts, with the outputs of the steps before it."""

    step: str
    outputs: tuple[tuple[str, str], ...] = ()
    digest: str | None = None  # of the steps with which an attempt failed here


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
    resume: ResumePoint | None = None  # where a retry could take over
    undone: str | None = None  # what a success has left undone, such as a hook that raised


@dataclass(frozen=True, slots=True)
class RunRequest:
    """Why a run was asked for, by whom, for what time and with what values.

    All attempts at a fire share one request. The ledger keeps it, so a retry under a new scheduler
    runs as it was asked for too.
    """

    cause: RunCause
    requester_uid: int | None = None  # None unless it was asked for on the control socket
    for_time: Instant | None = None  # None means the time of its fire
    # The caller's variables, in place of the scheduler's. They may be secret, so they are stored
    # in the ledger alone.
    env: Mapping[str, str] | None = field(default=None, repr=False)
    resume: ResumePoint | None = None  # None starts at the first step
    params: Mapping[str, str] | None = None  # those that were given or inherited
    # For an earlier time or with other parameters. It changes no state, breaker, alert or ping.
    is_side_run: bool = False
    alone: bool = False  # it starts no follower and sends no alert
    backfill_of: str | None = None  # the task whose backfill it is part of
    link: ChainLink | None = None  # set if it comes `after` other runs
    blocked_by: Blocker | None = None  # set if it is skipped for an upstream task
    file: WatchedFile | None = None  # the one that a `watch` found

    @property
    def is_quiet(self) -> bool:
        """Whether it sends no alert, and has no part in any follower's round."""
        return self.is_side_run or self.alone

    @property
    def gives_way(self) -> bool:
        """Whether it is other work than the task's own fires, which it must not displace."""
        return self.is_side_run or self.backfill_of is not None

    @property
    def by_hand(self) -> bool:
        """Whether a person asked for it, or for the run that it comes after."""
        return self.link.by_hand if self.link else self.cause in MANUAL_CAUSES


SCHEDULED_REQUEST = RunRequest("schedule")
MANUAL_REQUEST = RunRequest("manual")


@dataclass(slots=True)
class Run:
    """A row of `task_runs`. The engine changes it in place, so copy it to keep a snapshot."""

    id: int
    task: str
    scheduled_for: Instant
    request: RunRequest = SCHEDULED_REQUEST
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
    params: Mapping[str, str] | None = None  # the value of each, defaults included
    # For the ledger only, so that a later scheduler can adopt the run.
    address: str | None = None  # where its supervisor listens
    held_locks: tuple[str, ...] = ()  # its `exclusive` locks
    resume: ResumePoint | None = None  # for a retry, where the attempt before it failed
    last_key_seq: int = 0  # of its latest `ctx.kv` write, so that a replay repeats none
    request_lost: bool = False  # it was found without the ledger, so it cannot be retried

    @property
    def trigger(self) -> RunCause:
        """The cause of the run, under the name that the history gives it."""
        return self.request.cause

    @property
    def fire_id(self) -> int:
        """The id of its fire's first run."""
        return self.retry_of or self.id

    @property
    def for_time(self) -> Instant:
        """The time that the job is told it runs for."""
        requested = self.request.for_time
        return self.scheduled_for if requested is None else requested

    @property
    def timed_by(self) -> str:
        """The task whose fire `for_time` comes from."""
        link = self.request.link
        return (link and link.timed_by) or self.task

    @property
    def over(self) -> bool:
        return self.status not in ("pending", "running")


@dataclass(slots=True)
class TaskState:
    """What the engine remembers of a task across restarts and retention."""

    cursor: Instant = 0  # every fire up to here is accounted for
    cursor_before_correction: Instant = 0  # in case the correction of a wrong clock is undone
    timing: str = ""  # the trigger and zone that the cursor is for; empty if it is not scheduled
    boot: str = ""  # the boot in which an @reboot task was last seen
    failures: int = 0  # how many fires in a row have failed
    breaker_skips: int = 0  # fires that the breaker has skipped since the last failure
    last_success_at: Instant | None = None
    latest_for_time: Instant = 0  # of its latest fire, if its trigger has no calendar
    round: Round | None = None  # of a follower
    side_rounds: dict[SideChain, SideRound] | None = None
    backfill: Backfill | None = None  # its latest
    finished_files: tuple[FinishedFile, ...] = ()  # of a `watch`, and not yet in its own store
    paused_row: tuple[int, ...] = ()  # id, first fire and count of the row that paused fires share
    faults: tuple[Fault, ...] = ()  # only `FaultTracker` changes these
    queues: tuple[QueueCount, ...] = ()  # that its runs have opened


@dataclass(frozen=True, slots=True)
class Pause:
    """A time during which a task fires only by hand. With no `until`, it lasts until resumed."""

    since: Instant
    until: Instant | None = None
    reason: str = ""
