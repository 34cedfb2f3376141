"""Piping a message to a program."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from ngnd.core.problem import InvalidError
from ngnd.notify.errors import DeclinedError, DeliveryError
from ngnd.system import libc
from ngnd.system.accounts import find_user, own_user
from ngnd.system.processes import descendants, send_signal
from ngnd.system.reasons import reason

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_STDERR_FD = 2


def pipe_to_program(
    argv: Sequence[str],
    data: bytes,
    *,
    timeout_ms: int,
    show_output: bool,
    user: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Run a program in a clean environment, with `data` as its input. Raises DeliveryError."""
    try:
        account = find_user(user) if user else own_user()
    except InvalidError as error:
        raise DeliveryError(str(error)) from None
    switch_user = account.uid != os.geteuid()
    if switch_user and os.geteuid() != 0:
        raise DeliveryError(f"only root can run the command as {user}")
    environment = {
        "PATH": _PATH,
        "LANG": "C.UTF-8",
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        **(variables or {}),
    }
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=_STDERR_FD if show_output else subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=environment,
            start_new_session=True,
            user=account.uid if switch_user else None,
            group=account.gid if switch_user else None,
            extra_groups=account.groups if switch_user else None,
            umask=0o022,
            preexec_fn=_keep_orphans,  # safe among threads, as it takes no lock
        )
    except OSError as error:
        raise DeliveryError(f"cannot run {argv[0]}: {reason(error)}") from None
    with process:
        try:
            process.communicate(data, timeout_ms / 1000)
        except subprocess.TimeoutExpired:
            _kill_with_descendants(process.pid)
            raise DeliveryError("timed out") from None
    if process.returncode:
        advice = "" if show_output else "; `ngn notify-test` shows what it prints"
        raise DeclinedError(f"the program ended with status {process.returncode}{advice}")


def _keep_orphans() -> None:
    """Runs in the new process. As a subreaper, it stays an ancestor of whatever it starts."""
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)


def _kill_with_descendants(pid: int) -> None:
    """The program goes last, since its descendants can only be found while it lives."""
    send_signal([pid], signal.SIGSTOP)  # so that it neither starts more nor exits
    killed: set[int] = set()
    while found := set(descendants(pid)) - killed:
        send_signal(found, signal.SIGKILL)
        killed |= found
    os.killpg(pid, signal.SIGKILL)
