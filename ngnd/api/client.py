"""Sending requests to a running scheduler."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ngnd.api.messages import RunCreatedReply, RunFinishedReply, TriggerRequest
from ngnd.api.wire import ControlRequest, ReplyT
from ngnd.core.audit import VIA_COMMAND
from ngnd.system import control
from ngnd.system.control import DaemonDownError, NotAllowedError

__all__ = ["ControlClient", "DaemonDownError", "NotAllowedError"]


class ControlClient:
    """The client of one scheduler's control socket. Each request uses a new connection.

    Methods raise DaemonDownError if no scheduler answers, NotAllowedError if the caller may not
    use the socket, and RefusedError if the scheduler refuses the request.
    """

    def __init__(self, socket_path: str, via: str = VIA_COMMAND) -> None:
        """`via` is the interface that `events` names for these requests."""
        self._socket_path = socket_path
        self._origin = {"via": via, "sudo_user": os.environ.get("SUDO_USER")}

    def _to_wire(self, request: ControlRequest[Any]) -> dict[str, Any]:
        return request.to_wire() | self._origin

    def send(self, request: ControlRequest[ReplyT], timeout_s: float | None = None) -> ReplyT:
        message = control.ask(self._socket_path, self._to_wire(request), timeout_s)
        reply: ReplyT = request.REPLY.from_wire(message)
        return reply

    def stream(self, request: TriggerRequest) -> Iterator[RunCreatedReply | RunFinishedReply]:
        """Every reply to a trigger that waits."""
        for message in control.replies(self._socket_path, self._to_wire(request)):
            reply_type = RunFinishedReply if "done" in message else RunCreatedReply
            yield reply_type.from_wire(message)
