"""Reading the latest fires of followers' upstream tasks, from which a host replays a round."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ngnd.core.chains import Blocker, UpstreamFire, UpstreamOutcome
from ngnd.core.drops import ASKED_FOR
from ngnd.core.fleet import ClaimRequest
from ngnd.core.run import MANUAL_CAUSES
from ngnd.fleet.connections import Row

_FIRES_PER_TASK = 20

READ_UPSTREAM = f"""WITH r AS MATERIALIZED ({{rows upstream: nth int, follower text, key text}})
SELECT r.nth, f.key, f.scheduled_for, f.trigger, f.status, f.skip_reason, f.ended_at, f.turn,
    f.request, coalesce((SELECT began_turn FROM ngn_tasks t WHERE t.key = r.follower), 0) AS used
FROM r CROSS JOIN ngn_fires f
WHERE f.key = r.key AND f.side_run = 0 AND f.scheduled_for >= coalesce((
    SELECT g.scheduled_for FROM ngn_fires g WHERE g.key = r.key AND g.side_run = 0
    ORDER BY g.scheduled_for DESC LIMIT 1 OFFSET {_FIRES_PER_TASK - 1}), 0)"""


class UpstreamRead(NamedTuple):
    """One call of `read_upstream` that is waiting for its answer."""

    follower: str
    keys: Sequence[str]
    done: Callable[[Sequence[UpstreamFire]], None]


def read_rows(reads: Sequence[UpstreamRead]) -> list[Row]:
    """The parameters of `READ_UPSTREAM`."""
    return [
        {"nth": nth, "follower": read.follower, "key": key}
        for nth, read in enumerate(reads)
        for key in read.keys
    ]


def encode_request(claim: ClaimRequest) -> str | None:
    """What followers on other hosts need of a fire, as the JSON of `ngn_fires.request`.

    Its keys are a released format. Each is left out if `_fire` would assume its value.
    """
    request, stored = claim.request, Row()
    if request.for_time is not None:
        stored["for_time"] = request.for_time
    if request.alone:
        stored["alone"] = True
    if request.link:
        stored |= {"timed_by": request.link.timed_by, "by_hand": request.link.by_hand}
    if claim.params:
        stored["params"] = claim.params
    return json.dumps(stored) if stored else None


def fires_by_read(rows: Sequence[Row], count: int) -> list[list[UpstreamFire]]:
    """The answer to each of `count` reads."""
    grouped: list[list[Row]] = [[] for _ in range(count)]
    for row in rows:
        grouped[row["nth"]].append(row)
    return [_fires(group) for group in grouped]


def _fires(rows: Sequence[Row]) -> list[UpstreamFire]:
    # Skipped and lost fires have no turn, so they are placed by their time.
    ends = [row["ended_at"] or 0 for row in rows if row["turn"] and row["turn"] <= row["used"]]
    used_until = max(ends, default=0)
    fires = (_fire(row, used_until) for row in rows)
    return [fire for fire in fires if fire]


def _fire(row: Row, used_until: int) -> UpstreamFire | None:
    request = json.loads(row["request"] or "{}")
    if request.get("alone"):
        return None
    key, at, status, turn = row["key"], row["scheduled_for"], row["status"], row["turn"]
    by_hand = request.get("by_hand", row["trigger"] in MANUAL_CAUSES)
    if status in ("pending", "running"):
        return UpstreamFire(key, at, by_hand, None)
    skip_reason = (row["skip_reason"] or status) if status == "skipped" else None
    outcome = UpstreamOutcome(
        task=key,
        scheduled_for=at,
        for_time=request.get("for_time", at),
        ended_at=row["ended_at"] or at,
        blocker=None
        if status == "success"
        else Blocker(key, None, skip_reason, skip_reason in ASKED_FOR),
        timed_by=request.get("timed_by") or key,
        by_hand=by_hand,
        params=request.get("params"),
    )
    if turn is None:  # a success without one is from before the tables had turns, and superseded
        is_used = status == "success" or outcome.ended_at <= used_until
    else:
        is_used = turn <= row["used"]
    return UpstreamFire(key, at, by_hand, outcome, turn, is_used)
