"""Pausing and resuming tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ngnd.core.run import ALL_TASKS, PAUSED, Pause
from ngnd.core.timing import Instant
from ngnd.engine.runner import Runner
from ngnd.engine.state import EngineContext, RunState, ScheduledTask
from ngnd.engine.ticker import Ticker

_SKIPPED_BY_PAUSE = (RunState.RECOVERED, RunState.WAITING, RunState.QUEUED)


class Pauses:
    """The only writer of `EngineContext.pauses`. A pause also skips the runs that are waiting."""

    def __init__(
        self,
        context: EngineContext,
        tasks: Mapping[str, ScheduledTask],
        ticker: Ticker,
        runner: Runner,
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._ticker = ticker
        self._runner = runner

    def start(self) -> None:
        """Have the pauses that the last scheduler left end at their times."""
        for key, pause in self._context.pauses.items():
            self._schedule_resume(key, pause)

    def pause(self, key: str, pause: Pause) -> None:
        """Pause one task, or with ALL_TASKS every task. Runs that have started go on."""
        affected = self._tasks_named([key])
        for scheduled in affected:
            self._ticker.fire_if_due(scheduled)
        self._context.pauses[key] = pause
        self._context.store.pause(key, pause)
        self._schedule_resume(key, pause)
        for scheduled in affected:
            self._runner.withdraw(scheduled)
            for attempt in reversed(scheduled.fires):
                if not attempt.is_manual and attempt.state in _SKIPPED_BY_PAUSE:
                    self._runner.skip(attempt, PAUSED, pause.reason or None)

    def _schedule_resume(self, key: str, pause: Pause) -> None:
        def expire() -> None:
            if self._context.pauses.get(key) is pause:
                self.resume([key], pause.until)

        if pause.until is not None:
            self._context.timers.add(pause.until, expire)

    def resume(self, keys: Sequence[str], since: Instant | None = None) -> None:
        """End these pauses, as of now or of an earlier time."""
        affected = self._tasks_named(keys)
        for scheduled in affected:
            self._ticker.fire_if_due(scheduled, since)
        for key in keys:
            self._context.pauses.pop(key, None)
            self._context.store.pause(key, None)
        for scheduled in affected:
            if scheduled.task_state.paused_row and not self._context.pause_of(scheduled.task.key):
                scheduled.task_state.paused_row = ()
                self._context.save_task_state(scheduled)

    def _tasks_named(self, keys: Sequence[str]) -> list[ScheduledTask]:
        if ALL_TASKS in keys:
            return list(self._tasks.values())
        return [self._tasks[key] for key in keys if key in self._tasks]
