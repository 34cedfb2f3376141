"""The transport of the control socket: one JSON line for a request, and one for each reply.

A reply with `error` is a refusal. Callers use api/client.py, which gives the messages their types.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ngnd.core.messages import Decoder, encode
from ngnd.core.problem import RefusedError

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_MAX_ERROR_CHARS = 10_000  # an error may quote its request, and is sent without waiting
_NO_GRANT = "only root, and the accounts that a task's `access` names, may do this; try sudo"


class DaemonDownError(RefusedError):
    """No scheduler is listening, or it did not answer."""


class NotAllowedError(RefusedError):
    """The caller may make no request, or none of this kind."""

    def __init__(self, message: str = _NO_GRANT) -> None:
        super().__init__(message)


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A name for `path` that fits a socket's 108 bytes, however deep its folder lies."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def delegates_path(control_path: str) -> str:
    """The socket for the accounts that may not open this one."""
    return os.path.join(os.path.dirname(control_path), "delegates.sock")


def encode_refusal(error: Exception) -> bytes:
    is_not_allowed = isinstance(error, NotAllowedError)
    return encode({"error": str(error)[:_MAX_ERROR_CHARS], "not_allowed": is_not_allowed})


def replies(path: str, request: Message, timeout: float | None = None) -> Iterator[Message]:
    with socket.socket(socket.AF_UNIX) as connection:
        yield from _exchange(connection, path, request, timeout)


def ask(path: str, request: Message, timeout: float | None = None) -> Message:
    return _first(replies(path, request, timeout))


def open_session(path: str, request: Message, timeout: float) -> socket.socket:
    """A connection on which the request has been accepted, for the caller to go on using."""
    with contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        _first(_exchange(connection, path, request, timeout))
        on_error.pop_all()
        return connection


def _first(messages: Iterator[Message]) -> Message:
    for reply in messages:
        return reply
    raise DaemonDownError("the scheduler stopped before it answered")


def _exchange(
    connection: socket.socket, path: str, request: Message, timeout: float | None
) -> Iterator[Message]:
    decoder = Decoder()
    try:
        _connect(connection, path, timeout)
        with contextlib.suppress(ConnectionError):  # a refusal may have come first
            connection.sendall(encode(request))
        while data := connection.recv(1 << 16):
            for reply in decoder.feed(data):
                if "error" in reply:
                    error_type = NotAllowedError if reply.get("not_allowed") else RefusedError
                    raise error_type(reply["error"])
                yield reply
    except (TimeoutError, BlockingIOError):
        raise DaemonDownError("the scheduler does not answer") from None
    except (FileNotFoundError, ConnectionError):
        raise DaemonDownError("the scheduler is not running") from None


def _connect(connection: socket.socket, path: str, timeout: float | None) -> None:
    if timeout is not None:  # under `settimeout`, a full backlog would be an error at once
        option = (socket.SOL_SOCKET, socket.SO_SNDTIMEO)
        is_64_bit = len(connection.getsockopt(*option, 16)) == 16  # even on some 32-bit hosts
        timeval = struct.pack("qq" if is_64_bit else "ii", int(timeout) + 1, 0)
        connection.setsockopt(*option, timeval)
    try:
        with short_path(path) as name:
            connection.connect(name)
    except PermissionError:
        try:
            with short_path(delegates_path(path)) as name:
                connection.connect(name)
        except (PermissionError, FileNotFoundError):  # a project's, or one of release 0.1
            raise NotAllowedError from None
    connection.settimeout(timeout)
