"""When the store's next batch is written."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

_IDLE_AFTER_S = 0.2
_TIMER_SLACK_S = 0.002  # the timer is not moved for less than this


class BatchTimer:
    """Calls `submit` at the earliest deadline that any write in the batch has asked for."""

    def __init__(self, submit: Callable[[], None]) -> None:
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._submitted_at = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether the last batch was long ago, so that no others are likely to follow a write."""
        return self._loop.time() - self._submitted_at > _IDLE_AFTER_S

    def submit_within(self, delay_s: float) -> None:
        """Even with no delay, this waits for the loop: one engine step is one transaction."""
        when = self._loop.time() + delay_s
        if self._timer is None or when < self._timer.when() - _TIMER_SLACK_S:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self.submit_now)

    def submit_now(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._submitted_at = None, self._loop.time()
        self._submit()
