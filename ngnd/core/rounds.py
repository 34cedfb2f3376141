"""The rules of `after`: when a round is complete, broken or over. ngn.d(5) has them in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ngnd.core import cycles
from ngnd.core.chains import Blocker, Round, UpstreamFire, UpstreamOutcome
from ngnd.core.cycles import CalendarLookup
from ngnd.core.run import STILL_RUNNING

TOO_LATE = "it ended after the next cycle had begun"


class CompleteRound(NamedTuple):
    """The successes that a follower fires on."""

    successes: Sequence[UpstreamOutcome]  # from the earliest time to the latest
    in_step: bool  # they all have one period, so the follower has it too


class RoundDecision(NamedTuple):
    """What a round calls for now. With neither part, the follower goes on waiting."""

    complete: CompleteRound | None = None
    broken_by: UpstreamOutcome | None = None  # the follower gets a skipped row for this


def is_broken(current: Round) -> bool:
    return any(key not in current.successes for key in current.setbacks)


def is_ended_by(current: Round, due_key: str) -> bool:
    """Whether the round is over, now that this upstream has come due."""
    has_outcome = due_key in current.successes or due_key in current.setbacks
    return has_outcome and is_broken(current)


def end_if_overtaken(
    current: Round, outcome: UpstreamOutcome, keys: Sequence[str], calendar_of: CalendarLookup
) -> None:
    """Empty a broken round, if this success shows that the next cycle has begun.

    Otherwise the first success of a cycle could join a round that only the last upstream of the
    cycle before had broken, and be thrown away with it.
    """
    if outcome.by_hand or outcome.blocker or not is_broken(current):
        return
    outcomes = {**current.setbacks, outcome.task: outcome}
    for group in cycles.group_by_period(
        [outcomes[key] for key in keys if key in outcomes], calendar_of
    ):
        if outcome in group and len(group) > 1:
            outdated = [each.outcome for each in cycles.outdated_successes(group, calendar_of)]
            if outdated and outcome not in outdated:
                current.successes.clear()
                current.setbacks.clear()


def add_outcome(current: Round, outcome: UpstreamOutcome) -> bool:
    """Put an outcome in the round. Returns whether the follower gets a skipped row for it."""
    key = outcome.task
    if outcome.blocker is None:
        current.successes[key] = outcome
        current.setbacks.pop(key, None)
        _stop_waiting_for(current, key)
        return False
    was_broken = is_broken(current)
    repair_failed = key in current.setbacks and key not in current.successes
    current.setbacks[key] = outcome
    if outcome.blocker.skip_reason is None:
        current.successes.pop(key, None)
    if key in current.successes:
        if outcome.blocker.skip_reason != STILL_RUNNING:  # else the awaited run is yet to end
            _stop_waiting_for(current, key)
        return False
    current.awaited = None
    return repair_failed or not was_broken


def _stop_waiting_for(current: Round, key: str) -> None:
    if current.awaited:
        current.awaited = tuple(other for other in current.awaited if other != key)


def decide(
    current: Round,
    keys: Sequence[str],
    is_busy: Callable[[str], bool],
    calendar_of: CalendarLookup,
) -> RoundDecision:
    """Look at a round, noting whom it waits for and dropping successes that are out of date.

    `is_busy` says whether an upstream is due or running.
    """
    if len(current.successes) < len(keys):
        return RoundDecision()
    successes = [current.successes[key] for key in keys]
    if len(successes) == 1:
        return RoundDecision(CompleteRound(successes, in_step=True))
    if current.awaited is None:
        last = max(successes, key=lambda success: success.ended_at)
        current.awaited = tuple(key for key in keys if key != last.task)
    current.awaited = tuple(filter(is_busy, current.awaited))
    if current.awaited:
        return RoundDecision()
    groups = cycles.group_by_period(successes, calendar_of)
    outdated = [each for group in groups for each in cycles.outdated_successes(group, calendar_of)]
    if not outdated:
        successes.sort(key=lambda success: (success.for_time, success.ended_at))
        return RoundDecision(CompleteRound(successes, in_step=len(groups) == 1))
    broken_by = None
    for success, is_late in outdated:
        del current.successes[success.task]
        if success.task in current.setbacks:  # a skip, which that success had made harmless
            broken_by = current.setbacks[success.task]
        elif is_late:
            broken_by = success._replace(blocker=Blocker(success.task, success.fire_id, TOO_LATE))
    return RoundDecision(broken_by=broken_by)


class ReplayedRound(NamedTuple):
    """The state of a follower's round, worked out from its upstreams' fires on all hosts."""

    complete: CompleteRound | None
    awaited: tuple[str, ...]
    # By the task and `scheduled_for` of each fire at whose end the follower was to be skipped.
    skips: dict[tuple[str, int], UpstreamOutcome]


def replay(
    fires: Sequence[UpstreamFire], keys: Sequence[str], calendar_of: CalendarLookup
) -> ReplayedRound:
    """Apply the rules to the fires that the follower has not used yet, in order of time."""
    events: list[tuple[int, UpstreamFire, UpstreamOutcome | None]] = []
    for fire in fires:
        events.append((fire.scheduled_for, fire, None))
        if fire.outcome:
            events.append((max(fire.outcome.ended_at, fire.scheduled_for), fire, fire.outcome))
    events.sort(key=lambda event: (event[0], event[2] is not None))
    current, complete, skips = Round(), None, {}
    open_fires = Counter[str]()
    for _, fire, outcome in events:
        if outcome is None:
            open_fires[fire.task] += 1
            if not fire.by_hand and is_ended_by(current, fire.task):
                current = Round()
            continue
        open_fires[fire.task] -= 1
        end_if_overtaken(current, outcome, keys, calendar_of)
        breaks_round = add_outcome(current, outcome)
        complete, broken_by = decide(current, keys, lambda key: open_fires[key] > 0, calendar_of)
        if cause := outcome if breaks_round else broken_by:
            skips[fire.task, fire.scheduled_for] = cause
    return ReplayedRound(complete, current.awaited or (), skips)
