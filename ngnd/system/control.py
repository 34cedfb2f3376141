"""The client's end of the control socket.

A request is one JSON line. Each reply is a line too, and one with `error` is a refusal.

    status                          {pid, host, executor, started_at, version, troubles: [text]}
    reload   allow_empty            {tasks: count, problems: [[file, line, field, message, key]]}
    trigger  task, wait, trigger, env
                                    {run: id}; with wait, {run: id} again for each retry, then
                                    {done: id, status}. The history has a row before it is named.
    kill     task or run            {killed: [id]}, once they have ended
    pause    task (or *), duration (ms or null), reason     {}
    resume   task (or *)            {resumed: [key]}
    match    pattern                {tasks: [key]}, by key or by path below the project
    live     code                   as trigger with wait, for a task file's code; projects only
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
    pass


class NotAllowedError(RefusedError):
    pass


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A name for `path` that fits a socket's 108 bytes, however deep its folder lies."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def replies(path: str, request: Message, timeout: float | None = None) -> Iterator[Message]:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout)
        decoder = Decoder()
        try:
            with short_path(path) as name:
                link.connect(name)
            link.sendall(encode(request))
            while data := link.recv(1 << 16):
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
