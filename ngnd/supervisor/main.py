"""A supervisor process's main loop: it takes one run at a time from its daemon.

Forking and ending an interpreter costs more than all else in a short run, so a busy scheduler
reuses its supervisors.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from typing import cast

from ngnd.core.messages import Decoder, encode
from ngnd.core.spec import RunSpec
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.preload import PreloadTemplate
from ngnd.supervisor.run import Supervisor
from ngnd.supervisor.runtime_start import WarmSources
from ngnd.supervisor.standby import Standby
from ngnd.system import cgroup, libc

# Pages that a supervisor touches in a scope keep that scope's memory cgroup alive in the kernel.
_MAX_RUNS = 500
_READ_BYTES = 64 << 10
_MAX_DESCRIPTORS = 4  # the gate, and for `ngn shell` its stdin, stdout and stderr
_IDLE_CGROUP = cgroup.own_path()  # the zygote's, since this is read before the fork


def serve_runs(daemon: socket.socket, standby: Standby | None = None) -> None:
    """The process must lead a session. With a standby, it serves only one run."""
    with contextlib.closing(PreloadTemplate()) as template:
        _serve_runs(daemon, WarmSources(standby, template), 1 if standby else _MAX_RUNS)


def _serve_runs(daemon: socket.socket, sources: WarmSources, max_runs: int) -> None:
    signal_fd = _set_up_process()
    for run_count in range(1, max_runs + 1):
        if (received := _receive_spec(daemon)) is None:
            return
        spec, gate = received
        link = DaemonLink(daemon)
        supervisor = Supervisor(spec, link, gate, signal_fd, sources)
        supervisor.run()
        if run_count == max_runs or link.daemon is not daemon or not supervisor.reusable:
            return
        supervisor.close()
        if (template := sources.template.describe()) is None:
            sources.template.close()
        try:
            if spec["unit"]:  # leave the scope, which ends it
                folder = sources.template.cgroup_folder() if template else _IDLE_CGROUP
                cgroup.write(folder, "cgroup.procs", 0)
            daemon.sendall(encode({"op": "idle", **({"template": template} if template else {})}))
        except OSError:  # a user may not move a process back to a login session
            return
        if template and not _wait_beside_template(daemon, signal_fd, sources.template):
            return


def _wait_beside_template(daemon: socket.socket, signal_fd: int, template: PreloadTemplate) -> bool:
    """Returns whether the daemon has spoken. If the template ends, so must its scope."""
    while daemon.fileno() not in select.select([daemon.fileno(), signal_fd], [], [])[0]:
        if signal.SIGTERM in os.read(signal_fd, _READ_BYTES) or not template.is_alive:
            return False
    return True


def _set_up_process() -> int:
    """Returns a pipe from which the numbers of arriving signals can be read."""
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
