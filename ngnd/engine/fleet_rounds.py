"""Rounds in a fleet, where a follower's upstream tasks end on different hosts.

No host sees every outcome, so none keeps the round. Whenever an upstream's fire ends here, this
host reads the fires that the follower has not used from the coordinator, and replays the round.
Two hosts may both find it complete; the coordinator then gives the follower to one of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ngnd.core import rounds
from ngnd.core.chains import Round, UpstreamFire, UpstreamOutcome
from ngnd.core.rounds import CompleteRound
from ngnd.core.run import CLOCK_CAUSES, Run
from ngnd.core.timing import Calendar
from ngnd.engine.state import EngineContext, ScheduledTask

# A fire that this host has skipped may still be claimed by another, whose claim comes later.
CONFIRM_SKIP_AFTER_MS = 1000
MAX_UNCHECKED_OUTCOMES = 100  # of one follower; a long outage keeps only the latest


class FollowerActions(Protocol):
    """What `FleetRounds` needs of `Followers`."""

    def calendar_of(self, key: str) -> Calendar | None: ...

    def fire(
        self, follower: ScheduledTask, complete: CompleteRound, round_turn: int | None = None
    ) -> None: ...

    def skip(
        self, follower: ScheduledTask, cause: UpstreamOutcome, fire: int | None = None
    ) -> None: ...


class FleetRounds:
    """Compares this host's outcomes with those of the others, and then fires or skips followers.

    An outcome waits in `Round.unchecked` meanwhile, so a restart or an outage only delays it.
    """

    def __init__(
        self,
        context: EngineContext,
        tasks: Mapping[str, ScheduledTask],
        actions: FollowerActions,
        may_fire: Callable[[ScheduledTask], bool],
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._actions = actions
        self._may_fire = may_fire
        self._reading: dict[ScheduledTask, bool] = {}  # whether it must be read again afterwards
        self._delayed: set[ScheduledTask] = set()  # those that have a timer for a later reading

    def shared_upstream(self, follower: ScheduledTask) -> tuple[str, ...]:
        """The upstream tasks whose successes on other hosts count towards the follower's round."""
        keys = follower.task.timing.upstream
        if len(keys) < 2 or not self._context.coordinator_of(follower.task):
            return ()
        return tuple(filter(self._is_shared, keys))

    def _is_shared(self, key: str) -> bool:
        return key in self._tasks and bool(self._context.coordinator_of(self._tasks[key].task))

    def must_check(self, follower: ScheduledTask, run: Run) -> bool:
        """Whether this host alone cannot tell what the end of an upstream's fire means."""
        if self.shared_upstream(follower):
            return True
        skipped_tick = run.status == "skipped" and run.trigger in CLOCK_CAUSES
        return skipped_tick and run.attempt == 1 and self._is_shared(run.task)

    def check(self, follower: ScheduledTask, current: Round, outcome: UpstreamOutcome) -> None:
        if not self._is_shared(outcome.task):  # the coordinator knows nothing of it
            rounds.add_outcome(current, outcome)
        current.unchecked.append(outcome)
        del current.unchecked[:-MAX_UNCHECKED_OUTCOMES]
        if _is_skip(outcome):
            self._read_later(follower)
        else:
            self._read(follower)

    def resume_check(self, follower: ScheduledTask, current: Round) -> None:
        """Read again after a restart, or once a fire that was waited for has gone elsewhere."""
        if current.unchecked or (current.awaited and self.shared_upstream(follower)):
            self._read(follower)

    def _read_later(self, follower: ScheduledTask) -> None:
        def read() -> None:
            self._delayed.discard(follower)
            self._read(follower)

        if follower not in self._delayed:
            self._delayed.add(follower)
            self._context.call_later(CONFIRM_SKIP_AFTER_MS, read)

    def _read(self, follower: ScheduledTask) -> None:
        current, coordinator = follower.task_state.round, self._context.coordinator
        if current is None or not self._may_fire(follower):
            return
        if follower in self._reading:
            self._reading[follower] = True
            return
        self._reading[follower] = False
        now = self._context.now()
        checked = [
            outcome
            for outcome in current.unchecked
            if not (_is_skip(outcome) and 0 <= now - outcome.ended_at < CONFIRM_SKIP_AFTER_MS)
        ]
        if len(checked) < len(current.unchecked):
            self._read_later(follower)

        def done(fires: Sequence[UpstreamFire]) -> None:
            read_again = self._reading.pop(follower)
            if self._may_fire(follower):
                self._apply(follower, checked, fires)
            if read_again:
                self._read(follower)

        if coordinator is None:  # the host has left the fleet since
            done(())
        else:
            keys = tuple(filter(self._is_shared, follower.task.timing.upstream))
            coordinator.read_upstream(follower.task.key, keys, done)

    def _apply(
        self,
        follower: ScheduledTask,
        checked: Sequence[UpstreamOutcome],
        shared: Sequence[UpstreamFire],
    ) -> None:
        if (current := follower.task_state.round) is None:
            return
        checked = [outcome for outcome in checked if outcome in current.unchecked]
        current.unchecked[:] = [outcome for outcome in current.unchecked if outcome not in checked]
        self._context.save_task_state(follower)
        checked = [outcome for outcome in checked if not _ran_elsewhere(outcome, shared)]
        if self.shared_upstream(follower):
            self._replay(follower, current, checked, shared)
            return
        for outcome in checked:
            if rounds.add_outcome(current, outcome):
                self._skip(follower, outcome)

    def _replay(
        self,
        follower: ScheduledTask,
        current: Round,
        checked: Sequence[UpstreamOutcome],
        shared: Sequence[UpstreamFire],
    ) -> None:
        keys = follower.task.timing.upstream
        # The coordinator does not know yet of a round that an open fire is about to claim.
        links = (attempt.run.request.link for attempt in follower.fires)
        taken_until = max((link.round_turn or 0 for link in links if link), default=0)
        fires = {(fire.task, fire.scheduled_for): fire for fire in shared}
        used = {
            identity
            for identity, fire in fires.items()
            if fire.is_used or (fire.turn and fire.turn <= taken_until)
        }
        fires = {identity: fire for identity, fire in fires.items() if identity not in used}
        for outcome in (*current.successes.values(), *current.setbacks.values(), *checked):
            identity = outcome.task, outcome.scheduled_for
            known = fires.get(identity)
            # This host knows more of its own fires. Those of each_host tasks are known only here.
            if known or (identity not in used and not self._is_shared_success(outcome)):
                turn = known.turn if known else None
                fires[identity] = UpstreamFire(*identity, outcome.by_hand, outcome, turn)
        unclaimed = [
            UpstreamFire(key, attempt.run.scheduled_for, attempt.run.request.by_hand, None)
            for key in keys
            for attempt in (self._tasks[key].fires if key in self._tasks else ())
            if not attempt.run.request.is_quiet and (key, attempt.run.scheduled_for) not in fires
        ]
        replayed = rounds.replay([*fires.values(), *unclaimed], keys, self._actions.calendar_of)
        # The host that runs an awaited fire looks again at its end. These may never run here.
        current.awaited = tuple({fire.task for fire in unclaimed} & set(replayed.awaited)) or None
        for outcome in checked:
            if cause := replayed.skips.get((outcome.task, outcome.scheduled_for)):
                self._skip(follower, cause)
        if complete := replayed.complete:
            current.successes.clear()
            current.setbacks.clear()
            turns = [fires[each.task, each.scheduled_for].turn or 0 for each in complete.successes]
            successes = [self._with_source(success) for success in complete.successes]
            self._actions.fire(follower, complete._replace(successes=successes), max(turns))

    def _with_source(self, outcome: UpstreamOutcome) -> UpstreamOutcome:
        """Another host's names for its sources mean nothing here, so this host's is used."""
        if outcome.source is not None or outcome.task not in self._tasks:
            return outcome
        return outcome._replace(source=self._tasks[outcome.task].task.origin.source)

    def _is_shared_success(self, outcome: UpstreamOutcome) -> bool:
        """A shared task's success counts only as the coordinator has it, or a claim would fail."""
        return outcome.blocker is None and self._is_shared(outcome.task)

    def _skip(self, follower: ScheduledTask, cause: UpstreamOutcome) -> None:
        # Every host may have skipped the tick, and must give the follower's fire the same time.
        # Ticks are on even milliseconds, and fires without a tick on odd ones.
        is_tick = _is_skip(cause) and cause.scheduled_for % 2 == 0
        self._actions.skip(follower, cause, cause.scheduled_for + 1 if is_tick else None)


def _is_skip(outcome: UpstreamOutcome) -> bool:
    return outcome.blocker is not None and outcome.blocker.skip_reason is not None


def _ran_elsewhere(outcome: UpstreamOutcome, shared: Sequence[UpstreamFire]) -> bool:
    """Whether another host has run a fire that this one skipped, or has run a later one."""
    return _is_skip(outcome) and any(
        fire.task == outcome.task
        and fire.scheduled_for >= outcome.scheduled_for
        and not (fire.outcome and _is_skip(fire.outcome))
        for fire in shared
    )
