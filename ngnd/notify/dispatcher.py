"""Delivering the outbox's messages, in order and with retries.

Each channel has a queue, and so do each task's pings. A queue has one message in flight at a time,
on a thread of its own, so a slow channel delays no other.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ngnd.core.timers import Timer, TimerQueue
from ngnd.notify.errors import (
    DeclinedError,
    DeliveryError,
    PartialDeliveryError,
    PermanentDeliveryError,
)
from ngnd.notify.outbox import PING_KIND, AlertOutbox, QueuedMessage

log = logging.getLogger("ngnd")

# Queues' names are stored. One is `CHANNEL`, `ping KEY`, or `CHANNEL, for RECIPIENT` for alerts
# that the channel's other recipients have had. No channel's name has a space.
PING_PREFIX = "ping "
RECIPIENT_SEPARATOR = ", for "

MAX_QUEUED_ALERTS = 10_000  # for one channel
MAX_QUEUED_BYTES = 32 << 20
MAX_QUEUED_PINGS = 4  # for one task, since a newer ping supersedes an older one
_MAX_IN_FLIGHT_PER_SERVER = 8
_FIRST_RETRY_DELAY_MS = 1000
_MAX_RETRY_DELAY_MS = 300_000
_MAX_RETRY_AFTER_MS = 3_600_000  # the longest wait that a server can ask for
_MAX_DOUBLINGS = 9  # enough to reach the longest delay


class Route(NamedTuple):
    """How to deliver one message."""

    server: str  # deliveries to one server share a limit on how many are in flight
    send: Callable[[], None]  # blocks, and raises DeliveryError


# Takes a queue's name and a message's body. Returns None if the message should be dropped.
FindRoute = Callable[[str, Any], Route | None]


@dataclass(slots=True)
class DeliveryQueue:
    """The messages that wait for one destination, and how its deliveries are going."""

    name: str
    messages: deque[QueuedMessage] = field(default_factory=deque)
    size_bytes: int = 0
    timer: Timer | None = None  # for the next attempt
    busy: bool = False  # its first message is in flight, or waits for its server
    failures: int = 0  # in a row
    not_before: int = 0  # the end of the wait that its server has asked for
    error: str | None = None
    dropped: int = 0  # because the queue was full

    @property
    def is_ping(self) -> bool:
        return self.name.startswith(PING_PREFIX)


class Dispatcher:
    """Owns the delivery queues. `call_soon` must run a function on the thread that uses it."""

    def __init__(
        self,
        outbox: AlertOutbox,
        find_route: FindRoute,
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        self._outbox = outbox
        self._find_route = find_route
        self._call_soon = call_soon
        self._queues: dict[str, DeliveryQueue] = {}
        self._failing: dict[str, DeliveryQueue] = {}
        self._timers = TimerQueue()
        self._in_flight: Counter[str] = Counter()  # by server
        self._waiting_for_server: dict[str, deque[DeliveryQueue]] = {}

    @property
    def busy(self) -> bool:
        return self._in_flight.total() > 0

    def enqueue(self, message: QueuedMessage) -> None:
        queue = self._queues.setdefault(message.queue, DeliveryQueue(message.queue))
        queue.messages.append(message)
        queue.size_bytes += message.size_bytes
        while _is_overfull(queue):
            self._drop_oldest(queue)
        if queue.timer is None or message.kind == PING_KIND:
            self._schedule(queue, 0)

    def retry_all_now(self) -> None:
        """For when the settings have changed."""
        for queue in list(self._queues.values()):
            if not queue.is_ping:
                self.forget_if_empty(queue.name)
            queue.not_before = 0
            self._schedule(queue, 0)

    def forget_if_empty(self, name: str) -> None:
        """Remove a queue that has nothing left to send, and with it its health error."""
        if (queue := self._queues.get(name)) and not queue.messages:
            del self._queues[name]
            self._failing.pop(name, None)

    def discard_failing(self, channels_in_use: Collection[str]) -> None:
        """Drop the alerts of the channels that are failing and no longer in use."""
        for name, queue in list(self._failing.items()):
            channel = name.partition(RECIPIENT_SEPARATOR)[0]
            if queue.is_ping or channel in channels_in_use:
                continue
            log.warning("dropping %d alerts for %s, which nothing names", len(queue.messages), name)
            while queue.messages:
                self._remove(queue, 0)
            self.forget_if_empty(name)

    def send_due(self) -> int | None:
        """Start the deliveries that are due. Returns when to call again."""
        self._timers.run(self._outbox.now())
        timer = self._timers.first()
        return timer.at if timer else None

    def health_errors(self) -> list[str]:
        errors, ping_queues = [], []
        for queue in self._failing.values():
            if queue.is_ping:
                ping_queues.append(queue)
                continue
            counts = f"{len(queue.messages)} waiting"
            if queue.dropped:
                counts += f", {queue.dropped} dropped"
            errors.append(
                f"alerts to {queue.name} are not getting through: {queue.error} ({counts})"
            )
        if ping_queues:
            first, *others = ping_queues
            tasks = first.name.removeprefix(PING_PREFIX)
            if others:
                tasks += f" and {len(others)} more"
            errors.append(f"pings for {tasks} are not getting through: {first.error}")
        return errors

    def _drop_oldest(self, queue: DeliveryQueue) -> None:
        """Prefer an `output` alert, and spare the first message, which may be in flight."""
        output_alerts = (
            index
            for index, message in enumerate(queue.messages)
            if index > 0 and message.kind == "output"
        )
        self._remove(queue, next(output_alerts, 1))
        if not queue.is_ping:
            queue.dropped += 1
            if queue.dropped == 1:
                log.error("too many alerts wait for %s: dropping the oldest", queue.name)

    def _remove(self, queue: DeliveryQueue, index: int) -> None:
        message = queue.messages[index]
        del queue.messages[index]
        queue.size_bytes -= message.size_bytes
        self._outbox.remove(message)

    def _schedule(self, queue: DeliveryQueue, delay_ms: int) -> None:
        if queue.busy or not queue.messages:
            return
        if queue.timer:
            queue.timer.cancel()
        due = max(self._outbox.now() + delay_ms, queue.not_before)
        queue.timer = self._timers.add(due, partial(self._start_delivery, queue))

    def _start_delivery(self, queue: DeliveryQueue) -> None:
        queue.timer, queue.busy = None, False
        try:
            route = self._next_route(queue)
            if route is None:
                self.forget_if_empty(queue.name)
                return
            queue.busy = True
            if self._in_flight[route.server] >= _MAX_IN_FLIGHT_PER_SERVER:
                self._waiting_for_server.setdefault(route.server, deque()).append(queue)
                return
            deliver = partial(self._deliver, queue, route)
            threading.Thread(target=deliver, name="alert", daemon=True).start()
            self._in_flight[route.server] += 1
        except Exception as error:  # no thread could be started, or the message cannot be read
            self._record_result(queue, _as_delivery_error(error))

    def _next_route(self, queue: DeliveryQueue) -> Route | None:
        """The route for the queue's first message, after dropping those that have none."""
        while queue.messages:
            if route := self._find_route(queue.name, self._outbox.read_body(queue.messages[0])):
                return route
            self._remove(queue, 0)
        return None

    def _deliver(self, queue: DeliveryQueue, route: Route) -> None:
        """The only method that runs on another thread."""
        failure = None
        try:
            route.send()
        except Exception as error:
            failure = _as_delivery_error(error)
        self._call_soon(partial(self._delivery_ended, queue, route.server, failure))

    def _delivery_ended(
        self, queue: DeliveryQueue, server: str, error: DeliveryError | None
    ) -> None:
        self._in_flight[server] -= 1
        self._record_result(queue, error)
        waiting = self._waiting_for_server.get(server)
        while waiting and self._in_flight[server] < _MAX_IN_FLIGHT_PER_SERVER:
            self._start_delivery(waiting.popleft())

    def _record_result(self, queue: DeliveryQueue, error: DeliveryError | None) -> None:
        queue.busy = False
        if self._queues.get(queue.name) is not queue:  # discarded while its message was in flight
            return
        if isinstance(error, PartialDeliveryError):
            self._enqueue_per_recipient(queue.messages[0], error.retry_for)
            if not error.any_permanent:
                error = None
        self._set_error(queue, error)
        if error is None or isinstance(error, PermanentDeliveryError):
            queue.failures = 0
            self._remove(queue, 0)
            if error is None:
                self.forget_if_empty(queue.name)
            self._schedule(queue, 0)
            return
        if isinstance(error, DeclinedError):
            # Perhaps only this alert is refused, so those of other tasks go first.
            task = queue.messages[0].task
            queue.messages = deque(sorted(queue.messages, key=lambda message: message.task == task))
        delay_ms = _FIRST_RETRY_DELAY_MS << min(queue.failures, _MAX_DOUBLINGS)
        queue.failures += 1
        queue.not_before = self._outbox.now() + min(error.retry_after_ms, _MAX_RETRY_AFTER_MS)
        self._schedule(queue, min(delay_ms, _MAX_RETRY_DELAY_MS))

    def _enqueue_per_recipient(self, message: QueuedMessage, recipients: Collection[str]) -> None:
        """Each gets a queue of its own, so that none delays the others."""
        for recipient in recipients:
            name = message.queue + RECIPIENT_SEPARATOR + recipient
            body = self._outbox.read_body(message)
            self.enqueue(self._outbox.add(name, message.task, message.kind, body))

    def _set_error(self, queue: DeliveryQueue, error: DeliveryError | None) -> None:
        if error:
            if queue.error is None:
                log.warning("cannot deliver to %s: %s", queue.name, error)
            queue.error = str(error)
            self._failing[queue.name] = queue
        else:
            if queue.error:
                log.warning("delivered to %s again", queue.name)
            queue.error = None
            self._failing.pop(queue.name, None)


def _is_overfull(queue: DeliveryQueue) -> bool:
    count = len(queue.messages)
    if count > (MAX_QUEUED_PINGS if queue.is_ping else MAX_QUEUED_ALERTS):
        return True
    return queue.size_bytes > MAX_QUEUED_BYTES and count > 2  # the first and the newest stay


def _as_delivery_error(error: Exception) -> DeliveryError:
    """An unexpected error may be caused by this one message, so others are let past it.

    Only its class is shown, as its text might quote a secret.
    """
    return error if isinstance(error, DeliveryError) else DeclinedError(type(error).__name__)
