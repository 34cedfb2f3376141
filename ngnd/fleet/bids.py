"""A bid as the database takes it, and the verdict that its row stands for."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from ngnd.core import policy
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.run import CANCELLED, UNCLAIMED, lock_held
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.fleet.links import Row
from ngnd.fleet.statements import MAX_AHEAD

WON, TAKEN = ClaimResult("won"), ClaimResult("taken")
SET_UP = 2000  # ms allowed for starting an attempt

# How many earlier fires a bid may wait behind; None if they do not matter.
_ROOM = {"allow": None, "skip": 0, "queue": 1, "replace": policy.MAX_WAITING}


def rank(member: str, members: Sequence[str], key: str, scheduled_for: Instant) -> int:
    """A member's place in line for one fire. Every host works out the same line."""
    fire = f"{key}\0{scheduled_for}\0"

    def draw(name: str) -> bytes:
        return hashlib.blake2s((fire + name).encode(), digest_size=8).digest()

    mine = draw(member)
    return sum(draw(other) < mine for other in members if other != member)


def longest_hold(task: Task) -> Millis | None:
    """How long a fire can go on with no scheduler to watch it."""
    if task.timeout is None:
        return None
    tries = task.retry.attempts
    attempt = SET_UP + task.timeout + task.kill_after
    return min(tries * attempt + (tries - 1) * policy.retry_delay(task.retry, tries - 1), 1 << 60)


def as_row(bid: ClaimRequest, *, again: bool) -> Row:
    """`again`: an earlier process of this host may have won it, but did not start it."""
    task, timing = bid.task, bid.task.timing
    room = _ROOM[task.overlap]
    if room is not None and bid.trigger == "catch_up" and task.catch_up == "all":
        room = policy.MAX_WAITING
    row = {
        "key": task.key,
        "at": bid.scheduled_for,
        "run_id": bid.run_id,
        "trigger": bid.trigger,
        "room": room,
        "hold": longest_hold(task),
    }
    if again:
        row["again"] = 1
    if task.overlap == "replace" and bid.trigger != "catch_up":
        row["replaces"] = 1
    if task.exclusive:
        row |= {"locks": json.dumps(task.exclusive), "waits": int(task.lock_wait > 0)}
    if timing.gap_after_run_ms and bid.trigger in ("schedule", "catch_up"):
        row["rest"] = timing.gap_after_run_ms
    if timing.upstream:
        row["follows"] = 1
    if bid.needs:
        row["needs"] = json.dumps(bid.needs)
    return row


def as_renewal(bid: ClaimRequest) -> Row:
    task = bid.task
    return {
        "key": task.key,
        "at": bid.scheduled_for,
        "run_id": bid.run_id,
        "locks": json.dumps(task.exclusive) if task.exclusive else None,
        "hold": longest_hold(task),
    }


def _renewed(bid: ClaimRequest, row: Row | None) -> ClaimResult:
    """`row` is the fire's, if it is still running and this host's."""
    if row is None:
        return ClaimResult("skip", CANCELLED, "the fleet has given this fire up as lost")
    task = bid.task
    if tuple(json.loads(row["locks"] or "[]")) == task.exclusive:
        return WON
    if row["why"] is None:  # the holder has ended since
        return ClaimResult("wait", lock_held(task.exclusive[0]))
    return ClaimResult("wait" if task.lock_wait else "skip", row["why"], row["holder"])


def verdict(bid: ClaimRequest, row: Row | None, now: Instant) -> ClaimResult:
    """`row` is the fire's, if this very bid wrote it. `now` is by the database's clock."""
    if bid.renews:
        return _renewed(bid, row)
    if row is None:
        if bid.scheduled_for > now + MAX_AHEAD:
            return ClaimResult("skip", UNCLAIMED, "this host's clock is ahead of the coordinator's")
        return TAKEN
    if row["status"] == "running":
        return WON
    why = row["skip_reason"] or UNCLAIMED, row["detail"]
    return ClaimResult("wait", *why) if row["status"] == "pending" else ClaimResult("skip", *why)
