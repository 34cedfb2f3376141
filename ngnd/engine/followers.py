"""Tasks that fire `after` others. core/rounds.py has the rules that this applies."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ngnd.core import drops, rounds
from ngnd.core.chains import Blocker, ChainLink, Round, SideChain, SideRound, UpstreamOutcome
from ngnd.core.rounds import CompleteRound
from ngnd.core.run import PAUSED, Run, RunRequest
from ngnd.core.task import Task
from ngnd.core.timing import Calendar
from ngnd.engine.fleet_rounds import FleetRounds
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.state import EngineContext, ScheduledTask
from ngnd.engine.ticker import Ticker

# Side chains that one follower waits on. More can be left only by edits in the middle of chains.
MAX_SIDE_ROUNDS = 200


class Followers:
    """Tells each follower how its upstream tasks ended, and fires or skips it."""

    def __init__(
        self,
        context: EngineContext,
        lifecycle: Lifecycle,
        ticker: Ticker,
        tasks: Mapping[str, ScheduledTask],
        should_schedule: Callable[[Task], bool],
        may_fire: Callable[[ScheduledTask], bool],
    ) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._ticker = ticker
        self._tasks = tasks
        self._should_schedule = should_schedule
        self._may_fire = may_fire
        self._fleet = FleetRounds(context, tasks, self, may_fire)
        self._by_upstream: dict[str, set[ScheduledTask]] = {}
        self._side_chain_members: dict[str, set[str]] = {}  # by a chain's first task; a cache
        self._ended: deque[tuple[Task, Run]] = deque()  # fires whose followers are yet to be told

    # Definitions

    def add(self, scheduled: ScheduledTask) -> None:
        for key in scheduled.task.timing.upstream:
            self._by_upstream.setdefault(key, set()).add(scheduled)
        self._side_chain_members.clear()

    def remove(self, scheduled: ScheduledTask) -> None:
        for key in scheduled.task.timing.upstream:
            followers = self._by_upstream.get(key, set())
            followers.discard(scheduled)
            if not followers:
                self._by_upstream.pop(key, None)
        self._side_chain_members.clear()

    def _followers_of(self, key: str) -> list[ScheduledTask]:
        followers = [
            follower
            for follower in self._by_upstream.get(key, ())
            if follower.task.enabled and self._should_schedule(follower.task)
        ]
        return sorted(followers, key=lambda follower: follower.task.key)

    # What happens to upstream tasks

    def on_due(self, due: Iterable[ScheduledTask]) -> None:
        """These tasks have come due, other than by hand."""
        if not self._by_upstream:
            return
        for upstream in due:
            key = upstream.task.key
            for follower in self._by_upstream.get(key, ()):
                current = follower.task_state.round
                if current and rounds.is_ended_by(current, key):
                    follower.task_state.round = Round(unchecked=current.unchecked)
                    self._context.save_task_state(follower)

    def on_fire_end(self, task: Task, run: Run) -> None:
        """A fire is over here, `run` being its last attempt. It may have gone to another host."""
        if task.key not in self._by_upstream or run.request.alone:
            return
        # Skipping a follower ends a fire too. A queue keeps a long chain from recursing.
        self._ended.append((task, run))
        if len(self._ended) > 1:
            return
        try:
            while self._ended:
                self._tell_followers(*self._ended[0])
                self._ended.popleft()
        finally:
            self._ended.clear()

    def stop_waiting_for(self, key: str) -> None:
        """A task may no longer be due or running, though it has no new outcome."""
        for follower in self._followers_of(key):
            if follower.task_state.round and follower.task_state.round.awaited:
                self.fire_if_ready(follower)

    def _tell_followers(self, task: Task, run: Run) -> None:
        if drops.went_to_other_host(run):
            self.stop_waiting_for(task.key)
            return
        outcome = _outcome_of(task, run)
        for follower in self._followers_of(task.key):
            self._context.save_task_state(follower)
            if run.request.is_side_run:
                self._add_to_side_round(follower, run, outcome)
            else:
                self._add_to_round(follower, run, outcome)

    def _add_to_round(self, follower: ScheduledTask, run: Run, outcome: UpstreamOutcome) -> None:
        current = follower.task_state.round = follower.task_state.round or Round()
        # The fires of a pause share one row, so they give a follower one row too.
        continues_pause = run.skip_reason == PAUSED and run.fires > 1
        if self._fleet.must_check(follower, run):
            if not continues_pause:
                self._fleet.check(follower, current, outcome)
            return
        backfill_of = run.request.backfill_of  # a backfill's run of the latest fire is no side run
        rounds.end_if_overtaken(current, outcome, follower.task.timing.upstream, self.calendar_of)
        if rounds.add_outcome(current, outcome) and not continues_pause:
            self.skip(follower, outcome, backfill_of=backfill_of)
        self.fire_if_ready(follower, backfill_of)

    def fire_if_ready(self, follower: ScheduledTask, backfill_of: str | None = None) -> None:
        task_state, keys = follower.task_state, follower.task.timing.upstream
        if not (keys and self._may_fire(follower)):
            return
        for chain in list(task_state.side_rounds or ()):
            self._finish_side_round(follower, chain)
        if (current := task_state.round) is None:
            return
        self._fleet.resume_check(follower, current)
        if self._fleet.shared_upstream(follower):
            return
        complete, broken_by = rounds.decide(current, keys, self._is_busy, self.calendar_of)
        self._context.save_task_state(follower)
        if broken_by:
            self.skip(follower, broken_by, backfill_of=backfill_of)
        elif complete:
            task_state.round = Round(unchecked=current.unchecked) if current.unchecked else None
            self.fire(follower, complete, backfill_of=backfill_of)

    def _is_busy(self, key: str) -> bool:
        if (upstream := self._tasks.get(key)) is None:
            return False
        if upstream.next_fire is not None and upstream.next_fire <= self._context.now():
            return True
        return any(not attempt.run.request.is_quiet for attempt in upstream.fires)

    def calendar_of(self, key: str) -> Calendar | None:
        upstream = self._tasks.get(key)
        return upstream.task.timing.calendar if upstream else None

    def shared_upstream(self, follower: ScheduledTask) -> tuple[str, ...]:
        return self._fleet.shared_upstream(follower)

    def rounds_with(self, fire_ids: Collection[int]) -> dict[str, Round]:
        """The rounds, by follower, in which one of these fires has yet to be acted on."""
        found = {}
        for key, scheduled in self._tasks.items():
            if scheduled.defined and (current := scheduled.task_state.round):
                outcomes = (*current.unchecked, *current.successes.values())
                if any(outcome.fire_id in fire_ids for outcome in outcomes):
                    found[key] = current
        return found

    # Chains of side runs, which leave the rounds alone

    def _add_to_side_round(
        self, follower: ScheduledTask, run: Run, outcome: UpstreamOutcome
    ) -> None:
        link = run.request.link
        chain = (link and link.side_chain) or SideChain(run.task, run.fire_id)
        if follower.task.key not in self._members_of_side_chain(chain.task):
            return
        side_rounds = follower.task_state.side_rounds = follower.task_state.side_rounds or {}
        if chain not in side_rounds:
            side_rounds[chain] = SideRound({}, run.request.backfill_of)
            if len(side_rounds) > MAX_SIDE_ROUNDS:
                del side_rounds[next(iter(side_rounds))]
        side_rounds[chain].outcomes[outcome.task] = outcome
        if self._may_fire(follower):
            self._finish_side_round(follower, chain)

    def _finish_side_round(self, follower: ScheduledTask, chain: SideChain) -> None:
        """Fire or skip the follower, if each of its upstreams has an outcome in the chain."""
        side_rounds = follower.task_state.side_rounds or {}
        side_round = side_rounds.get(chain)
        if side_round is None or len(side_round.outcomes) < len(follower.task.timing.upstream):
            return
        del side_rounds[chain]
        self._context.save_task_state(follower)
        outcomes = list(side_round.outcomes.values())
        request = _request_after(
            follower.task, outcomes, side_chain=chain, backfill_of=side_round.backfill_of
        )
        if blocker := next((outcome.blocker for outcome in outcomes if outcome.blocker), None):
            self._record_skip(follower, request, blocker)
        else:
            self._ticker.fire_now(follower, request)

    def _members_of_side_chain(self, first: str) -> set[str]:
        """The tasks all of whose upstreams are `first`, or are such tasks themselves."""
        if first not in self._side_chain_members:
            members, upstreams_found = [first], Counter[str]()
            for key in members:  # it grows as members are found
                for follower in self._followers_of(key):
                    task = follower.task
                    upstreams_found[task.key] += 1
                    if upstreams_found[task.key] == len(task.timing.upstream):
                        members.append(task.key)
            self._side_chain_members[first] = set(members)
        return self._side_chain_members[first]

    # What becomes of a follower

    def fire(
        self,
        follower: ScheduledTask,
        complete: CompleteRound,
        round_turn: int | None = None,
        *,
        backfill_of: str | None = None,
    ) -> None:
        request = _request_after(
            follower.task,
            complete.successes,
            in_step=complete.in_step,
            round_turn=round_turn,
            backfill_of=backfill_of,
        )
        self._ticker.fire_now(follower, request, self.shared_upstream(follower))

    def skip(
        self,
        follower: ScheduledTask,
        cause: UpstreamOutcome,
        fire: int | None = None,
        *,
        backfill_of: str | None = None,
    ) -> None:
        """Write a skipped row. `fire` is its identity, if other hosts may write the same one."""
        assert cause.blocker
        request = _request_after(follower.task, [cause], backfill_of=backfill_of)
        self._record_skip(follower, request, cause.blocker, fire)

    def _record_skip(
        self,
        follower: ScheduledTask,
        request: RunRequest,
        blocker: Blocker,
        fire: int | None = None,
    ) -> None:
        run = self._ticker.new_unscheduled_run(follower, replace(request, blocked_by=blocker))
        run.scheduled_for = fire or run.scheduled_for
        reason, detail = blocker.follower_skip_reason, blocker.follower_detail
        self._lifecycle.record_missed(follower, run, reason, detail)


def _outcome_of(task: Task, run: Run) -> UpstreamOutcome:
    request, fire_id = run.request, run.fire_id
    blocker = None
    # A skipped retry leaves the failure of the attempt before it as the fire's outcome.
    if run.status == "failure" or (run.status == "skipped" and run.attempt > 1):
        blocker = Blocker(task.key, run.id, None)
    elif run.status == "skipped":
        blocker = Blocker(task.key, run.id, run.skip_reason or "skipped", not drops.is_dropped(run))
        if request.blocked_by and run.skip_reason != PAUSED:
            blocker = request.blocked_by
    return UpstreamOutcome(
        task=task.key,
        fire_id=fire_id,
        scheduled_for=run.scheduled_for,
        for_time=run.for_time,
        ended_at=run.ended_at or run.scheduled_for,
        blocker=blocker,
        timed_by=run.timed_by,
        by_hand=request.by_hand,
        params=run.params,
        source=task.origin.source,
    )


def _request_after(
    task: Task,
    outcomes: Sequence[UpstreamOutcome],
    *,
    in_step: bool = True,
    side_chain: SideChain | None = None,
    round_turn: int | None = None,
    backfill_of: str | None = None,
) -> RunRequest:
    """A follower's request, which has its time from the last of `outcomes`."""
    declared = {param.name for param in task.params}
    # Parameters do not pass from one source to another, which may be trusted more.
    params = {
        name: value
        for outcome in outcomes
        if outcome.params and outcome.source == task.origin.source
        for name, value in outcome.params.items()
        if name in declared
    }
    latest = outcomes[-1]
    link = ChainLink(
        upstream_runs=tuple(outcome.fire_id for outcome in outcomes if outcome.fire_id),
        timed_by=latest.timed_by if in_step else None,
        by_hand=max(outcomes, key=lambda outcome: outcome.ended_at).by_hand,
        side_chain=side_chain,
        round_turn=round_turn,
    )
    return RunRequest(
        "after",
        for_time=latest.for_time or None,
        params=params,
        is_side_run=side_chain is not None,
        backfill_of=backfill_of,
        link=link,
    )
