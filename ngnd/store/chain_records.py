"""The stored form of what chains and backfills remember. Its keys are a released format too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ngnd.core.backfill import Backfill
from ngnd.core.chains import Round, SideChain, SideRound, UpstreamOutcome
from ngnd.core.stored_requests import Stored, decode_blocker, encode_blocker


def _encode_outcome(outcome: UpstreamOutcome) -> Stored:
    return {
        "task": outcome.task,
        "run": outcome.fire_id,
        "scheduled_for": outcome.scheduled_for,
        "for_time": outcome.for_time,
        "ended_at": outcome.ended_at,
        "blocker": encode_blocker(outcome.blocker),
        "timed_by": outcome.timed_by,
        "by_hand": outcome.by_hand,
        "params": outcome.params,
        "source": outcome.source,
    }


def _decode_outcome(stored: Stored) -> UpstreamOutcome:
    return UpstreamOutcome(
        task=stored["task"],
        fire_id=stored["run"],
        scheduled_for=stored["scheduled_for"],
        for_time=stored["for_time"],
        ended_at=stored["ended_at"],
        blocker=decode_blocker(stored["blocker"]),
        timed_by=stored["timed_by"],
        by_hand=stored["by_hand"],
        params=stored["params"],
        source=stored["source"],
    )


def _decode_outcomes(stored: Sequence[Stored]) -> dict[str, UpstreamOutcome]:
    return {each["task"]: _decode_outcome(each) for each in stored}


def encode_round(current: Round | None) -> Stored | None:
    if current is None:
        return None
    return {
        "successes": [_encode_outcome(outcome) for outcome in current.successes.values()],
        "setbacks": [_encode_outcome(outcome) for outcome in current.setbacks.values()],
        "awaited": current.awaited,
        "unchecked": [_encode_outcome(outcome) for outcome in current.unchecked],
    }


def decode_round(stored: Stored | None, satisfied: Sequence[str]) -> Round | None:
    """`satisfied` is all that release 0.1 kept of a round: the keys that had succeeded."""
    if stored is None:
        return Round({key: UpstreamOutcome(key) for key in satisfied}) if satisfied else None
    return Round(
        successes=_decode_outcomes(stored["successes"]),
        setbacks=_decode_outcomes(stored["setbacks"]),
        awaited=None if stored["awaited"] is None else tuple(stored["awaited"]),
        unchecked=[_decode_outcome(each) for each in stored["unchecked"]],
    )


def encode_side_rounds(side_rounds: Mapping[SideChain, SideRound] | None) -> list[Stored] | None:
    if not side_rounds:
        return None
    return [
        {
            "task": chain.task,
            "run": chain.fire_id,
            "outcomes": [_encode_outcome(outcome) for outcome in side_round.outcomes.values()],
            "backfill_of": side_round.backfill_of,
        }
        for chain, side_round in side_rounds.items()
    ]


def decode_side_rounds(stored: Sequence[Stored] | None) -> dict[SideChain, SideRound] | None:
    if stored is None:
        return None
    return {
        SideChain(each["task"], each["run"]): SideRound(
            _decode_outcomes(each["outcomes"]), each["backfill_of"]
        )
        for each in stored
    }


def encode_backfill(backfill: Backfill | None) -> Stored | None:
    if backfill is None:
        return None
    return {
        "cursor": backfill.cursor,
        "until": backfill.until,
        "total": backfill.total,
        "params": backfill.params,
        "alone": backfill.alone,
        "requester_uid": backfill.requester_uid,
        "after_run": backfill.after_run,
        "status": backfill.phase,
        "done": backfill.done,
        "failed": backfill.failed,
        "current": backfill.current,
        "current_failed": backfill.current_failed,
    }


def decode_backfill(stored: Stored | None) -> Backfill | None:
    if stored is None:
        return None
    return Backfill(
        cursor=stored["cursor"],
        until=stored["until"],
        total=stored["total"],
        params=stored["params"],
        alone=stored["alone"],
        requester_uid=stored["requester_uid"],
        after_run=stored["after_run"],
        phase=stored["status"],
        done=stored["done"],
        failed=stored["failed"],
        current=stored["current"],
        current_failed=stored["current_failed"],
    )
