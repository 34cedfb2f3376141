"""The daemon's supply of supervisors: idle ones, and a zygote that forks new ones."""

from __future__ import annotations

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from collections import deque

import ngnd
from ngnd.executor.specs import inheritable

START = os.path.join(os.path.dirname(ngnd.__file__), "supervisor", "start.py")
REST = 12  # seconds for which an idle supervisor is kept


class SupervisorPool:
    def __init__(self) -> None:
        self._zygote: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None
        self._idle: deque[tuple[float, socket.socket, int]] = deque()
        self._timer: asyncio.TimerHandle | None = None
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

    def bear(self) -> socket.socket:
        """Ask for a new supervisor, which will say `born` on the link that is returned."""
        link, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._requests or self.start(), [b"."], [theirs.fileno()])
            except ConnectionError:
                socket.send_fds(self.start(), [b"."], [theirs.fileno()])
        link.setblocking(False)
        return link

    def rest(self, link: socket.socket, pid: int) -> None:
        """Keep an idle supervisor for a while, in case another run comes."""
        loop = asyncio.get_running_loop()
        self._idle.append((loop.time() + REST, link, pid))
        self._timer = self._timer or loop.call_later(REST, self._dismiss)

    def veteran(self) -> tuple[socket.socket, int] | None:
        while self._idle:
            _, link, pid = self._idle.pop()  # the latest, so that a surplus grows old and goes
            try:
                link.recv(1)
            except BlockingIOError:  # it is silent, so it lives
                return link, pid
            except OSError:
                pass
            link.close()
        return None

    def _dismiss(self) -> None:
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[0][0] < loop.time() + 1:
            self._idle.popleft()[1].close()
        self._timer = loop.call_at(self._idle[0][0], self._dismiss) if self._idle else None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._idle:
            self._idle.pop()[1].close()
        if self._requests and self._zygote:
            self._requests.close()
            self._zygote.kill()
            self._zygote.wait()
        self._requests = self._zygote = self._timer = None
