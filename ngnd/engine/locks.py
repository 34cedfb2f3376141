"""Named locks: a fire's `exclusive` ones, and those that a job takes through `ctx.lock`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from ngnd.core.run import Run
from ngnd.engine.state import EngineContext

_PRIVATE_PREFIX = "\0"


def private_lock_name(run: Run, name: str) -> str:
    """The name of a lock that only the threads of one run contend for. It is not stored."""
    return f"{_PRIVATE_PREFIX}{run.id} {name}"


class Locks:
    """Knows which run holds each lock, and wakes the waiters for it in order of arrival."""

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._holders: dict[str, Run] = {}
        self._waiters: dict[str, dict[Hashable, Callable[[], None]]] = {}
        self._awaited_name: dict[Hashable, str] = {}  # by waiter

    def is_held(self, name: str) -> bool:
        return name in self._holders

    def first_held(self, names: Iterable[str]) -> str | None:
        return next(filter(self.is_held, names), None)

    def holder(self, name: str) -> Run:
        return self._holders[name]

    def take(self, names: Iterable[str], run: Run) -> None:
        for name in names:
            self._holders[name] = run
            self._store_holder(name, run)

    def release(self, names: tuple[str, ...]) -> None:
        for name in names:
            self._holders.pop(name, None)
            self._store_holder(name, None)
        for name in names:
            while name in self._waiters and not self.is_held(name):
                waiter, on_free = next(iter(self._waiters[name].items()))
                self.stop_waiting(waiter)
                on_free()

    def take_exclusive(self, names: tuple[str, ...], run: Run) -> None:
        """Take a run's `exclusive` locks, and note them in the run for a later scheduler."""
        run.held_locks = names
        self.take(names, run)

    def release_exclusive(self, run: Run) -> None:
        if names := run.held_locks:
            run.held_locks = ()
            self.release(names)

    def wait(self, name: str, waiter: Hashable, on_free: Callable[[], None]) -> None:
        """Call `on_free` once, when the lock is free and it is this waiter's turn."""
        self._waiters.setdefault(name, {})[waiter] = on_free
        self._awaited_name[waiter] = name

    def stop_waiting(self, waiter: Hashable) -> None:
        if (name := self._awaited_name.pop(waiter, None)) is not None:
            del self._waiters[name][waiter]
            if not self._waiters[name]:
                del self._waiters[name]

    def _store_holder(self, name: str, run: Run | None) -> None:
        if not name.startswith(_PRIVATE_PREFIX):
            self._context.store.lock(name, run, self._context.now())
