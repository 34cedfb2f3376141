"""Tasks that fire `after` others."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ngnd.core.run import Run, RunRequest
from ngnd.core.task import Task
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.state import EngineContext, ScheduledTask
from ngnd.engine.ticker import Ticker

_AFTER_REQUEST = RunRequest("after")


class Followers:
    """Tells each follower how its upstream tasks ended, and fires it when it is ready."""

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
        self._by_upstream: dict[str, set[ScheduledTask]] = {}

    def add(self, scheduled: ScheduledTask) -> None:
        for key in scheduled.task.timing.upstream:
            self._by_upstream.setdefault(key, set()).add(scheduled)

    def remove(self, scheduled: ScheduledTask) -> None:
        for key in scheduled.task.timing.upstream:
            followers = self._by_upstream.get(key, set())
            followers.discard(scheduled)
            if not followers:
                self._by_upstream.pop(key, None)

    def on_upstream_end(self, run: Run) -> None:
        followers = self._by_upstream.get(run.task, ())
        for scheduled in sorted(followers, key=lambda scheduled: scheduled.task.key):
            if not (scheduled.task.enabled and self._should_schedule(scheduled.task)):
                continue
            reaction = scheduled.task.timing.on_upstream_end(scheduled.task_state, run)
            if reaction is None:
                continue
            self._context.save_task_state(scheduled)
            if reason := reaction.skip_reason:
                skipped = self._ticker.new_unscheduled_run(scheduled, _AFTER_REQUEST)
                self._lifecycle.record_missed(scheduled, skipped, reason, f"run {run.id}")
            self.fire_if_ready(scheduled)

    def fire_if_ready(self, scheduled: ScheduledTask) -> None:
        trigger = scheduled.task.timing
        if not (trigger.upstream and self._may_fire(scheduled)):
            return
        shared = self.shared_upstream(scheduled)
        if trigger.take_upstream_fire(scheduled.task_state, shared):
            self._context.save_task_state(scheduled)
            self._ticker.fire_now(scheduled, _AFTER_REQUEST, shared)

    def shared_upstream(self, scheduled: ScheduledTask) -> tuple[str, ...]:
        """The upstream tasks whose runs may have been on another host of the fleet."""
        coordinator_of = self._context.coordinator_of
        if not coordinator_of(scheduled.task):
            return ()
        known = (key for key in scheduled.task.timing.upstream if key in self._tasks)
        return tuple(key for key in known if coordinator_of(self._tasks[key].task))
