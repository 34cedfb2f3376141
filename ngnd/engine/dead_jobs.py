"""Keeps each task's list of queues, and makes a fault of their dead jobs."""

from __future__ import annotations

from ngnd.core.faults import DEAD, Fault
from ngnd.core.queues import MAX_QUEUES_PER_TASK, QueueCount, describe_dead_jobs
from ngnd.engine.faults import FaultTracker, find_fault
from ngnd.engine.state import EngineContext, ScheduledTask

# The run that reports dead jobs may yet reopen or prune them, so it has this long, or to its end.
RUN_GRACE_MS = 60_000

# The task's user, the file and the name. What one user's job says cannot clear another's fault.
_QueueId = tuple[str | None, str, str]


class DeadJobTracker:
    """The only writer of `TaskState.queues`.

    Many tasks may open one queue, but its dead jobs are the fault of one: the first to report them.
    A count from any of them updates that task's.
    """

    def __init__(self, context: EngineContext, faults: FaultTracker) -> None:
        self._context = context
        self._faults = faults
        self._owners: dict[_QueueId, ScheduledTask] = {}  # of the queues that have dead jobs
        self._counted_at: dict[_QueueId, int] = {}

    def task_defined(self, scheduled: ScheduledTask) -> None:
        for queue in scheduled.task_state.queues:
            if queue.dead:
                self._owners[_queue_id(scheduled, queue)] = scheduled

    def counted(
        self, scheduled: ScheduledTask, queue: QueueCount, at: int, run_id: int | None = None
    ) -> None:
        """Take a count that was made at that time, by a run of the task or for `ngn queue`."""
        queue_id = _queue_id(scheduled, queue)
        if find_queue(scheduled, queue) is None:
            self._store(scheduled, queue, QueueCount(queue.path, queue.name))
        if at < self._counted_at.get(queue_id, 0) <= self._context.now():
            return  # it was overtaken by a later count
        owner = self._owners.pop(queue_id, scheduled)
        if owner is not scheduled and not (owner.defined and owner.task.enabled):
            self._update(owner, QueueCount(queue.path, queue.name), None)
            owner = scheduled
        if queue.dead:
            self._owners[queue_id] = owner
        if queue.dead or queue_id in self._counted_at:
            self._counted_at[queue_id] = at
        self._update(owner, queue, run_id if owner is scheduled else None)

    def forget(self, scheduled: ScheduledTask, queue: QueueCount) -> None:
        """The queue's database is gone."""
        self.counted(scheduled, QueueCount(queue.path, queue.name), self._context.now())
        self._store(scheduled, queue, None)

    def run_ended(self, scheduled: ScheduledTask, run_id: int) -> None:
        fault, now = find_fault(scheduled, DEAD), self._context.now()
        if fault and fault.run_id == run_id and fault.at > now:
            self._faults.put(scheduled, fault._replace(at=now))

    def _update(self, scheduled: ScheduledTask, queue: QueueCount, run_id: int | None) -> None:
        before = find_queue(scheduled, queue) or QueueCount(queue.path, queue.name)
        if queue == before:
            return
        self._store(scheduled, queue, queue)
        fault, now = find_fault(scheduled, DEAD), self._context.now()
        detail = describe_dead_jobs(scheduled.task_state.queues)
        more_have_died = queue.died_at > before.died_at or queue.dead > before.dead
        if not detail:
            self._faults.clear(scheduled, DEAD)
        elif fault is None or (fault.is_acknowledged and more_have_died):
            at = now + RUN_GRACE_MS if run_id is not None and fault is None else now
            self._faults.put(scheduled, Fault(DEAD, now, at, detail, run_id))
        else:
            self._faults.put(scheduled, fault._replace(detail=detail))

    def _store(self, scheduled: ScheduledTask, old: QueueCount, new: QueueCount | None) -> None:
        state, replaced = scheduled.task_state, find_queue(scheduled, old)
        queues = [each for each in state.queues if each is not replaced]
        if len(queues) >= MAX_QUEUES_PER_TASK:  # the oldest of those with the fewest dead goes
            queues.remove(min(queues, key=lambda each: each.dead))
        state.queues = (*queues, new) if new else tuple(queues)
        self._context.save_task_state(scheduled)


def _queue_id(scheduled: ScheduledTask, queue: QueueCount) -> _QueueId:
    return scheduled.task.user, queue.path, queue.name


def find_queue(scheduled: ScheduledTask, queue: QueueCount) -> QueueCount | None:
    for each in scheduled.task_state.queues:
        if (each.path, each.name) == (queue.path, queue.name):
            return each
    return None
