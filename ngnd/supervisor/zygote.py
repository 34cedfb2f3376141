"""A small process that forks supervisors. The daemon is too large to fork cheaply, or safely."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from ngnd.supervisor.main import serve_runs
from ngnd.supervisor.standby import Standby, wait_to_become_job
from ngnd.system import libc
from ngnd.system.descriptors import unread_bytes

# Lower descriptors are filled with /dev/null. No pipe then gets one of the fixed numbers that a
# job's descriptors are copied to, where it could be overwritten before its own turn.
_FIRST_FREE_FD = 10


def main(open_files: int) -> None:
    """Fork a supervisor for each socket that arrives on stdin, until the daemon closes it."""
    requests, null = _set_up(open_files, b"ngn-zygote")
    while (link := _receive_link(requests)) is not None:
        with contextlib.suppress(OSError):  # the daemon sees the socket close
            if pid := os.fork():
                _announce(link, pid)
            else:
                _leave_zygote(requests, null, link)
                _become_supervisor(link)
        os.close(link)


def serve_with_standbys(open_files: int, before_forks: Callable[[int], None]) -> dict[str, str]:
    """As `main`, but each supervisor has a standby. Returns only in one that has become a job.

    It returns the job's variables. `before_forks` gets the socket, once for all the requests that
    are waiting in it.
    """
    requests, null = _set_up(open_files, b"ngn-template")
    # The daemon may have been started with these ignored, and a job must not inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    while requests.recv(1, socket.MSG_PEEK):
        request_count = unread_bytes(requests.fileno())  # each is one byte
        before_forks(requests.fileno())
        for _ in range(request_count):
            if (link := _receive_link(requests)) is None:
                os._exit(0)
            with contextlib.suppress(OSError):  # the daemon sees the socket close
                if not os.fork():
                    _leave_zygote(requests, null, link)
                    return _split_into_supervisor_and_standby(link)
            os.close(link)
    os._exit(0)


def _split_into_supervisor_and_standby(link: int) -> dict[str, str]:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        supervisor_end, standby_end = socket.socketpair()
        if pid := os.fork():
            standby_end.close()
            # Only now, or the standby could be born in the scope, where only the supervisor may be.
            _announce(link, os.getpid())
            _become_supervisor(link, Standby(pid, supervisor_end))
    except OSError:
        os._exit(0)
    os.close(link)
    supervisor_end.close()
    return wait_to_become_job(standby_end)


def _set_up(open_files: int, name: bytes) -> tuple[socket.socket, int]:
    """Returns the socket for requests, and a descriptor of /dev/null."""
    requests = socket.socket(fileno=os.dup(0))
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    while os.dup(null) < _FIRST_FREE_FD:
        pass
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, hard))
    libc.prctl(libc.PR_SET_NAME, name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.chdir("/")
    gc.freeze()  # or a collection in a supervisor would copy every page that it shares
    gc.enable()
    return requests, null


def _receive_link(requests: socket.socket) -> int | None:
    """A new supervisor's socket to the daemon. None once the daemon has gone."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        if descriptors or not request:
            return descriptors[0] if descriptors else None


def _announce(link: int, pid: int) -> None:
    os.write(link, b'{"op": "born", "pid": %d}\n' % pid)


def _leave_zygote(requests: socket.socket, null: int, link: int) -> None:
    os.dup2(null, requests.detach(), inheritable=False)
    os.set_inheritable(link, False)
    os.setsid()


def _become_supervisor(link: int, standby: Standby | None = None) -> NoReturn:
    try:
        serve_runs(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, link), standby)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
