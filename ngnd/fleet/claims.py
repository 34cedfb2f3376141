"""Turning a claim request into SQL parameters, and the database's answer into a result."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from ngnd.core import policy
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.run import CANCELLED, CLOCK_CAUSES, UNCLAIMED, lock_held
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.fleet.connections import Row
from ngnd.fleet.statements import MAX_CLOCK_AHEAD_MS
from ngnd.fleet.upstream import encode_request

_ATTEMPT_START_MS = 2000  # allowed for starting an attempt
_MAX_HOLD_MS = 1 << 60  # so that adding the time of day still fits a bigint

# By `overlap`: how many earlier fires a claim may wait behind. None if it need not wait.
_MAX_FIRES_AHEAD = {"allow": None, "skip": 0, "queue": 1, "replace": policy.MAX_WAITING_FIRES}
_UNLIMITED_FIRES_AHEAD = 1 << 30


def rank(member: str, members: Sequence[str], key: str, scheduled_for: Instant) -> int:
    """A member's place, from 0, in the order of claiming one fire. All hosts get the same order."""
    fire = f"{key}\0{scheduled_for}\0"

    def score(name: str) -> bytes:
        return hashlib.blake2s((fire + name).encode(), digest_size=8).digest()

    own_score = score(member)
    return sum(score(other) < own_score for other in members if other != member)


def longest_hold(task: Task) -> Millis | None:
    """How long a fire can go on with no scheduler to watch it. None if there is no limit."""
    if task.timeout is None:
        return None
    attempts = task.retry.attempts
    running_ms = attempts * (_ATTEMPT_START_MS + task.timeout + policy.longest_stop(task))
    waiting_ms = (attempts - 1) * policy.retry_delay(task.retry, attempts - 1)
    return min(running_ms + waiting_ms, _MAX_HOLD_MS)


def claim_row(request: ClaimRequest, *, inherited: bool) -> Row:
    """The parameters of `statements.CLAIM`, which explains them.

    `inherited` means that an earlier process of this host may have won it, but did not start it.
    """
    task, timing, asked = request.task, request.task.timing, request.request
    max_ahead = _MAX_FIRES_AHEAD[task.overlap]
    if max_ahead is not None and asked.cause == "catch_up" and task.catch_up == "all":
        max_ahead = policy.MAX_WAITING_FIRES
    if max_ahead is not None and asked.backfill_of:
        max_ahead = _UNLIMITED_FIRES_AHEAD
    row = {
        "key": task.key,
        "at": request.scheduled_for,
        "run_id": request.run_id,
        "trigger": asked.cause,
        "max_ahead": max_ahead,
        "hold_ms": longest_hold(task),
    }
    if task.catch_up == "all":
        row["catches_up"] = 1
    if inherited:
        row["inherited"] = 1
    if task.overlap == "replace" and asked.cause != "catch_up" and not asked.gives_way:
        row["replaces"] = 1
    if task.exclusive:
        waits = task.lock_wait > 0 or asked.backfill_of is not None
        row |= {"locks": json.dumps(task.exclusive), "waits": int(waits)}
    if timing.gap_after_run_ms and asked.cause in CLOCK_CAUSES:
        row["gap_ms"] = timing.gap_after_run_ms
    if asked.is_side_run:
        row["side_run"] = 1
    elif asked.cause == "after":
        row |= {"follows": 1, "round_turn": asked.link and asked.link.round_turn}
    if stored_request := encode_request(request):
        row["request"] = stored_request
    if timing.one_off_times:
        row["one_off_until"] = max(timing.one_off_times)
    if request.shared_upstream:
        row["needs"] = json.dumps(request.shared_upstream)
    return row


def renewal_row(request: ClaimRequest) -> Row:
    """The parameters of `statements.RENEW`."""
    task = request.task
    return {
        "key": task.key,
        "at": request.scheduled_for,
        "run_id": request.run_id,
        "locks": json.dumps(task.exclusive) if task.exclusive else None,
        "hold_ms": longest_hold(task),
    }


def claim_result(request: ClaimRequest, row: Row | None, database_now: Instant) -> ClaimResult:
    """`row` is the fire's row, if this request wrote it."""
    if row is None:
        if request.scheduled_for > database_now + MAX_CLOCK_AHEAD_MS:
            return ClaimResult("skip", UNCLAIMED, "this host's clock is ahead of the coordinator's")
        return ClaimResult("taken")
    if row["status"] == "running":
        return ClaimResult("won")
    reason = row["skip_reason"] or UNCLAIMED
    return ClaimResult("wait" if row["status"] == "pending" else "skip", reason, row["detail"])


def renewal_result(request: ClaimRequest, row: Row | None) -> ClaimResult:
    """`row` is the fire's row, if the fire is still running and this host's."""
    if row is None:
        return ClaimResult("skip", CANCELLED, "the fleet has given this fire up as lost")
    task = request.task
    if tuple(json.loads(row["locks"] or "[]")) == task.exclusive:
        return ClaimResult("won")
    if row["why"] is None:  # the lock's holder ended between the write and the read
        return ClaimResult("wait", lock_held(task.exclusive[0]))
    return ClaimResult("wait" if task.lock_wait else "skip", row["why"], row["holder"])
