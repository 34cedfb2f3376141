"""Telling that a process of this machine has died, and with it the handlers that ran inside it."""

from __future__ import annotations

import os

from ngnd.system.identity import boot_id, process_identity


def this_worker() -> str:
    """This process, as `ngn_fires.worker` names it. The text is a stored format."""
    return f"{_pid_namespace()} {os.getpid()} {process_identity(os.getpid())}"


def is_known_dead(worker: str, *, same_machine: bool) -> bool:
    """False if it is alive or out of sight. On the `same_machine`, another boot is over."""
    namespace, pid, identity = worker.split(" ")
    if not identity.startswith(boot_id()):
        return same_machine
    if namespace != _pid_namespace():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # it is another user's, and /proc may hide it
        return process_identity(int(pid)) not in (None, identity)
    return process_identity(int(pid)) != identity


def _pid_namespace() -> str:
    return str(os.stat("/proc/self/ns/pid").st_ino)
