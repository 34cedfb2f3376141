"""Sending requests to a running scheduler."""

from __future__ import annotations

from collections.abc import Iterator

from ngnd.api.messages import RunCreatedReply, RunFinishedReply, TriggerRequest
from ngnd.api.wire import ControlRequest, ReplyT
from ngnd.system import control
from ngnd.system.control import DaemonDownError, NotAllowedError

__all__ = ["ControlClient", "DaemonDownError", "NotAllowedError"]


class ControlClient:
    """The client of one scheduler's control socket. Each request uses a new connection.

    Methods raise DaemonDownError if no scheduler answers, NotAllowedError if the caller may not
    use the socket, and RefusedError if the scheduler refuses the request.
    """

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path

    def send(self, request: ControlRequest[ReplyT], timeout_s: float | None = None) -> ReplyT:
        message = control.ask(self._socket_path, request.to_wire(), timeout_s)
        reply: ReplyT = request.REPLY.from_wire(message)
        return reply

    def stream(self, request: TriggerRequest) -> Iterator[RunCreatedReply | RunFinishedReply]:
        """Every reply to a trigger that waits."""
        for message in control.replies(self._socket_path, request.to_wire()):
            reply_type = RunFinishedReply if "done" in message else RunCreatedReply
            yield reply_type.from_wire(message)
