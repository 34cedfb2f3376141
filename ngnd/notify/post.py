"""Getting letters out. Each channel, and each task's pings, is a lane with one letter under way."""

from __future__ import annotations

import heapq
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ngnd.notify.outbox import Outbox, Slip
from ngnd.notify.senders import (
    ContentError,
    DeclinedError,
    FinalError,
    PartlyError,
    UndeliveredError,
)

log = logging.getLogger("ngnd")

PING = "ping "  # and a key; no channel's name has a space
ONLY = ", for "  # between a channel and a recipient who is owed what the others have had
MAX_LETTERS, MAX_BYTES = 10_000, 32 << 20  # waiting for one channel
MAX_PINGS = 4  # waiting for one task: newer news makes older needless
MAX_WAIT = 300_000
_AT_ONCE = 8  # letters under way to one server

# For a letter: the server that it goes to, and the call that sends it. None if it is not wanted.
Route = Callable[[str, Any], tuple[str, Callable[[], None]] | None]


@dataclass(slots=True)
class Lane:
    name: str
    slips: deque[Slip] = field(default_factory=deque)
    size: int = 0
    due: int | None = None
    busy: bool = False  # its first letter is under way, or waits for its server's turn
    failures: int = 0
    error: str | None = None
    dropped: int = 0


