"""A task's faults, as the engine keeps them and as the ledger and the history store them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.problem import Problem
from ngnd.core.units import MINUTE_MS

# Kinds of fault. The first four are task states too: see core/health.py.
REJECTED = "rejected"
FAILING = "failing"
BEHIND = "behind"
STALE = "stale"
OVERDUE = "overdue"  # a run has outlasted its task's next fire
DEAD = "dead"  # a queue has dead jobs
INCOMPLETE = "incomplete"  # its latest success left work undone, as when a hook raised
LOST_WORK = (DEAD, INCOMPLETE)  # a task may have these while all its runs succeed

BEHIND_AFTER_MS = 15 * MINUTE_MS

_MAX_REJECTION_LINES = 50


class Fault(NamedTuple):
    """Something that is wrong with a task, or will be at a known time unless it succeeds first.

    A task has at most one of each kind. Because each says when it takes effect, a reader of the
    history needs no scheduler to tell which are in force.
    """

    kind: str
    since: int  # when its cause began, such as the first dropped fire
    at: int  # when it takes effect
    detail: str = ""
    run_id: int | None = None  # the latest run that it is about
    # These describe the dropped fires of `behind`.
    fires: int = 0
    latest_fire: int = 0
    upstream: str | None = None  # the task at the head of the chain that the latest one came from
    outage: bool = False  # whether the latest was lost to downtime or to a failed claim
    acked_at: int | None = None
    ack_reason: str = ""
    elsewhere: bool = False  # every host of the fleet has it, and another one sends the alert

    @property
    def is_acknowledged(self) -> bool:
        """An acknowledgement does not cover a fault that takes effect after it."""
        return self.acked_at is not None and self.acked_at >= self.at

    def is_active(self, now: int) -> bool:
        return self.at <= now and not self.is_acknowledged


def behind_at(first_drop: int, latest_fire: int, next_fire: int | None, now: int) -> int:
    """When dropped fires make a task `behind`. One that soon fires again gets time to recover."""
    deadline = first_drop + BEHIND_AFTER_MS
    if next_fire is None or next_fire - latest_fire > BEHIND_AFTER_MS:
        return min(deadline, now)
    return deadline


def rejection_line(problem: Problem) -> str:
    """A problem as a line in the `detail` of a `rejected` fault."""
    return " ".join(str(problem).splitlines())


def rejection_detail(problems: Sequence[Problem]) -> str:
    return "\n".join(rejection_line(problem) for problem in problems[:_MAX_REJECTION_LINES])


def encode_fault(fault: Fault) -> dict[str, Any]:
    """The keys are a released format: ngn-history(5) lists them."""
    return {
        "kind": fault.kind,
        "since": fault.since,
        "at": fault.at,
        "detail": fault.detail,
        "run_id": fault.run_id,
        "fires": fault.fires,
        "latest_fire": fault.latest_fire,
        "upstream": fault.upstream,
        "outage": fault.outage,
        "acked_at": fault.acked_at,
        "ack_reason": fault.ack_reason,
        "elsewhere": fault.elsewhere,
    }


def decode_faults(stored: Iterable[Mapping[str, Any]]) -> tuple[Fault, ...]:
    return tuple(
        Fault(
            kind=each["kind"],
            since=each["since"],
            at=each["at"],
            detail=each["detail"],
            run_id=each["run_id"],
            fires=each["fires"],
            latest_fire=each["latest_fire"],
            upstream=each["upstream"],
            outage=each["outage"],
            acked_at=each["acked_at"],
            ack_reason=each["ack_reason"],
            elsewhere=each["elsewhere"],
        )
        for each in stored
    )
