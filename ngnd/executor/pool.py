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


def is_alive(stream: socket.socket) -> bool:
    """Whether the idle supervisor on this socket is still there."""
    try:
        stream.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # no end of file
    return False


class Zygote:
    """A process that forks supervisors. It is started when it is needed, and again if it dies."""

    def __init__(self, argv: list[str], variables: dict[str, str], greeting: bytes = b"") -> None:
        self._argv = argv
        self._variables = variables
        self._greeting = greeting  # its first message, if it needs one
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    @property
    def has_failed(self) -> bool:
        """Whether it has exited with an error, as it would again. Being killed is no failure."""
        return self._process is not None and (self._process.poll() or 0) > 0

    def start(self) -> socket.socket:
        """Start the process, or replace it, and return its socket."""
        self.close()
        ours, theirs = _socket_pair(socket.SOCK_SEQPACKET)
        if self._greeting:
            ours.send(self._greeting)
        with theirs:
            self._process = subprocess.Popen(
                self._argv,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=self._variables,
                start_new_session=True,
            )
        ours.setblocking(False)
        self._socket = ours
        return ours

    def spawn(self) -> socket.socket:
        """Ask for a new supervisor. Its pid arrives on the returned socket, in a `born` message."""
        ours, theirs = _socket_pair(socket.SOCK_STREAM)
        with theirs:
            try:
                socket.send_fds(self._socket or self.start(), [b"."], [theirs.fileno()])
            except ConnectionError:  # the process has died
                socket.send_fds(self.start(), [b"."], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    def close(self) -> None:
        if self._socket and self._process:
            self._socket.close()
            self._process.kill()
            self._process.wait()
        self._socket = self._process = None


class SupervisorPool:
    """Keeps idle supervisors for reuse, and owns the zygote process that forks new ones."""

    def __init__(self) -> None:
        self._idle: deque[IdleSupervisor] = deque()  # the oldest first
        self._expiry_timer: asyncio.TimerHandle | None = None
        # Jobs get the limit that the scheduler started with, not the one that it raises itself to.
        self.open_files_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # This copy of ngnd comes first, since an upgrade may have installed another by now.
        import_path = [os.path.dirname(_PACKAGE_FOLDER), *filter(os.path.isabs, sys.path)]
        self._zygote = Zygote(
            [sys.executable, "-IS", _ZYGOTE_SCRIPT],  # isolated and without `site`, for size
            without_systemd_variables(os.environ),
            greeting=json.dumps([import_path, self.open_files_limit]).encode(),
        )

    def start(self) -> None:
        self._zygote.start()

    def spawn(self) -> socket.socket:
        """Ask for a new supervisor. Its pid arrives on the returned socket, in a `born` message."""
        return self._zygote.spawn()

    def release(self, stream: socket.socket, pid: int) -> None:
        """Keep an idle supervisor for a while, in case another run comes."""
        loop = asyncio.get_running_loop()
        self._idle.append(IdleSupervisor(stream, pid, loop.time() + _IDLE_TIMEOUT_S))
        if self._expiry_timer is None:
            self._expiry_timer = loop.call_later(_IDLE_TIMEOUT_S, self._expire_idle)

    def take_idle(self) -> IdleSupervisor | None:
        while self._idle:
            supervisor = self._idle.pop()  # the newest, so that any surplus expires
            if is_alive(supervisor.stream):
                return supervisor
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
        self._expiry_timer = None
        self._zygote.close()


def _socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    """The second is for another process, and blocks even if gevent or a default timeout says no."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
    os.set_blocking(theirs.fileno(), True)
    return ours, theirs
