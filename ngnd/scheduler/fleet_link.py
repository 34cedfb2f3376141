"""Passing what the coordinator learns of other hosts to the engine, and back."""

from __future__ import annotations

from collections.abc import Sequence

from ngnd.core.events import EventListener
from ngnd.core.fleet import OfferedFire, SharedTaskState
from ngnd.core.hosts import Host
from ngnd.core.run import Pause
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.engine.engine import Engine
from ngnd.fleet.coordinator import DatabaseCoordinator
from ngnd.fleet.listener import FleetListener
from ngnd.scheduler.config import SchedulerObserver
from ngnd.scheduler.key_mover import KeyMover


class FleetLink(EventListener, FleetListener):
    """Passes the coordinator's events to the engine, and has it read each task that is loaded."""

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
        fleet.listener = self
        fleet.hosts_of = lambda key: engine.tasks[key].task.hosts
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

    # FleetListener

    def kill_requested(self, fire_id: int) -> None:
        self._engine.kill(run_id=fire_id, detail="killed from another host")

    def pause_changed(self, key: str, pause: Pause | None) -> None:
        if pause is None:
            self._engine.resume([key])
        else:
            self._engine.pause(key, pause)
        self._observer.pauses_changed()

    def fire_lost(self, key: str, fire: Instant, details: str, failures: int) -> None:
        self._observer.remote_run_lost(key, details, failures)
        self._engine.fleet.remote_fire_lost(key, fire)

    def fire_offered(self, offer: OfferedFire) -> None:
        self._engine.fleet.accept_offer(offer)

    def live_hosts_changed(self, hosts: Sequence[Host]) -> None:
        self._engine.fleet.set_live_hosts(hosts)

    def health_changed(self, error: str | None) -> None:
        self._observer.health_changed("coordinator", error)

    def outage_ended(self) -> None:
        self._engine.coordinator_is_back()

    def outcomes_changed(self, key: str, failures: int, last_success_at: Instant | None) -> None:
        if task_state := self._engine.fleet.apply_remote_state(key, failures, last_success_at):
            self._observer.remote_run_ended(key, task_state)

    def shared_state_read(self, shared: SharedTaskState) -> None:
        scheduled = self._engine.tasks.get(shared.key)
        if not (scheduled and scheduled.defined) or scheduled.task.each_host:
            return
        own = scheduled.task_state
        counts = shared.failures, shared.last_success_at
        # They differ if this host got the definition after the task's last fire.
        if shared.has_outcome and counts != (own.failures, own.last_success_at):
            self.outcomes_changed(shared.key, *counts)
        self._engine.fleet.apply_shared_faults(shared)
