"""What schedulers that share their tasks ask of a coordinator, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ngnd.core import words
from ngnd.core.drops import OUTAGE_REASONS
from ngnd.core.faults import BEHIND, Fault, behind_at
from ngnd.core.run import SCHEDULED_REQUEST, RunRequest
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis

# For so long after one host has skipped a fire, another may yet claim it.
CLAIM_ALLOWANCE_MS = 10_000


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
    # unreachable: there was no answer; the engine may ask again once the coordinator is back.
    kind: Literal["won", "taken", "wait", "skip", "unreachable"]
    reason: str | None = None
    detail: str | None = None


class OfferedFire(NamedTuple):
    """A follower's fire, made by a host that its `hosts` does not match."""

    key: str
    scheduled_for: Instant
    request: RunRequest


class StoredValue(NamedTuple):
    """One entry of a task's `ctx.kv`."""

    name: str
    value: str
    updated_at: Instant


class Acknowledgement(NamedTuple):
    """The latest `ngn ack`, on any host, of one kind of fault of a task."""

    at: Instant
    reason: str


class DroppedFires(NamedTuple):
    """The fires that no host has run since a task's last success, or since its acknowledgement."""

    fires: int
    first: Instant
    latest: Instant
    first_written_at: Instant
    # These are about the latest.
    skip_reason: str | None
    detail: str | None
    upstream: str | None
    upstream_skip_reason: str | None
    may_be_claimed: bool
    is_reported_here: bool


class SharedTaskState(NamedTuple):
    """What the coordinator has on a task, from which every host decides the same state."""

    key: str
    has_outcome: bool  # some fire has ended in the fleet
    failures: int
    last_success_at: Instant | None
    failed_at: Instant
    drops: DroppedFires | None
    acks: Mapping[str, Acknowledgement]  # by kind of fault


def shared_behind_fault(
    shared: SharedTaskState, next_fire: Instant | None, jitter: Millis
) -> Fault:
    """The fault for a task's `drops`. It depends on no host's clock, so all get the same one."""
    drops = shared.drops
    assert drops
    is_outage = (drops.upstream_skip_reason or drops.skip_reason) in OUTAGE_REASONS
    since = written_at = drops.first_written_at
    if is_outage:  # its row may be written long after the fires
        since = min(max(drops.first, shared.last_success_at or 0), written_at)
    at = behind_at(since, drops.latest, next_fire, written_at)
    if drops.may_be_claimed:
        at = max(at, written_at + CLAIM_ALLOWANCE_MS + jitter)
    fault = Fault(
        BEHIND,
        since,
        at,
        words.skip_explanation(drops.skip_reason, drops.detail),
        fires=drops.fires,
        latest_fire=drops.latest,
        upstream=drops.upstream,
        outage=is_outage,
        elsewhere=not drops.is_reported_here,
    )
    if (ack := shared.acks.get(BEHIND)) and ack.at >= drops.latest:
        return fault._replace(acked_at=max(ack.at, at), ack_reason=ack.reason)
    return fault
