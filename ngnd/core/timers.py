"""A queue of timers that has no clock of its own: its owner says what time it is."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ngnd.core.timing import Instant, Millis

# Cancelled timers stay in the heap until it has doubled and grown by this many entries.
_COMPACTION_SLACK = 1024


@dataclass(slots=True)
class Timer:
    """An action that is waiting for its time in a `TimerQueue`."""

    at: Instant
    action: Callable[[], None] | None  # None once it has run or been cancelled
    precise: bool  # a tick, worth waking for to the microsecond
    relative: bool  # a delay, which keeps its length when the clock is set

    def cancel(self) -> None:
        self.action = None


class TimerQueue:
    """Runs actions in order of time. Those with the same time run in the order they were added.

    With `tick_step_ms`, each precise timer is put off until a multiple of that step.
    """

    def __init__(self, tick_step_ms: Millis | None = None) -> None:
        self.changed: Callable[[], None] = lambda: None  # called when the first timer may differ
        self._tick_step_ms = tick_step_ms
        self._heap: list[tuple[Instant, int, Timer]] = []
        self._order = itertools.count()
        self._compact_above = _COMPACTION_SLACK

    def add(
        self,
        at: Instant,
        action: Callable[[], None],
        *,
        precise: bool = False,
        relative: bool = False,
    ) -> Timer:
        if len(self._heap) > self._compact_above:
            self._rebuild()
        if precise and self._tick_step_ms:
            at = _round_up(at, self._tick_step_ms)
        timer = Timer(at, action, precise, relative)
        heapq.heappush(self._heap, (at, next(self._order), timer))
        if self._heap[0][2] is timer:
            self.changed()
        return timer

    def first(self) -> Timer | None:
        """The next timer to run."""
        while self._heap and self._heap[0][2].action is None:
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def run(self, now: Instant) -> None:
        """Run every timer that is due, including any that those add."""
        while (timer := self.first()) and timer.at <= now:
            action, timer.action = timer.action, None
            assert action
            action()

    def shift(self, step: Millis) -> None:
        """Move the relative timers along with a clock step."""
        for _, _, timer in self._heap:
            if timer.action and timer.relative:
                timer.at += step
        self._rebuild()
        self.changed()

    def _rebuild(self) -> None:
        """Sort the timers by their present times, and drop the cancelled ones."""
        self._heap = [(timer.at, order, timer) for _, order, timer in self._heap if timer.action]
        heapq.heapify(self._heap)
        self._compact_above = 2 * len(self._heap) + _COMPACTION_SLACK


def _round_up(at: Instant, step: Millis) -> Instant:
    return (at + step - 1) // step * step
