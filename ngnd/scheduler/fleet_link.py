"""Passing what the coordinator learns of other hosts to the engine, and back."""

from __future__ import annotations

from collections.abc import Sequence

from ngnd.core.events import EventListener
from ngnd.core.fleet import SharedTaskState
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.engine.engine import Engine
from ngnd.fleet.coordinator import DatabaseCoordinator
from ngnd.scheduler.config import SchedulerObserver
from ngnd.scheduler.key_mover import KeyMover


class FleetLink(EventListener):
    """Sets the coordinator's callbacks, and has the shared state of each loaded task read."""

    def __init__(
        self,
        fleet: DatabaseCoordinator,
        engine: Engine,
        observer: SchedulerObserver,
        key_mover: KeyMover | None,
    ) -> None:
        self._fleet = fleet
        self._engine = engine
        self._observer = observer
        self._key_mover = key_mover
        fleet.on_task_state = self._learn_outcomes
        fleet.on_shared_state = self._learn_shared_state
        fleet.on_kill = lambda run_id: engine.kill(run_id=run_id, detail="killed from another host")
        fleet.on_fire_lost = engine.remote_fire_lost
        fleet.on_lost = observer.remote_run_lost
        fleet.on_health_error = lambda error: observer.health_changed("coordinator", error)
        fleet.on_reachable = engine.coordinator_is_back
        fleet.on_hosts = engine.set_live_hosts
        fleet.on_offer = engine.accept_offer
        fleet.hosts_of = self._hosts_of
        engine.context.live_hosts = None

    def defined(self, task: Task) -> None:
        if not task.each_host:
            self._fleet.read_task(task)
            if self._key_mover:
                self._key_mover.add(task)

    def health_errors(self) -> Sequence[str]:
        error = self._key_mover and self._key_mover.error
        return [error] if error else []

    def close(self) -> None:
        if self._key_mover:
            self._key_mover.close()

    def _hosts_of(self, key: str) -> Sequence[str]:
        return self._engine.tasks[key].task.hosts

    def _learn_outcomes(self, key: str, failures: int, last_success_at: Instant | None) -> None:
        if task_state := self._engine.apply_remote_state(key, failures, last_success_at):
            self._observer.remote_run_ended(key, task_state)

    def _learn_shared_state(self, shared: SharedTaskState) -> None:
        scheduled = self._engine.tasks.get(shared.key)
        if not (scheduled and scheduled.defined) or scheduled.task.each_host:
            return
        own = scheduled.task_state
        counts = shared.failures, shared.last_success_at
        # They differ if this host got the definition after the task's last fire.
        if shared.has_outcome and counts != (own.failures, own.last_success_at):
            self._learn_outcomes(shared.key, *counts)
        self._engine.fleet_faults.apply(scheduled, shared)
