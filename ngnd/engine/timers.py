"""The engine's timers."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ngnd.core.timing import Instant, Millis


@dataclass(slots=True)
class Timer:
    at: Instant
    action: Callable[[], None] | None
    precise: bool  # a tick, worth waking for to the microsecond
    relative: bool  # a wait, which keeps its length when the clock is set

    def cancel(self) -> None:
        self.action = None


class TimerQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[Instant, int, Timer]] = []
        self._order = itertools.count()
        self._sweep_at = 1024
        self.changed: Callable[[], None] = lambda: None  # the first timer may be another now

    def add(
        self,
        at: Instant,
        action: Callable[[], None],
        *,
        precise: bool = False,
        relative: bool = False,
    ) -> Timer:
        if len(self._heap) > self._sweep_at:
            self._keep([entry for entry in self._heap if entry[2].action])
        timer = Timer(at, action, precise, relative)
        heapq.heappush(self._heap, (at, next(self._order), timer))
        if self._heap[0][2] is timer:
            self.changed()
        return timer

    def first(self) -> Timer | None:
        while self._heap and self._heap[0][2].action is None:
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def run(self, now: Instant) -> None:
        while (timer := self.first()) and timer.at <= now:
            action, timer.action = timer.action, None
            assert action
            action()

    def shift(self, step: Millis) -> None:
        """Move the waits along with a clock step."""
        live = [(order, timer) for _, order, timer in self._heap if timer.action]
        for _, timer in live:
            timer.at += step * timer.relative
        self._keep([(timer.at, order, timer) for order, timer in live])
        self.changed()

    def _keep(self, entries: list[tuple[Instant, int, Timer]]) -> None:
        heapq.heapify(entries)
        self._heap, self._sweep_at = entries, 2 * len(entries) + 1024
