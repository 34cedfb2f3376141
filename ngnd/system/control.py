"""The transport of the control socket: one JSON line for a request, and one for each reply.

A reply with `error` is a refusal. Callers use api/client.py, which gives the messages their types.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ngnd.core.messages import Decoder, encode
from ngnd.core.problem import RefusedError

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class DaemonDownError(RefusedError):
    """No scheduler is listening, or it did not answer."""


class NotAllowedError(RefusedError):
    """The caller may not connect to the socket."""


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A name for `path` that fits a socket's 108 bytes, however deep its folder lies."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def replies(path: str, request: Message, timeout: float | None = None) -> Iterator[Message]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        decoder = Decoder()
        try:
            with short_path(path) as name:
                connection.connect(name)
            connection.sendall(encode(request))
            while data := connection.recv(1 << 16):
                for reply in decoder.feed(data):
                    if "error" in reply:
                        raise RefusedError(reply["error"])
                    yield reply
        except PermissionError:
            raise NotAllowedError(
                "only root and the scheduler's own user may do this; try sudo"
            ) from None
        except TimeoutError:
            raise DaemonDownError("the scheduler does not answer") from None
        except (FileNotFoundError, ConnectionError):
            raise DaemonDownError("the scheduler is not running") from None


def ask(path: str, request: Message, timeout: float | None = None) -> Message:
    for reply in replies(path, request, timeout):
        return reply
    raise DaemonDownError("the scheduler stopped before it answered")
