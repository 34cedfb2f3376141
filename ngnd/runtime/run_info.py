"""`ctx.run`: the time that a run has, and the signal that asks it to stop."""

from __future__ import annotations

import os
import signal
import time
from _thread import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from datetime import timedelta
    from typing import Any, Literal

    from ngnd.core.messages import JobContext

    Duration = str | timedelta | Literal[0]


LOCK_TTL = "60s"
LEASE = "10m"
MAX_BACKOFF = "1d"
# Parsed already, so that a run which uses the defaults does not import the parser.
_DEFAULTS_MS = {LOCK_TTL: 60_000, LEASE: 600_000, MAX_BACKOFF: 86_400_000}
_LONGEST_SLEEP_S = 60  # the deadline is on the wall clock, which may be stepped


def now() -> int:
    """Unix milliseconds."""
    return time.time_ns() // 1_000_000


def duration_ms(duration: object, field: str) -> int:
    """A duration such as "30s", or a timedelta, in milliseconds."""
    if isinstance(duration, str):
        if duration in _DEFAULTS_MS:
            return _DEFAULTS_MS[duration]
        from ngnd.core.units import parse_duration

        try:
            return parse_duration(duration)
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
    if hasattr(duration, "total_seconds"):
        return max(0, round(float(duration.total_seconds()) * 1000))
    if type(duration) not in (int, float):
        raise TypeError(f'{field}: {duration!r} is not a duration; write "30s", or a timedelta')
    if duration:
        raise ValueError(f'{field}: {duration} has no unit; write "{duration}s" or "{duration}ms"')
    return 0


class AbortSignal:
    """A request to wind down. Nothing stops a task that ignores it, until its timeout."""

    def __init__(self, deadline: int | None = None) -> None:
        self._deadline = deadline
        self._terminated = False
        self._wakeup = allocate_lock()  # held until TERM; an Event could deadlock in a handler
        self._wakeup.acquire()
        self._on_terminate: set[Callable[[], object]] = set()  # these wake async waiters

    @property
    def reason(self) -> Literal["terminated", "deadline"] | None:
        if self._terminated:
            return "terminated"
        return "deadline" if self._deadline is not None and now() >= self._deadline else None

    @property
    def aborted(self) -> bool:
        """True from the run's deadline on, or once the run has been sent TERM."""
        return self.reason is not None

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep like `time.sleep`, but no longer than until the abort. Returns `aborted`."""
        end = float("inf") if seconds is None else time.monotonic() + seconds
        while not self.aborted:
            left = min(end - time.monotonic(), _LONGEST_SLEEP_S)
            if left <= 0:
                break
            if self._deadline is not None:
                left = min(left, max(self._deadline - now(), 0) / 1000)
            if self._wakeup.acquire(timeout=left):
                self._wakeup.release()
        return self.aborted

    def __await__(self) -> Generator[Any, None, str]:
        """`await signal` waits for the abort without blocking the loop, and gives its reason."""
        return self._wait_on_loop().__await__()

    async def _wait_on_loop(self) -> str:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(woken.set)

        self._on_terminate.add(wake)
        try:
            while (reason := self.reason) is None:
                left_s = float("inf") if self._deadline is None else (self._deadline - now()) / 1000
                timer = loop.call_later(min(left_s, _LONGEST_SLEEP_S), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
                woken.clear()
            return reason
        finally:
            self._on_terminate.discard(wake)

    def _terminate(self, *_: object) -> None:
        if not self._terminated:
            self._terminated = True
            self._wakeup.release()
            for wake in list(self._on_terminate):
                wake()


class RunInfo:
    """`ctx.run`: the run's id, times and abort signal. Times are Unix milliseconds."""

    def __init__(self, context: JobContext) -> None:
        self.id: int = context["run_id"]
        self.scheduled_at: int = context["scheduled_for"]
        self.next_at: int | None = context["next_at"]
        self.signal: AbortSignal = AbortSignal(context["slot_end"])
        self._budget_ms = context["budget"]
        self._unawaited: set[object] = set()  # `work` calls made in async code, and not yet begun

    @property
    def deadline(self) -> int | None:
        """The earlier of the start plus `budget`, and shortly before the next fire."""
        return self.signal._deadline

    def _start_budget(self) -> None:
        if self._budget_ms is not None:
            end = now() + self._budget_ms
            self.signal._deadline = min(end, self.deadline or end)


def abort_on_term(abort: AbortSignal) -> None:
    """Have SIGTERM set `abort` instead of ending this process."""
    if callable(signal.getsignal(signal.SIGTERM)):
        return  # a preloaded module has its own handler, which would have replaced this one
    handler = abort._terminate
    signal.signal(signal.SIGTERM, handler)

    # A forked child must die of TERM as usual, or multiprocessing cannot end it. TERM is blocked
    # during the fork, so that it cannot arrive before the child has reset the handler.
    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=in_child,
    )
