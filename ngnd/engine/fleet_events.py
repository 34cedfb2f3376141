"""Applying what has happened on the other hosts of a fleet to this host's tasks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ngnd.core.fleet import OfferedFire, SharedTaskState
from ngnd.core.hosts import Host
from ngnd.core.run import Run, TaskState
from ngnd.core.timing import Instant
from ngnd.engine.faults import FaultTracker
from ngnd.engine.fleet_faults import FleetFaults
from ngnd.engine.followers import Followers
from ngnd.engine.state import EngineContext, ScheduledTask
from ngnd.engine.ticker import Ticker


class FleetEvents:
    """The part of the engine that the scheduler calls with news from the coordinator."""

    def __init__(
        self,
        context: EngineContext,
        tasks: Mapping[str, ScheduledTask],
        *,
        ticker: Ticker,
        followers: Followers,
        faults: FaultTracker,
        fleet_faults: FleetFaults,
        may_fire: Callable[[ScheduledTask], bool],
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._ticker = ticker
        self._followers = followers
        self._faults = faults
        self._fleet_faults = fleet_faults
        self._may_fire = may_fire

    def set_live_hosts(self, hosts: Sequence[Host]) -> None:
        self._context.live_hosts = hosts
        for scheduled in self._tasks.values():
            if scheduled.task.hosts or scheduled.task_state.faults:
                self._fleet_faults.check_hosts(scheduled)

    def accept_offer(self, offer: OfferedFire) -> None:
        scheduled = self._tasks.get(offer.key)
        if not (scheduled and scheduled.task.enabled and self._may_fire(scheduled)):
            return
        is_open = any(fire.run.scheduled_for == offer.scheduled_for for fire in scheduled.fires)
        if self._context.may_run_here(scheduled.task) and not is_open:
            request = offer.request
            upstream = () if request.is_side_run else self._followers.shared_upstream(scheduled)
            self._ticker.fire_now(scheduled, request, upstream, offer.scheduled_for)

    def remote_fire_lost(self, key: str, fire: Instant) -> None:
        """A fire was lost with another host, so this one skips its followers."""
        if scheduled := self._tasks.get(key):
            lost = Run(0, key, fire, status="failure", reason="lost", ended_at=self._context.now())
            self._followers.on_fire_end(scheduled.task, lost)

    def apply_remote_state(
        self, key: str, failures: int, last_success_at: Instant | None
    ) -> TaskState | None:
        """Take over a task's counts from another host, which has ended one of its fires."""
        if (scheduled := self._tasks.get(key)) is None:
            return None
        task_state = scheduled.task_state
        self._faults.remote_fire_ended(scheduled, failures, last_success_at)
        task_state.failures, task_state.breaker_skips = failures, 0
        task_state.last_success_at = last_success_at
        task_state.latest_for_time = self._context.now()  # no fire of this host is the latest now
        self._context.save_task_state(scheduled)
        return task_state

    def apply_shared_faults(self, shared: SharedTaskState) -> None:
        self._fleet_faults.apply(self._tasks[shared.key], shared)
