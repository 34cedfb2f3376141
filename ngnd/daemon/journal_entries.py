"""Each run's start and end, in the journal.

The daemon sends these, not the supervisor: journald limits each unit's rate without a word, so a
noisy run would lose its own last entry.
"""

from __future__ import annotations

import asyncio

from ngnd.core import words
from ngnd.core.events import EventListener
from ngnd.core.run import PAUSED, Outcome, Run, TaskState
from ngnd.core.task import Task
from ngnd.core.units import format_duration
from ngnd.system import journal

STARTED = "6e676e64a1f04c1b9d3e57c20b8a4101"
ENDED = "6e676e64a1f04c1b9d3e57c20b8a4102"
SKIPPED = "6e676e64a1f04c1b9d3e57c20b8a4103"


class JournalEntries(EventListener):
    def __init__(self) -> None:
        self._journal = journal.Journal()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def started(self, task: Task, run: Run) -> None:
        attempt = f", attempt {run.attempt}" if run.attempt > 1 else ""
        self._send(run, STARTED, journal.INFO, f"started{attempt}", within=1)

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
            why = words.cause(run.reason, run.detail or "")
            self._send(run, ENDED, journal.ERROR, f"failed{took}: {why}{again}")

    def _send(self, run: Run, kind: str, priority: int, text: str, within: float = 0) -> None:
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
        if self._timer is None or self._loop.time() + within < self._timer.when():
            self._flush_in(within, 0.01)

    def _flush_in(self, wait: float, patience: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(wait, self.flush, patience)

    def flush(self, patience: float = 0.01) -> None:
        """Starts wait for this call, which comes once their tick's jobs are all under way."""
        waiting, before = self._journal.waiting, len(self._journal.waiting)
        self._journal.flush()
        if waiting:
            wait = patience if len(waiting) == before else 0.01
            self._flush_in(wait, min(2 * wait, 5))
        elif self._timer:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        self._journal.close(2)
