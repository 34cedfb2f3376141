"""A supervisor's end of a task's own template. runtime/preload.py is the other.

The template is the supervisor's child, so the runs that it forks can be too. It runs the user's
code, so nothing that it says is trusted.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket

from ngnd.core.messages import MAX_PID_BYTES
from ngnd.core.spec import RunSpec
from ngnd.core.warm_starts import startup_variables
from ngnd.supervisor.environment import JobEnvironment
from ngnd.system import cgroup
from ngnd.system.processes import children, sum_proc_fields

_FORK_TIMEOUT_S = 10
# What a template is started with, besides its variables, folder and user.
_SPEC_KEYS = ("key", "argv", "secrets", "umask", "nice", "ionice", "limits", "allow_setuid")


def run_variables(spec: RunSpec, environment: JobEnvironment) -> dict[str, str] | None:
    """The variables that differ from run to run. None if the run cannot use a template."""
    if "run_variables" not in spec or spec["sandbox"] or spec.get("stdio"):
        return None
    variables = {name: environment.variables[name] for name in spec["run_variables"]}
    return None if startup_variables(variables) else variables


def template_inputs(spec: RunSpec, environment: JobEnvironment) -> object:
    """All that a template depends on, besides its code. If this changes, it is replaced."""
    variables = environment.variables.copy()
    for name in spec["run_variables"]:
        del variables[name]
    brief = spec["brief"] or {}
    return (
        [spec.get(key) for key in _SPEC_KEYS],
        (brief["target"], brief["preload"], variables, environment.secret_files),
        (environment.cwd, os.stat(environment.cwd).st_ino, environment.credentials.ids),
    )


class PreloadTemplate:
    """The template that a supervisor keeps from one of a task's runs to the next, if it has one."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self._pidfd = -1
        self._control: socket.socket | None = None
        self._inputs: object = None

    def expect(self, inputs: object) -> int:
        """Returns the descriptor for a job that is to make a new template."""
        self.close()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._inputs = inputs
        return theirs.detach()

    def accept(self, job_pid: int) -> None:
        """Take the template, if the job has made one. Call this once the job has said `ready`."""
        pid = self._read_pid(timeout_s=0)
        if pid is None or pid == job_pid:
            self.close()
        else:
            self.pid, self._pidfd = pid, os.pidfd_open(pid)

    def suits(self, inputs: object) -> bool:
        return self.pid is not None and inputs == self._inputs

    def fork(self, fds: list[int]) -> int | None:
        """The pid of a job with these descriptors. None if the template is stale or dead."""
        assert self._control
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"."], fds)
            return self._read_pid(_FORK_TIMEOUT_S)
        return None

    def _read_pid(self, timeout_s: float) -> int | None:
        assert self._control
        self._control.settimeout(timeout_s)
        try:
            pid = int(self._control.recv(MAX_PID_BYTES))
        except (OSError, ValueError):
            return None
        return pid if pid != self.pid and pid in children(os.getpid()) else None

    @property
    def is_alive(self) -> bool:
        return self.pid is not None and not select.select([self._pidfd], [], [], 0)[0]

    def describe(self) -> dict[str, int] | None:
        """For the `idle` message. None if there is no live template."""
        if self.pid is None or not self.is_alive:
            return None
        (memory_kib,) = sum_proc_fields([self.pid], "status", "RssAnon")
        return {"pid": self.pid, "memory_bytes": memory_kib * 1024}

    def cgroup_folder(self) -> str:
        assert self.pid
        return cgroup.path_of(self.pid)

    def close(self) -> None:
        if self._control:
            self._control.close()
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # already reaped
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
                os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
            os.close(self._pidfd)
        self.pid = self._control = self._inputs = None
