"""The daemon's supply of supervisor processes."""

from __future__ import annotations

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from collections import deque
from typing import NamedTuple

import ngnd
from ngnd.executor.specs import without_systemd_variables

_PACKAGE_FOLDER = os.path.dirname(ngnd.__file__)
_ZYGOTE_SCRIPT = os.path.join(_PACKAGE_FOLDER, "supervisor", "start.py")
_IDLE_TIMEOUT_S = 12
_EXPIRY_SLACK_S = 1  # supervisors that expire this close together share one wake-up


class IdleSupervisor(NamedTuple):
    """A supervisor that has finished a run, and is waiting for another."""

    stream: socket.socket
    pid: int
    expires_at: float  # by the event loop's clock


class SupervisorPool:
    """Keeps idle supervisors for reuse, and owns the zygote process that forks new ones."""

    def __init__(self) -> None:
        self._zygote: subprocess.Popen[bytes] | None = None
        self._zygote_socket: socket.socket | None = None
        self._idle: deque[IdleSupervisor] = deque()  # the oldest first
        self._expiry_timer: asyncio.TimerHandle | None = None
        # Jobs get the limit that the scheduler started with, not the one that it raises itself to.
        self.open_files_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def start(self) -> socket.socket:
        """Start the zygote, or replace it, and return its socket."""
        self.close()
        ours, theirs = _socket_pair(socket.SOCK_SEQPACKET)
        import_path = [*filter(os.path.isabs, sys.path), os.path.dirname(_PACKAGE_FOLDER)]
        ours.send(json.dumps([import_path, self.open_files_limit]).encode())
        with theirs:
            self._zygote = subprocess.Popen(
                [sys.executable, "-IS", _ZYGOTE_SCRIPT],  # isolated and without `site`, for size
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=without_systemd_variables(os.environ),
                start_new_session=True,
            )
        ours.setblocking(False)
        self._zygote_socket = ours
        return ours

    def spawn(self) -> socket.socket:
        """Ask for a new supervisor. Its pid arrives on the returned socket, in a `born` message."""
        ours, theirs = _socket_pair(socket.SOCK_STREAM)
        with theirs:
            try:
                socket.send_fds(self._zygote_socket or self.start(), [b"."], [theirs.fileno()])
            except ConnectionError:  # the zygote has died
                socket.send_fds(self.start(), [b"."], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    def release(self, stream: socket.socket, pid: int) -> None:
        """Keep an idle supervisor for a while, in case another run comes."""
        loop = asyncio.get_running_loop()
        self._idle.append(IdleSupervisor(stream, pid, loop.time() + _IDLE_TIMEOUT_S))
        if self._expiry_timer is None:
            self._expiry_timer = loop.call_later(_IDLE_TIMEOUT_S, self._expire_idle)

    def take_idle(self) -> IdleSupervisor | None:
        while self._idle:
            supervisor = self._idle.pop()  # the newest, so that any surplus expires
            try:
                supervisor.stream.recv(1)
            except BlockingIOError:  # no end of file, so it is alive
                return supervisor
            except OSError:
                pass
            supervisor.stream.close()
        return None

    def _expire_idle(self) -> None:
        """A supervisor exits when its socket is closed."""
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[0].expires_at < loop.time() + _EXPIRY_SLACK_S:
            self._idle.popleft().stream.close()
        self._expiry_timer = None
        if self._idle:
            self._expiry_timer = loop.call_at(self._idle[0].expires_at, self._expire_idle)

    def close(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()
        while self._idle:
            self._idle.pop().stream.close()
        if self._zygote_socket and self._zygote:
            self._zygote_socket.close()
            self._zygote.kill()
            self._zygote.wait()
        self._zygote_socket = self._zygote = self._expiry_timer = None


def _socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    """The second is for another process, and blocks even if gevent or a default timeout says no."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
    os.set_blocking(theirs.fileno(), True)
    return ours, theirs
