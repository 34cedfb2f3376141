"""Putting supervisors into scopes, and clearing the scopes that they leave in a bad way.

systemd is asked without waiting for a reply or a signal, which would cost more than the scope: the
cgroup tree shows when a process has arrived. Only if one does not is systemd asked why.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ngnd.core.launch import Launch
from ngnd.executor.specs import scope_properties
from ngnd.system import clock, scope
from ngnd.system.threads import ThreadPool

HURRIED, AT_LEISURE = 0.002, 0.025  # seconds before a look, as the tick is near or far
PER_MOVE = 0.0003  # and at least this for each, or looking would keep a processor busy
SUSPICION = 0.1  # seconds without an arrival, after which to ask why
RETRY_AFTER, RETRY_FOR = 0.25, 90  # seconds, while systemd or the bus is away
TRIES = 3  # scopes that systemd may agree to, and then fail to start
SHUTDOWN = ("TransactionIsDestructive", "ShuttingDown")


@dataclass(slots=True, eq=False)
class Move:
    """A process on its way into a scope."""

    launch: Launch
    pid: int
    alive: Callable[[], bool]
    done: Callable[[str | None], None]  # with the reason, if it got no scope
    since: float
    unit: str
    tries: int = 0


class Scopes:
    def __init__(self, manager: scope.Manager) -> None:
        self._manager = manager
        self._loop = asyncio.get_running_loop()
        self._calls = ThreadPool("ngn-dbus", alone=True)
        self._moves: dict[Move, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._inquiring = False
        self._quiet_since = self._inquire_at = 0.0
        self._suffixes = itertools.count()

    def place(self, move: Move) -> None:
        self._manager.ask_for_scope(move.unit, scope_properties(move.launch, move.pid))
        self._moves[move] = None
        self._quiet_since = self._loop.time()
        self._look_later()

    def _look_later(self) -> None:
        if self._moves and self._timer is None:
            left = (min(move.launch.run.due_at for move in self._moves) - clock.now()) / 1000
            quiet = min(self._loop.time() - self._quiet_since, SUSPICION)
            wait = max(HURRIED, PER_MOVE * len(self._moves), min(left / 10, AT_LEISURE), quiet / 2)
            self._timer = self._loop.call_later(wait, self._look)

    def _look(self) -> None:
        self._timer, now = None, self._loop.time()
        for move in list(self._moves):
            if self._manager.holds(move.unit, move.pid):
                self._quiet_since = now
                self._finish(move, None)
        overdue = [move for move in self._moves if now - move.since > SUSPICION]
        if overdue and not self._inquiring and now >= self._inquire_at:
            self._inquiring = True
            inquiry = functools.partial(self._inquire, overdue)
            self._calls.submit(inquiry, functools.partial(self._inquired, overdue))
        self._look_later()

    def _inquire(self, moves: list[Move]) -> dict[Move, scope.BusError]:
        """On the thread: ask again, for each that systemd has no job for, and hear its answer."""
        busy, refusals = self._manager.busy_units(), {}
        for move in moves:
            if move.unit in busy or move not in self._moves or not move.alive():
                continue
            if not self._manager.holds(move.unit, move.pid) and move in self._moves:
                try:
                    self._manager.start_scope(move.unit, scope_properties(move.launch, move.pid))
                    move.tries += 1
                except scope.BusError as error:
                    refusals[move] = error
        return refusals

    def _inquired(
        self, moves: list[Move], refusals: dict[Move, scope.BusError], error: BaseException | None
    ) -> None:
        now = self._loop.time()
        self._inquiring, self._inquire_at = False, now + RETRY_AFTER
        for move in filter(self._moves.__contains__, moves):
            refusal = error or refusals.get(move)
            name = refusal.name if isinstance(refusal, scope.BusError) else ""
            if not move.alive():
                self._finish(move, None)
            elif name in SHUTDOWN:  # left unclaimed, the fire can still run after the boot
                move.since = now + 1
            elif name not in (*scope.AWAY, "UnitExists") or now - move.since > RETRY_FOR:
                self._finish(move, str(refusal or "it is waiting for other units"))
            elif move.tries > TRIES:
                self._finish(move, f"it failed to start; see journalctl -u {move.unit}")
            elif name == "UnitExists":  # another scheduler's
                run = move.launch.run
                move.unit = scope.unit_name(run.task, run.id, next(self._suffixes))
                self.place(move)

    def _finish(self, move: Move, refusal: str | None) -> None:
        del self._moves[move]
        move.done(refusal)

    def empty(self, unit: str, then: Callable[[], None]) -> None:
        """Kill until systemd says that there is nothing left to kill."""

        def answered(_: object, error: BaseException | None) -> None:
            if isinstance(error, scope.BusError) and error.name not in scope.AWAY:
                then()
            else:
                self._loop.call_later(RETRY_AFTER, self.empty, unit, then)

        self._calls.submit(functools.partial(self._manager.kill, unit), answered)

    def stop_empty_ones(self) -> None:
        def look_again(suspects: set[str]) -> None:
            for unit in suspects & self._manager.empty_scopes():  # so not one that is being made
                self._manager.stop(unit)

        self._loop.call_later(2, look_again, self._manager.empty_scopes())

    def close(self) -> None:
        self._moves.clear()
        self._calls.close()
        self._manager.close()
