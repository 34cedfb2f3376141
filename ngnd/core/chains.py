"""What passes from a task to those that come `after` it, and what they remember of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ngnd.core.timing import Instant


class Blocker(NamedTuple):
    """The run that a follower was skipped for. Down a chain it stays the first such run."""

    task: str
    run_id: int | None  # None if it was on another host
    skip_reason: str | None  # why it did not run, or None if it ran and failed
    asked_for: bool = False  # it was skipped on purpose, as by a pause or a condition

    @property
    def follower_skip_reason(self) -> str:
        return f'"{self.task}" {"failed" if self.skip_reason is None else "did not run"}'

    @property
    def follower_detail(self) -> str | None:
        parts = [self.run_id and f"run {self.run_id}", self.skip_reason]
        return ": ".join(part for part in parts if part) or None


class SideChain(NamedTuple):
    """Names a chain of side runs by its first fire."""

    task: str
    fire_id: int


class ChainLink(NamedTuple):
    """What a follower's fire has from its upstream tasks, apart from its time and parameters."""

    upstream_runs: tuple[int, ...]  # on this host; each is the id of a fire's first run
    timed_by: str | None  # the task whose fire its time comes from, if all upstreams keep in step
    by_hand: bool  # the chain was set going by a person
    side_chain: SideChain | None = None
    round_turn: int | None = None  # in a fleet: the coordinator's turn of the latest success used


class UpstreamOutcome(NamedTuple):
    """How one fire of an upstream task ended."""

    task: str
    fire_id: int | None = None  # None if it was on another host
    scheduled_for: Instant = 0
    for_time: Instant = 0
    ended_at: Instant = 0
    blocker: Blocker | None = None  # None for a success
    timed_by: str | None = None
    by_hand: bool = False
    params: Mapping[str, str] | None = None
    source: str | None = None  # of its definition, if it ran on this host


@dataclass(slots=True)
class Round:
    """The outcomes that a follower has collected towards its next fire, by upstream key."""

    successes: dict[str, UpstreamOutcome] = field(default_factory=dict)
    setbacks: dict[str, UpstreamOutcome] = field(default_factory=dict)  # failures and skips
    # The upstreams whose next outcome it waits for. None until all have succeeded.
    awaited: tuple[str, ...] | None = None
    # In a fleet: outcomes on this host that have yet to be compared with those on the others.
    unchecked: list[UpstreamOutcome] = field(default_factory=list)


class SideRound(NamedTuple):
    """The outcomes that a follower has collected from one chain of side runs."""

    outcomes: dict[str, UpstreamOutcome]  # by upstream key
    backfill_of: str | None


class UpstreamFire(NamedTuple):
    """A fire of an upstream task on any host of a fleet."""

    task: str
    scheduled_for: Instant
    by_hand: bool
    outcome: UpstreamOutcome | None  # None while it is open
    turn: int | None = None  # in which the coordinator was told the outcome
    is_used: bool = False  # it was over before the follower's last fire
