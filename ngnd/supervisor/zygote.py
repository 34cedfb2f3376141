"""A small process that forks supervisors. The daemon is too large to fork cheaply, or safely."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
import sys

from ngnd.supervisor.main import serve_runs
from ngnd.system import libc

# Lower descriptors are filled with /dev/null. No pipe then gets one of the fixed numbers that a
# job's descriptors are copied to, where it could be overwritten before its own turn.
_FIRST_FREE_FD = 10


def main(open_files: int) -> None:
    """Fork a supervisor for each socket that arrives on stdin, until the daemon closes it."""
    requests = socket.socket(fileno=os.dup(0))
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    while os.dup(null) < _FIRST_FREE_FD:
        pass
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, hard))
    libc.prctl(libc.PR_SET_NAME, b"ngn-zygote")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.chdir("/")
    gc.freeze()  # or a collection in a supervisor would copy every page that it shares
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        if not request:
            return
        for link in descriptors:
            with contextlib.suppress(OSError):  # the daemon sees the socket close
                if pid := os.fork():
                    os.write(link, b'{"op": "born", "pid": %d}\n' % pid)
                else:
                    _become_supervisor(requests, null, link)
            os.close(link)


def _become_supervisor(requests: socket.socket, null: int, link: int) -> None:
    try:
        os.dup2(null, requests.fileno(), inheritable=False)
        os.set_inheritable(link, False)
        serve_runs(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, link))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
