"""Drives an engine by the real clock, on an asyncio loop."""

from __future__ import annotations

import asyncio
import time

from ngnd.engine.engine import Engine
from ngnd.system import clock

EARLY = 300_000  # ns: waking takes about this long, so wake before a tick and watch it come
STEP = 100  # ms: a smaller change of the clock changes no plan


class Loop:
    def __init__(self, engine: Engine, early: int = EARLY) -> None:
        self._engine, self._early = engine, early
        self._timers = engine.context.timers
        self._loop = asyncio.get_running_loop()
        self._alarm = clock.Alarm()
        self._offset = clock.offset()
        self._timers.changed = self._arm_soon
        self._arming: asyncio.Handle | None = None
        self._ringing = False
        self._loop.add_reader(self._alarm.fd, self._ring)
        self._arm()

    def close(self) -> None:
        self._timers.changed = lambda: None
        if self._arming:
            self._arming.cancel()
        self._loop.remove_reader(self._alarm.fd)
        self._alarm.close()

    def _arm_soon(self) -> None:
        if not (self._arming or self._ringing):
            self._arming = self._loop.call_soon(self._arm)

    def _arm(self) -> None:
        self._arming = None
        timer = self._timers.first()
        self._alarm.set(timer.at * 1_000_000 - self._early * timer.precise if timer else None)
        self._notice_step()

    def _notice_step(self) -> None:
        if abs(clock.offset() - self._offset) > STEP:
            # Read again: a process held up between the two clocks sees a step that is not there.
            offset = clock.offset()
            step, self._offset = offset - self._offset, offset
            self._engine.clock_stepped(step)

    def _ring(self) -> None:
        self._alarm.clear()
        self._ringing = True
        try:
            self._run()
        finally:
            self._ringing = False
            if not self._arming:
                self._arm()

    def _run(self) -> None:
        self._notice_step()
        if timer := self._timers.first():
            tick = timer.at * 1_000_000
            while 0 < tick - time.time_ns() <= self._early:
                pass
            self._timers.run(clock.now())
