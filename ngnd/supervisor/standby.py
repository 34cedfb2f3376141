"""A copy of the shared template that waits to be made a job.

A supervisor that comes from that template forks it before it receives its run. So it is the
supervisor's child, as a job must be, and its memory holds nothing of any other run.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import socket
import sys

from ngnd.core.spec import RunSpec
from ngnd.core.warm_starts import start_alike
from ngnd.supervisor import become
from ngnd.supervisor.environment import JobEnvironment

_MAX_DESCRIPTORS = 6  # the job's five, and its working folder
_MAX_VARIABLE_BYTES = 128 << 10  # the kernel's limit for one that is passed to a program
_USER_PACKAGES = ".local/lib/python{}.{}/site-packages".format(*sys.version_info)


class Standby:
    """The supervisor's end of the waiting process."""

    def __init__(self, pid: int, control: socket.socket) -> None:
        self._pid: int | None = pid
        self._control = control

    def suits(self, spec: RunSpec, environment: JobEnvironment) -> bool:
        """Whether the job would behave as it does in an interpreter that was started for it."""
        if self._pid is None or spec["sandbox"] or environment.secret_files:
            return False
        variables = environment.variables
        sizes = (len(os.fsencode(f"{name}={value}")) for name, value in variables.items())
        if not start_alike(os.environ, variables) or max(sizes) >= _MAX_VARIABLE_BYTES:
            return False
        homes = {os.path.expanduser("~"), variables["HOME"]}
        with environment.credentials.assume():
            own_packages = any(os.path.exists(f"{home}/{_USER_PACKAGES}") for home in homes)
        return len(homes) == 1 or not own_packages

    def start(self, spec: RunSpec, environment: JobEnvironment, fds: list[int]) -> int | None:
        """Make the process the job, with these as its first descriptors. Returns its pid."""
        request = (tuple(become.identity_of(spec, environment)), environment.variables)
        with contextlib.suppress(OSError):  # the job then starts fresh
            with environment.credentials.assume():
                folder = os.open(".", os.O_PATH)
            try:
                socket.send_fds(self._control, [b"."], [*fds, folder])
            finally:
                os.close(folder)
            self._control.sendall(marshal.dumps(request))
            self._control.shutdown(socket.SHUT_WR)
            if self._control.recv(1):
                pid, self._pid = self._pid, None
                return pid
        return None

    def close(self) -> None:
        """End the process, unless it has become the job."""
        self._control.close()
        if self._pid is not None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = None


def wait_to_become_job(control: socket.socket) -> dict[str, str]:
    """In the waiting process: returns the job's variables, or exits."""
    try:
        _, (*fds, folder), _, _ = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)
        data = b""
        while chunk := control.recv(1 << 16):
            data += chunk
        identity, variables = marshal.loads(data)
        if any("\0" in name + value or "=" in name for name, value in variables.items()):
            os._exit(1)
        os.fchdir(folder)
        for number, descriptor in enumerate(fds):
            os.dup2(descriptor, number)
        highest = max(*fds, folder, control.fileno())
        os.closerange(len(fds), control.fileno())
        os.closerange(control.fileno() + 1, highest + 1)
        become.take_identity(become.JobIdentity(*identity))
        control.sendall(b".")
        control.close()
    except BaseException:
        os._exit(1)
    return dict(variables)
