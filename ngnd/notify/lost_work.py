"""Alerts on work that was lost though its run may have succeeded, such as a queue's dead jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from ngnd.core.faults import DEAD, INCOMPLETE, LOST_WORK, Fault
from ngnd.core.task import Task
from ngnd.core.timers import Timer, TimerQueue
from ngnd.notify.alert import AlertEvent, AlertFactory, SendAlert
from ngnd.notify.notes import AlertNotes, ReportedFault
from ngnd.notify.outbox import AlertOutbox

# By kind of fault: the alert's event, and what follows the task's key at the start and at the end.
_WORDS: dict[str, tuple[AlertEvent, str, str]] = {
    DEAD: ("dead", "has dead jobs", "has no dead jobs now"),
    INCOMPLETE: ("incomplete", "left work undone", "has recovered"),
}


class LostWorkRules:
    """Sends the first alert, the reminders and the recovery for each such fault.

    Unlike `Incidents`, they outlast a success. `tasks` has the tasks with `notify`.
    """

    def __init__(
        self, outbox: AlertOutbox, alerts: AlertFactory, send: SendAlert, tasks: Mapping[str, Task]
    ) -> None:
        self._now = outbox.now
        self._notes = AlertNotes(outbox)
        self._alerts = alerts
        self._send = send
        self._tasks = tasks
        self._timers = TimerQueue()
        self._reminders: dict[tuple[str, str], Timer] = {}  # by task key and kind

    def check(self) -> int | None:
        """Send the reminders that are due. Returns when to check again."""
        self._timers.run(self._now())
        timer = self._timers.first()
        return timer.at if timer else None

    def raised(self, key: str, fault: Fault) -> None:
        """Also called when the fault changes, and after a restart."""
        reported = self._notes.reported_fault(key, fault.kind)
        if reported and reported.since == fault.since:
            self._plan_reminder(key, fault, reported.at)
        else:
            self._report(key, fault, is_reminder=False)

    def cleared(self, key: str, kind: str) -> None:
        task, reported = self._tasks.get(key), self._notes.reported_fault(key, kind)
        self._forget(key, kind)
        if reported and task and task.notify and task.notify.recovery:
            alert = self._alerts.create("recovery", f"{key} {_WORDS[kind][2]}", task=key)
            self._send(task.notify.to, alert)

    def acknowledged(self, key: str, kinds: Sequence[str]) -> None:
        for kind in kinds:
            self._cancel_reminder(key, kind)

    def task_removed(self, key: str) -> None:
        for kind in LOST_WORK:
            self._forget(key, kind)

    def _report(self, key: str, fault: Fault, *, is_reminder: bool) -> None:
        task = self._tasks.get(key)
        if not (task and task.notify and task.enabled):
            return
        event, words, _ = _WORDS[fault.kind]
        summary, lines = f"{key} {words}", [fault.detail]
        if fault.kind == DEAD:
            lines.append(f"To see them: {self._alerts.command_line('queue', 'show', 'QUEUE')}")
        if is_reminder:
            summary = f"reminder: {summary}"
            lines.append(f"To end these reminders: {self._alerts.command_line('ack', key)}")
        alert = self._alerts.create(event, summary, "\n".join(lines), task=key, run_id=fault.run_id)
        self._send(task.notify.to, alert)
        self._notes.set_reported_fault(key, fault.kind, ReportedFault(fault.since, self._now()))
        self._plan_reminder(key, fault, self._now())

    def _plan_reminder(self, key: str, fault: Fault, reported_at: int) -> None:
        self._cancel_reminder(key, fault.kind)
        task = self._tasks.get(key)
        if task and task.notify and task.notify.repeat:
            remind = partial(self._report, key, fault, is_reminder=True)
            due_at = reported_at + task.notify.repeat
            self._reminders[key, fault.kind] = self._timers.add(due_at, remind)

    def _cancel_reminder(self, key: str, kind: str) -> None:
        if timer := self._reminders.pop((key, kind), None):
            timer.cancel()

    def _forget(self, key: str, kind: str) -> None:
        self._cancel_reminder(key, kind)
        self._notes.set_reported_fault(key, kind, None)
