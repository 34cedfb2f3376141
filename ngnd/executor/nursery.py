"""The daemon's hold on its zygote, which it starts again if it dies."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys

import ngnd
from ngnd.executor.specs import inheritable

START = os.path.join(os.path.dirname(ngnd.__file__), "supervisor", "start.py")


class Nursery:
    def __init__(self) -> None:
        self._zygote: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def start(self) -> socket.socket:
        self.close()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        path = [*filter(os.path.isabs, sys.path), os.path.dirname(os.path.dirname(ngnd.__file__))]
        ours.send(json.dumps([path, self._open_files]).encode())
        with theirs:
            self._zygote = subprocess.Popen(
                [sys.executable, "-IS", START],  # isolated and without `site`, for size
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=inheritable(os.environ),
                start_new_session=True,
            )
        ours.setblocking(False)
        self._requests = ours
        return ours

    def bear(self) -> tuple[socket.socket, int]:
        """Ask for a supervisor. Returns the link to it, and the writing end of its job's gate."""
        with contextlib.ExitStack() as on_error, contextlib.ExitStack() as always:
            link, theirs = socket.socketpair()
            on_error.enter_context(link)
            always.enter_context(theirs)
            waiting, gate = os.pipe()
            on_error.callback(os.close, gate)
            always.callback(os.close, waiting)
            try:
                socket.send_fds(self._requests or self.start(), [b"."], [theirs.fileno(), waiting])
            except ConnectionError:
                socket.send_fds(self.start(), [b"."], [theirs.fileno(), waiting])
            on_error.pop_all()
        link.setblocking(False)
        return link, gate

    def close(self) -> None:
        if self._requests and self._zygote:
            self._requests.close()
            self._zygote.kill()
            self._zygote.wait()
        self._requests = self._zygote = None
