"""Putting supervisors into systemd scopes, and cleaning up scopes that are left behind.

A scope is requested without waiting for a reply or a signal, which would cost more than the scope.
The cgroup tree is polled for the process instead. Only if it does not arrive is systemd asked why.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ngnd.core.launch import Launch
from ngnd.executor.specs import scope_properties, template_scope_properties
from ngnd.system import clock, scope
from ngnd.system.threads import ThreadPool

_MIN_POLL_INTERVAL_S = 0.002  # when the tick is near
_RELAXED_POLL_INTERVAL_S = 0.025  # when it is far
_POLL_INTERVAL_PER_REQUEST_S = 0.0003  # or polling for many would keep a processor busy
_OVERDUE_AFTER_S = 0.1
_RETRY_INTERVAL_S = 0.25
_RETRY_TIMEOUT_S = 90  # while systemd or the bus is unreachable
_SHUTDOWN_RETRY_DELAY_S = 1
_EMPTY_SCOPE_GRACE_S = 2  # a scope that is being made is empty for a moment
_MAX_ACCEPTED_RETRIES = 3  # systemd may accept a scope, and then fail to start it
_SHUTDOWN_ERRORS = ("TransactionIsDestructive", "ShuttingDown")


@dataclass(slots=True, eq=False)
class ScopeRequest:
    """A supervisor process that is waiting to be moved into a new scope."""

    launch: Launch
    unit: str  # this is changed if the name turns out to be taken
    slice_name: str
    pid: int
    is_alive: Callable[[], bool]
    done: Callable[[str, str | None], None]  # with the unit, and the error if it got no scope
    delayed: Callable[[str], None]  # with the reason why it has to wait
    waiting_since: float = field(default_factory=time.monotonic)
    accepted_retries: int = 0
    template_pid: int | None = None  # if the scope is for this template, and not for the run

    def properties(self) -> dict[str, scope.Property]:
        if self.template_pid:
            pids = [self.template_pid, self.pid]
            return template_scope_properties(self.launch, pids, self.slice_name)
        return scope_properties(self.launch, self.pid, self.slice_name)


class ScopeManager:
    """Creates, kills and stops scopes without blocking the event loop."""

    def __init__(self, systemd: scope.SystemdManager) -> None:
        self._systemd = systemd
        self._loop = asyncio.get_running_loop()
        self._bus_thread = ThreadPool("ngn-dbus", serial=True)
        self._pending: dict[ScopeRequest, None] = {}  # an ordered set
        self._poll_timer: asyncio.TimerHandle | None = None
        self._last_progress_at = 0.0
        self._retrying = False
        self._next_retry_at = 0.0
        self._name_suffixes = itertools.count()

    def place(self, request: ScopeRequest) -> None:
        self._systemd.request_scope(request.unit, request.properties())
        self._pending[request] = None
        self._last_progress_at = time.monotonic()
        self._schedule_poll()

    def _schedule_poll(self) -> None:
        if not self._pending or self._poll_timer is not None:
            return
        first_due_at = min(request.launch.run.due_at for request in self._pending)
        until_due_s = (first_due_at - clock.now()) / 1000
        stalled_s = min(time.monotonic() - self._last_progress_at, _OVERDUE_AFTER_S)
        interval_s = max(
            _MIN_POLL_INTERVAL_S,
            _POLL_INTERVAL_PER_REQUEST_S * len(self._pending),
            min(until_due_s / 10, _RELAXED_POLL_INTERVAL_S),
            stalled_s / 2,  # back off while nothing arrives
        )
        self._poll_timer = self._loop.call_later(interval_s, self._poll)

    def _poll(self) -> None:
        self._poll_timer = None
        now = time.monotonic()
        overdue = []
        for request in list(self._pending):
            if self._has_arrived(request):
                self._last_progress_at = now
                self._finish(request, None)
            elif now - request.waiting_since > _OVERDUE_AFTER_S:
                overdue.append(request)
        if overdue and not self._retrying and now >= self._next_retry_at:
            self._retrying = True
            self._bus_thread.submit(
                functools.partial(self._retry_with_reply, overdue),
                functools.partial(self._on_retried, overdue),
            )
        self._schedule_poll()

    def _has_arrived(self, request: ScopeRequest) -> bool:
        return self._systemd.scope_contains(request.unit, request.pid, request.slice_name)

    def _retry_with_reply(self, requests: list[ScopeRequest]) -> dict[ScopeRequest, scope.BusError]:
        """On the bus thread: repeat each request that systemd is not working on. Returns errors."""
        queued_units = self._systemd.units_with_jobs()
        errors = {}
        for request in requests:
            if request.unit in queued_units or not request.is_alive():
                continue
            # `_pending` is checked last, since the loop may finish the request at any moment.
            if self._has_arrived(request) or request not in self._pending:
                continue
            try:
                self._systemd.start_scope(request.unit, request.properties())
                request.accepted_retries += 1
            except scope.BusError as error:
                errors[request] = error
        return errors

    def _on_retried(
        self,
        requests: list[ScopeRequest],
        errors: dict[ScopeRequest, scope.BusError],
        common_error: BaseException | None,
    ) -> None:
        self._retrying = False
        self._next_retry_at = time.monotonic() + _RETRY_INTERVAL_S
        for request in requests:
            if request in self._pending:
                self._handle_reply(request, common_error or errors.get(request))

    def _handle_reply(self, request: ScopeRequest, error: BaseException | None) -> None:
        """Give up on an overdue request, or leave it pending to be tried again."""
        now = time.monotonic()
        name = error.name if isinstance(error, scope.BusError) else ""
        retryable = name in scope.UNREACHABLE_ERRORS or name == "UnitExists"
        if not request.is_alive():
            self._finish(request, None)
        elif name in _SHUTDOWN_ERRORS:  # left unclaimed, the fire can still run after the boot
            request.waiting_since = now + _SHUTDOWN_RETRY_DELAY_S
            request.delayed(f"waiting: {scope.SLICE} is being stopped")
        elif not retryable or now - request.waiting_since > _RETRY_TIMEOUT_S:
            self._finish(request, str(error or "it is waiting for other units"))
        elif request.accepted_retries > _MAX_ACCEPTED_RETRIES:
            self._finish(request, f"it failed to start; see journalctl -u {request.unit}")
        elif name == "UnitExists":  # another scheduler has the same task key and run id
            run = request.launch.run
            request.unit = scope.unit_name(run.task, run.id, next(self._name_suffixes))
            self.place(request)
        elif error:
            request.delayed(f"waiting: systemd gives it no scope yet: {error}")

    def _finish(self, request: ScopeRequest, error: str | None) -> None:
        del self._pending[request]
        request.done(request.unit, error)

    def kill_all(self, unit: str, done: Callable[[], None]) -> None:
        """Kill a scope's processes until systemd says that there is nothing left to kill."""

        def on_reply(_result: object, error: BaseException | None) -> None:
            if isinstance(error, scope.BusError) and error.name not in scope.UNREACHABLE_ERRORS:
                done()
            else:
                self._loop.call_later(_RETRY_INTERVAL_S, self.kill_all, unit, done)

        self._bus_thread.submit(functools.partial(self._systemd.kill, unit), on_reply)

    def stop_empty_scopes(self) -> None:
        """Stop the scopes that are empty now, and still are a little later."""
        empty_before = self._systemd.empty_scopes()

        def stop_if_still_empty() -> None:
            for unit in empty_before & self._systemd.empty_scopes():
                self._systemd.stop(unit)

        self._loop.call_later(_EMPTY_SCOPE_GRACE_S, stop_if_still_empty)

    def close(self) -> None:
        self._pending.clear()
        self._bus_thread.close()
        self._systemd.close()
