"""A supervisor's life: one run at a time, for as long as its daemon soon has another.

Forking and ending an interpreter costs more than all else in a short run, so a busy scheduler uses
each supervisor again.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import cast

from ngnd.core.messages import Decoder
from ngnd.core.spec import Spec
from ngnd.supervisor.link import Link
from ngnd.supervisor.run import Supervisor
from ngnd.system import cgroup, credentials

MOST_RUNS = 500  # the pages that it touches pin each scope's memory cgroup in the kernel
HOME = cgroup.own()  # read in the zygote


def work(daemon: socket.socket) -> None:
    os.setsid()
    credentials.prctl(credentials.PR_SET_NAME, b"ngn-supervisor")
    credentials.prctl(credentials.PR_SET_CHILD_SUBREAPER, 1)
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    for left in reversed(range(MOST_RUNS)):
        if (order := _next_order(daemon)) is None:
            return
        spec, gate = order
        link = Link(daemon)
        supervisor = Supervisor(spec, link, gate, signals)
        supervisor.run()
        if not (left and link.daemon is daemon and supervisor.clear_away()):
            return
        try:
            if spec["unit"]:
                cgroup.write(HOME, "cgroup.procs", 0)
            daemon.sendall(b'{"op": "idle"}\n')
        except OSError:  # a user may not move a process back to a login session
            return


def _next_order(daemon: socket.socket) -> tuple[Spec, int] | None:
    decoder, gate = Decoder(), -1
    with contextlib.suppress(ConnectionError):
        while True:
            data, descriptors, _, _ = socket.recv_fds(daemon, 1 << 16, 1)
            for gate in descriptors:
                os.set_inheritable(gate, False)
            messages = decoder.feed(data)
            if not data or {"op": "drop"} in messages:
                break
            # Whatever has an `op` was meant for the last run.
            for spec in (message for message in messages if "op" not in message):
                return cast(Spec, spec), gate
    return None
