"""What schedulers that share their tasks ask of a coordinator, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ngnd.core.run import SCHEDULED_REQUEST, RunRequest
from ngnd.core.task import Task
from ngnd.core.timing import Instant


class ClaimRequest(NamedTuple):
    """One scheduler's request to be the one that runs a fire."""

    task: Task
    scheduled_for: Instant
    run_id: int  # of the first attempt, on the host that asks
    request: RunRequest = SCHEDULED_REQUEST
    shared_upstream: tuple[str, ...] = ()  # the shared tasks that it comes `after`
    is_renewal: bool = False  # this scheduler has won the fire, and asks whether it still has it
    params: Mapping[str, str] | None = None  # for followers on other hosts to inherit


class ClaimResult(NamedTuple):
    """The coordinator's answer to a `ClaimRequest`."""

    # won:   run it, then release it.
    # taken: another scheduler has this fire and accounts for it; no row is written here.
    # wait:  it is busy elsewhere and the task may wait (overlap: queue or replace, lock_wait);
    #        the engine asks again shortly, and skips the fire with `reason` if it gives up.
    # skip:  write a skipped row with `reason`.
    kind: Literal["won", "taken", "wait", "skip"]
    reason: str | None = None
    detail: str | None = None
