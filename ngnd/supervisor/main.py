"""A supervisor process's main loop: it takes one run at a time from its daemon.

Forking and ending an interpreter costs more than all else in a short run, so a busy scheduler
reuses its supervisors.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import cast

from ngnd.core.messages import Decoder, encode
from ngnd.core.spec import RunSpec
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.run import Supervisor
from ngnd.system import cgroup, libc

# Pages that a supervisor touches in a scope keep that scope's memory cgroup alive in the kernel.
_MAX_RUNS = 500
_READ_BYTES = 64 << 10
_MAX_DESCRIPTORS = 4  # the gate, and for `ngn shell` its stdin, stdout and stderr
_IDLE_CGROUP = cgroup.own_path()  # the zygote's, since this is read before the fork


def serve_runs(daemon: socket.socket) -> None:
    signal_fd = _set_up_process()
    for run_count in range(1, _MAX_RUNS + 1):
        if (received := _receive_spec(daemon)) is None:
            return
        spec, gate = received
        link = DaemonLink(daemon)
        supervisor = Supervisor(spec, link, gate, signal_fd)
        supervisor.run()
        if run_count == _MAX_RUNS or link.daemon is not daemon or not supervisor.reusable:
            return
        supervisor.close()
        try:
            if spec["unit"]:
                cgroup.write(_IDLE_CGROUP, "cgroup.procs", 0)  # leave the scope, which ends it
            daemon.sendall(encode({"op": "idle"}))
        except OSError:  # a user may not move a process back to a login session
            return


def _set_up_process() -> int:
    """Returns a pipe from which the numbers of arriving signals can be read."""
    os.setsid()
    libc.prctl(libc.PR_SET_NAME, b"ngn-supervisor")
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return reader


def _receive_spec(daemon: socket.socket) -> tuple[RunSpec, int] | None:
    """The next run's spec, and the descriptor on which its job waits to be started.

    Returns None if this process is no longer wanted.
    """
    decoder = Decoder()
    received: list[int] = []
    with contextlib.suppress(ConnectionError):
        while True:
            data, descriptors, _, _ = socket.recv_fds(daemon, _READ_BYTES, _MAX_DESCRIPTORS)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            received += descriptors
            messages = decoder.feed(data)
            if not data or {"op": "drop"} in messages:
                break
            for message in messages:
                if "op" not in message:  # any with an `op` was meant for the last run
                    gate, *message["stdio"] = received
                    return cast(RunSpec, message), gate
    return None
