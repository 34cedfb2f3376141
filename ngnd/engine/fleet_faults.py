"""The faults that depend on other hosts: dropped fires, acknowledgements, and unmatched `hosts`."""

from __future__ import annotations

from ngnd.core.faults import BEHIND, FAILING, STALE, Fault
from ngnd.core.fleet import Acknowledgement, SharedTaskState, shared_behind_fault
from ngnd.core.hosts import no_host_detail
from ngnd.core.run import NO_HOST
from ngnd.core.words import skip_explanation
from ngnd.engine.faults import FaultTracker, find_fault
from ngnd.engine.state import EngineContext, ScheduledTask

HOST_RESTART_ALLOWANCE_MS = 15_000  # for the only host that matches a task to start, or restart


class FleetFaults:
    """Gives a shared task the state that the coordinator has for it, through the `FaultTracker`.

    What this host made of its own skipped fires stands only until the coordinator has them.
    """

    def __init__(self, context: EngineContext, faults: FaultTracker) -> None:
        self._context = context
        self._faults = faults

    def apply(self, scheduled: ScheduledTask, shared: SharedTaskState) -> None:
        self._apply_drops(scheduled, shared)
        for kind, ack in shared.acks.items():
            if self._is_covered(scheduled, kind, ack, shared):
                self._faults.apply_acknowledgement(scheduled, kind, ack.at, ack.reason)

    def _apply_drops(self, scheduled: ScheduledTask, shared: SharedTaskState) -> None:
        current = find_fault(scheduled, BEHIND)
        if (drops := shared.drops) is None:
            if current and current.fires:
                self._faults.clear(scheduled, BEHIND)
                self.check_hosts(scheduled)
            return
        timed_by = drops.upstream if drops.upstream_skip_reason else None
        next_fire = self._faults.fire_after(scheduled, drops.latest, timed_by)
        fault = shared_behind_fault(shared, next_fire, scheduled.task.jitter)
        if current and current.is_active(self._context.now()) and not fault.is_acknowledged:
            fault = fault._replace(at=min(fault.at, current.at))  # so it stays in force
        if current and current.fires == fault.fires and current.detail.startswith(fault.detail):
            fault = fault._replace(detail=current.detail)  # this host may have added advice
        if fault == current:
            return
        self._faults.put(scheduled, fault)
        if fault.is_acknowledged and current and not current.is_acknowledged:
            self._context.publish(lambda listener: listener.acknowledged(scheduled.task, [fault]))

    def _is_covered(
        self, scheduled: ScheduledTask, kind: str, ack: Acknowledgement, shared: SharedTaskState
    ) -> bool:
        """Whether the task has a fault of this kind that is no newer than the acknowledgement."""
        fault = find_fault(scheduled, kind)
        if kind == FAILING:
            return fault is None and shared.failures > 0 and shared.failed_at <= ack.at
        if fault is None or fault.is_acknowledged or (kind == BEHIND and fault.fires):
            return False
        # Each host notices these at a slightly different time.
        return fault.since < ack.at if kind in (STALE, BEHIND) else fault.at <= ack.at

    def check_hosts(self, scheduled: ScheduledTask) -> None:
        """A task is `behind` while no live host may run it, whether or not a fire has come."""
        context, task = self._context, scheduled.task
        current = find_fault(scheduled, BEHIND)
        if (current and current.fires) or context.live_hosts is None:
            return
        if not (scheduled.defined and context.lacks_host(task)):
            self._faults.clear(scheduled, BEHIND)
            return
        detail = skip_explanation(NO_HOST, no_host_detail(task.hosts))
        if current is None or current.detail != detail:
            now = context.now()
            at = now + HOST_RESTART_ALLOWANCE_MS if context.shared else now
            first_host = min((host.name for host in context.live_hosts), default=context.host)
            elsewhere = first_host != context.host
            self._faults.put(scheduled, Fault(BEHIND, now, at, detail, elsewhere=elsewhere))
