"""Drives an engine by the real clock, on an asyncio loop."""

from __future__ import annotations

import asyncio
import time

from ngnd.engine.engine import Engine
from ngnd.system import clock

BUSY_WAIT_NS = 300_000  # about as long as the process takes to wake up
MIN_CLOCK_STEP_MS = 100  # a smaller change of the clock is ignored
NS_PER_MS = 1_000_000


class ClockDriver:
    """Runs an engine's timers on time, and tells it when the system clock has been set.

    With `busy_wait` it wakes just before each tick and spins, so that jobs start more promptly.
    """

    def __init__(self, engine: Engine, *, busy_wait: bool) -> None:
        self._engine = engine
        self._busy_wait_ns = BUSY_WAIT_NS if busy_wait else 0
        self._timers = engine.context.timers
        self._loop = asyncio.get_running_loop()
        self._alarm = clock.Alarm()
        self._offset = clock.offset()
        self._time_suspended = clock.time_suspended()
        self._timers.changed = self._arm_soon
        self._pending_arm: asyncio.Handle | None = None
        self._in_alarm = False
        self._loop.add_reader(self._alarm.fd, self._on_alarm)
        self._arm()

    def close(self) -> None:
        self._timers.changed = lambda: None
        if self._pending_arm:
            self._pending_arm.cancel()
        self._loop.remove_reader(self._alarm.fd)
        self._alarm.close()

    def _arm_soon(self) -> None:
        if not (self._pending_arm or self._in_alarm):
            self._pending_arm = self._loop.call_soon(self._arm)

    def _arm(self) -> None:
        self._pending_arm = None
        wake_at_ns = None
        if timer := self._timers.first():
            wake_at_ns = timer.at * NS_PER_MS
            if timer.precise:
                wake_at_ns -= self._busy_wait_ns
        self._alarm.set(wake_at_ns)
        self._check_for_clock_step()

    def _check_for_clock_step(self) -> None:
        if abs(clock.offset() - self._offset) > MIN_CLOCK_STEP_MS:
            # Read it again: a delay between reading the two clocks looks like a step too.
            offset = clock.offset()
            step, self._offset = offset - self._offset, offset
            earlier, self._time_suspended = self._time_suspended, clock.time_suspended()
            self._engine.clock_stepped(step, suspended=self._time_suspended - earlier)

    def _on_alarm(self) -> None:
        self._alarm.clear()
        self._in_alarm = True
        try:
            self._run_timers()
        except Exception as error:  # the loop logs it, but a fire may have been lost
            self._engine.context.internal_error = f"{type(error).__name__} in a timer"
            raise
        finally:
            self._in_alarm = False
            if not self._pending_arm:
                self._arm()

    def _run_timers(self) -> None:
        self._check_for_clock_step()
        if timer := self._timers.first():
            due_ns = timer.at * NS_PER_MS
            while 0 < due_ns - time.time_ns() <= self._busy_wait_ns:
                pass
            self._timers.run(clock.now())
