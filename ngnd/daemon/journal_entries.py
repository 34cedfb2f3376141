"""Each run's start and end, and each row of `events`, in the journal.

The daemon sends these, not the supervisor: journald limits each unit's rate without a word, so a
noisy run would lose its own last entry.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence

from ngnd.core import words
from ngnd.core.audit import AuditEvent, describe_event
from ngnd.core.events import EventListener
from ngnd.core.run import PAUSED, Outcome, Run, TaskState
from ngnd.core.task import Task
from ngnd.core.units import format_duration
from ngnd.system import journal

STARTED = "6e676e64a1f04c1b9d3e57c20b8a4101"
ENDED = "6e676e64a1f04c1b9d3e57c20b8a4102"
SKIPPED = "6e676e64a1f04c1b9d3e57c20b8a4103"
AUDIT = "6e676e64a1f04c1b9d3e57c20b8a4104"

_EVENTS_PER_BATCH = 50  # a new source can bring very many, which must not hold up a tick
_BATCH_DELAY_S = 0.001
_MIN_RETRY_S = 0.01
_MAX_RETRY_S = 5
_CLOSE_TIMEOUT_S = 2


class JournalEntries(EventListener):
    """Writes a structured journal entry when a run starts, ends or is skipped."""

    def __init__(self) -> None:
        self._journal = journal.Journal()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._events: deque[AuditEvent] = deque(maxlen=journal.MAX_WAITING_ENTRIES)

    def add_events(self, events: Sequence[AuditEvent]) -> None:
        self._events += events
        self._flush_soon()

    def started(self, task: Task, run: Run) -> None:
        attempt = f", attempt {run.attempt}" if run.attempt > 1 else ""
        self._send(run, STARTED, journal.INFO, f"started{attempt}")

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        if run.status == "skipped":
            if run.skip_reason != PAUSED or run.fires == 1:
                detail = f" ({run.detail})" if run.detail else ""
                self._send(run, SKIPPED, journal.NOTICE, f"skipped: {run.skip_reason}{detail}")
            return
        took = ""
        if run.started_at and run.ended_at and run.reason != "lost":
            took = f" after {format_duration(max(1, run.ended_at - run.started_at))}"
        if run.status == "success":
            self._send(run, ENDED, journal.INFO, f"succeeded{took}")
        else:
            again = "; it will be tried again" if run.retried else ""
            why = words.failure_cause(run.reason, run.detail or "")
            self._send(run, ENDED, journal.ERROR, f"failed{took}: {why}{again}")

    def _send(self, run: Run, kind: str, priority: int, text: str) -> None:
        entry = journal.fields(
            MESSAGE=f"Run {run.id} {text}",
            MESSAGE_ID=kind,
            PRIORITY=priority,
            NGN_STATUS=run.status,
            NGN_REASON=run.reason,
            NGN_EXIT_CODE=run.exit_code,
            NGN_ATTEMPT=run.attempt,
            NGN_SCHEDULED_FOR=run.scheduled_for,
        )
        self._journal.waiting.append(journal.run_fields(run.task, run.id, run.unit) + entry)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(_BATCH_DELAY_S, self._flush, _MIN_RETRY_S)

    def _flush(self, retry_s: float) -> None:
        """Send the queued entries. While the journal takes none, retry at growing intervals."""
        self._timer = None
        if not self._journal.waiting:
            self._queue_events(_EVENTS_PER_BATCH)
        count_before = len(self._journal.waiting)
        self._journal.flush()
        if not self._journal.waiting:
            if self._events:
                self._flush_soon()
            return
        if len(self._journal.waiting) < count_before:
            retry_s = _MIN_RETRY_S
        self._timer = self._loop.call_later(retry_s, self._flush, min(2 * retry_s, _MAX_RETRY_S))

    def _queue_events(self, limit: int) -> None:
        for _ in range(min(limit, len(self._events))):
            self._journal.waiting.append(_audit_entry(self._events.popleft()))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._queue_events(len(self._events))
        self._journal.close(_CLOSE_TIMEOUT_S)


def _audit_entry(event: AuditEvent) -> bytes:
    """It has no NGN_TASK, so that a task's own entries stay those of its runs."""
    return journal.fields(
        MESSAGE=describe_event(event),
        MESSAGE_ID=AUDIT,
        PRIORITY=journal.WARNING if event.action == "rejected" else journal.NOTICE,
        SYSLOG_IDENTIFIER="ngnd",
        NGN_EVENT=event.action,
        NGN_EVENT_TASK=event.task,
        NGN_ACCOUNT=event.account,
        NGN_LOGIN=event.login,
        NGN_VIA=event.via,
    )
