"""The `max_running` limit."""

from __future__ import annotations

from collections.abc import Callable

from ngnd.engine.state import Attempt, EngineContext


class RunSlots:
    """Counts the runs that hold one of the `max_running` slots, and queues those that want one."""

    def __init__(self, context: EngineContext, on_free: Callable[[Attempt], None]) -> None:
        self._context = context
        self._on_free = on_free  # called with a waiting run when there is a slot for it
        self._holders: set[Attempt] = set()
        self._waiting: dict[Attempt, None] = {}  # an ordered set
        self._waking = False

    @property
    def has_free(self) -> bool:
        limit = self._context.max_running
        return limit is None or len(self._holders) < limit

    def is_held_by(self, attempt: Attempt) -> bool:
        return attempt in self._holders

    def take(self, attempt: Attempt) -> None:
        self._holders.add(attempt)

    def wait(self, attempt: Attempt) -> None:
        self._waiting[attempt] = None

    def release(self, attempt: Attempt) -> None:
        """Give up a slot, or a place in the queue. Call `wake_waiters` afterwards."""
        self._holders.discard(attempt)
        self._waiting.pop(attempt, None)

    def wake_waiters(self) -> None:
        if self._waking:  # a woken run was skipped at once; the loop below goes on to the next
            return
        self._waking = True
        try:
            while self._waiting and self.has_free:
                attempt = next(iter(self._waiting))
                del self._waiting[attempt]
                self._on_free(attempt)
        finally:
            self._waking = False
