"""Noticing a supervisor that is stopped or frozen, and so cannot end its job."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable

from ngnd.core.run import Outcome
from ngnd.executor.connection import SupervisorConnection
from ngnd.system.processes import send_signal

_TIMEOUT_MARGIN_S = 1  # most jobs have ended by then
_CHECK_INTERVAL_S = 1
_MAX_MISSED_CHECKS = 10  # in a row


class SupervisorWatchdog:
    """Checks, once a job ought to be ending, that its supervisor still reads its messages.

    A supervisor that does is left to end the job in its own time. One that does not is reported to
    `on_unresponsive`, with the outcome that the run should get.
    """

    def __init__(
        self, connection: SupervisorConnection, pid: int, on_unresponsive: Callable[[Outcome], None]
    ) -> None:
        self._connection = connection
        self._pid = pid
        self._on_unresponsive = on_unresponsive
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._outcome: Outcome | None = None
        self._missed_checks = 0

    def expect_timeout(self, after_s: float) -> None:
        if self._outcome is None:
            self.cancel()
            delay_s = after_s + _TIMEOUT_MARGIN_S
            self._timer = self._loop.call_later(delay_s, self._on_timeout)

    def expect_kill(self, detail: str) -> None:
        self._begin(Outcome(status="failure", reason="killed", detail=_with_cause(detail)))

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_timeout(self) -> None:
        detail = _with_cause("timed out")
        self._begin(Outcome(status="failure", reason="timeout", detail=detail))

    def _begin(self, outcome: Outcome) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self.cancel()
            self._probe()

    def _probe(self) -> None:
        # If it was only stopped, it can still end the job in order, and report all of its output.
        send_signal([self._pid], signal.SIGCONT)
        self._connection.send({"op": "probe"})
        received_bytes = self._connection.received_bytes
        self._timer = self._loop.call_later(_CHECK_INTERVAL_S, self._check, received_bytes)

    def _check(self, received_before: int) -> None:
        assert self._outcome
        connection = self._connection
        silent = connection.received_bytes == received_before
        missed = silent and connection.has_unread_messages()
        self._missed_checks = self._missed_checks + 1 if missed else 0
        if self._missed_checks < _MAX_MISSED_CHECKS:
            self._probe()
        else:
            self._on_unresponsive(self._outcome)


def _with_cause(detail: str) -> str:
    return f"{detail}; its supervisor did not respond, and was killed with the job"