class Post:
    def __init__(
        self, outbox: Outbox, route: Route, call_soon: Callable[[Callable[[], None]], None]
    ) -> None:
        self._outbox, self._route, self._call_soon = outbox, route, call_soon
        self._lanes: dict[str, Lane] = {}
        self._ailing: dict[str, Lane] = {}
        self._refused: dict[str, tuple[int, str]] = {}  # by lane: how many were given up, and why
        self._timers: list[tuple[int, str]] = []
        self._under_way: Counter[str] = Counter()
        self._turns: dict[str, deque[Lane]] = {}

    @property
    def busy(self) -> bool:
        return self._under_way.total() > 0

    def add(self, slip: Slip) -> None:
        lane = self._lanes.setdefault(slip.lane, Lane(slip.lane))
        lane.slips.append(slip)
        lane.size += slip.size
        most = MAX_PINGS if slip.kind == "ping" else MAX_LETTERS
        while len(lane.slips) > most or (lane.size > MAX_BYTES and len(lane.slips) > 2):
            self._shed(lane)
        if lane.due is None or slip.kind == "ping":
            self._plan(lane, 0)

    def hurry(self) -> None:
        """Try every lane now, as the settings have changed."""
        self._refused.clear()
        for lane in list(self._lanes.values()):
            if not lane.slips and not lane.name.startswith(PING):
                self.forget(lane.name)
            self._plan(lane, 0)

    def forget(self, name: str) -> None:
        """Stop complaining of a lane that has nothing left to send."""
        if (lane := self._lanes.get(name)) and not lane.slips:
            del self._lanes[name]
            self._ailing.pop(name, None)

    def discard_ailing(self, wanted: set[str]) -> None:
        """Give up on the channels that fail and are no longer wanted."""
        for name in [name for name in self._ailing if name.partition(ONLY)[0] not in wanted]:
            if not name.startswith(PING):
                lane = self._lanes[name]
                log.warning("dropping %d alerts for %s, which nothing names", len(lane.slips), name)
                while lane.slips:
                    self._remove(lane, 0)
                self.forget(name)

    def step(self) -> int | None:
        """Send what is due. Returns when to step again."""
        while self._timers:
            due, name = self._timers[0]
            lane = self._lanes.get(name)
            if lane and lane.due == due and due > self._outbox.now():
                return due
            heapq.heappop(self._timers)
            if lane and lane.due == due:
                self._dispatch(lane)
        return None

    def health_errors(self) -> list[str]:
        lines, pings = [], []
        for lane in self._ailing.values():
            if lane.name.startswith(PING):
                pings.append(lane)
                continue
            counts = f"{len(lane.slips)} waiting" + f", {lane.dropped} dropped" * bool(lane.dropped)
            lines.append(f"alerts to {lane.name} are not getting through: {lane.error} ({counts})")
        for name, (count, why) in self._refused.items():
            lines.append(
                f"alerts to {name} were refused for their content: {why} ({count} dropped)"
            )
        if pings:
            others = f" and {len(pings) - 1} more" if len(pings) > 1 else ""
            whose = pings[0].name.removeprefix(PING) + others
            lines.append(f"pings for {whose} are not getting through: {pings[0].error}")
        return lines

    def _shed(self, lane: Lane) -> None:
        """Make room, at the cost of the oldest output if there is any. The first may be in use."""
        routine = (at for at, slip in enumerate(lane.slips) if at and slip.kind == "output")
        self._remove(lane, next(routine, 1))
        if not lane.name.startswith(PING):
            lane.dropped += 1
            if lane.dropped == 1:
                log.error("too many alerts wait for %s: dropping the oldest", lane.name)

    def _remove(self, lane: Lane, index: int) -> None:
        slip = lane.slips[index]
        del lane.slips[index]
        lane.size -= slip.size
        self._outbox.remove(slip)

    def _plan(self, lane: Lane, wait: int) -> None:
        if lane.slips and not lane.busy:
            lane.due = self._outbox.now() + wait
            heapq.heappush(self._timers, (lane.due, lane.name))

    def _dispatch(self, lane: Lane) -> None:
        lane.due, lane.busy = None, False
        try:
            while lane.slips and not (way := self._way(lane)):
                self._remove(lane, 0)
            if not (lane.slips and way):
                return self.forget(lane.name)
            server, send = way
            lane.busy = True
            if self._under_way[server] >= _AT_ONCE:
                return self._turns.setdefault(server, deque()).append(lane)
            carry = partial(self._carry, lane, server, send)
            threading.Thread(target=carry, name="alert", daemon=True).start()
            self._under_way[server] += 1
        except Exception as error:  # no thread to be had, or a letter that cannot be read
            self._settle(lane, _safe(error))
        return None

    def _way(self, lane: Lane) -> tuple[str, Callable[[], None]] | None:
        return self._route(lane.name, self._outbox.read(lane.slips[0]))

    def _carry(self, lane: Lane, server: str, send: Callable[[], None]) -> None:
        """The one method that runs on another thread."""
        failure = None
        try:
            send()
        except Exception as error:
            failure = _safe(error)
        self._call_soon(partial(self._returned, lane, server, failure))

    def _returned(self, lane: Lane, server: str, error: UndeliveredError | None) -> None:
        self._under_way[server] -= 1
        self._settle(lane, error)
        turns = self._turns.get(server)
        while turns and self._under_way[server] < _AT_ONCE:
            self._dispatch(turns.popleft())

    def _settle(self, lane: Lane, error: UndeliveredError | None) -> None:
        lane.busy = False
        if self._lanes.get(lane.name) is not lane:  # discarded while its letter was under way
            return None
        if isinstance(error, ContentError):  # its trouble must outlast the next letter's success
            log.error("dropping an alert that %s refuses: %s", lane.name, error)
            count, _ = self._refused.get(lane.name, (0, ""))
            self._refused[lane.name], error = (count + 1, str(error)), None
        elif isinstance(error, PartlyError):  # a lane for each, so that none holds up the others
            slip = lane.slips[0]
            for to in error.later:
                letter = self._outbox.read(slip)
                self.add(self._outbox.add(lane.name + ONLY + to, slip.topic, slip.kind, letter))
            error = error if error.for_good else None
        if error and lane.error is None:
            log.warning("cannot deliver to %s: %s", lane.name, error)
        elif lane.error and not error and lane.name not in self._refused:
            log.warning("delivered to %s again", lane.name)
        lane.error = str(error) if error else None
        if error:
            self._ailing[lane.name] = lane
        else:
            self._ailing.pop(lane.name, None)
        if error is None or isinstance(error, FinalError):
            lane.failures = 0
            self._remove(lane, 0)
            if not (error or lane.slips):
                self.forget(lane.name)
            return self._plan(lane, 0)
        if isinstance(error, DeclinedError):  # perhaps only this alert: let other tasks' go first
            topic = lane.slips[0].topic
            lane.slips = deque(sorted(lane.slips, key=lambda slip: slip.topic == topic))
        lane.failures += 1
        return self._plan(lane, min(500 << min(lane.failures, 10), MAX_WAIT))


def _safe(error: Exception) -> UndeliveredError:
    return error if isinstance(error, UndeliveredError) else UndeliveredError(type(error).__name__)
