"""Named locks: a fire's `exclusive` ones, and those that a job takes through `ctx.lock`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ngnd.core.run import Run
from ngnd.core.timers import Timer
from ngnd.engine.state import Attempt, EngineContext

if TYPE_CHECKING:
    from ngnd.core.messages import Message

INNER = "\0"  # marks a lock that only the threads of one run contend for


class Locks:
    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._held: dict[str, Run] = {}
        self._waiters: dict[str, dict[Hashable, Callable[[], None]]] = {}
        self._waiting_on: dict[Hashable, str] = {}

    def busy(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._held), None)

    def holder(self, name: str) -> Run:
        return self._held[name]

    def take(self, names: Iterable[str], run: Run) -> None:
        for name in names:
            self._held[name] = run
            self._note(name, run)

    def wait(self, name: str, who: Hashable, try_again: Callable[[], None]) -> None:
        self._waiters.setdefault(name, {})[who] = try_again
        self._waiting_on[who] = name

    def stop_waiting(self, who: Hashable) -> None:
        if (name := self._waiting_on.pop(who, None)) is not None:
            del self._waiters[name][who]
            if not self._waiters[name]:
                del self._waiters[name]

    def release(self, names: tuple[str, ...]) -> None:
        for name in names:
            self._held.pop(name, None)
            self._note(name, None)
        for name in names:
            while name in self._waiters and name not in self._held:
                who, try_again = next(iter(self._waiters[name].items()))
                self.stop_waiting(who)
                try_again()

    def _note(self, name: str, run: Run | None) -> None:
        if not name.startswith(INNER):
            self._context.store.lock(name, run, self._context.now())


@dataclass(slots=True, eq=False)
class Request:
    name: str
    granted: bool = False
    patience: Timer | None = None


class JobLocks:
    """Serves `ctx.lock`."""

    def __init__(self, context: EngineContext, locks: Locks) -> None:
        self._context = context
        self._locks = locks
        self._requests: dict[int, dict[int, Request]] = {}

    def lock(self, attempt: Attempt, message: Message) -> None:
        run, number, wait = attempt.run, message["id"], message["wait"]
        name = message["name"]
        request = Request(f"{INNER}{run.id} {name}" if name in run.holds else name)
        self._requests.setdefault(run.id, {})[number] = request

        def answer(granted: bool) -> None:
            if request.patience:
                request.patience.cancel()
            if attempt.handle and not message.get("held"):
                attempt.handle.answer(number, granted)

        def give_up() -> None:
            self.unlock(run.id, number)
            answer(False)

        def try_now() -> None:
            if self._locks.busy([request.name]):
                self._locks.wait(request.name, request, try_now)
            else:
                self._locks.take([request.name], run)
                request.granted = True
                answer(True)

        try_now()
        if not request.granted and wait is not None:
            until = self._context.now() + wait
            request.patience = self._context.timers.add(until, give_up, relative=True)

    def unlock(self, run_id: int, number: int) -> None:
        if request := self._requests.get(run_id, {}).pop(number, None):
            self._drop(request)

    def forget(self, run_id: int) -> None:
        requests = self._requests.pop(run_id, {}).values()
        for request in sorted(requests, key=lambda request: request.granted):
            self._drop(request)

    def _drop(self, request: Request) -> None:
        if request.patience:
            request.patience.cancel()
        self._locks.stop_waiting(request)
        if request.granted:
            self._locks.release((request.name,))
