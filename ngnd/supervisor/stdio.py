"""Giving a job the stdin, stdout and stderr of whoever ran `ngn shell`."""

from __future__ import annotations

import fcntl
import os
import signal
import termios

from ngnd.core.spec import RunSpec
from ngnd.system.credentials import Credentials


def use_callers_stdio(spec: RunSpec, user: Credentials, child_fds: dict[int, int]) -> None:
    """Replace the job's ends of its pipes, which the supervisor then finds empty."""
    for number, descriptor in enumerate(spec.get("stdio", ())):
        if number in child_fds:
            os.close(child_fds[number])
        child_fds[number] = os.dup(descriptor)
    if spec.get("own_terminal"):
        terminal = spec["stdio"][0]
        # If the terminal goes away, the supervisor must stay to end the job.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.fchown(terminal, user.uid, -1)
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)  # the job inherits it as its controlling one


def put_in_foreground(spec: RunSpec, job_pid: int) -> None:
    if spec.get("own_terminal"):
        os.tcsetpgrp(spec["stdio"][0], job_pid)
