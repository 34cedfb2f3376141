"""Secrets that a job gets as files, which exist only in its own mount namespace."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ngnd.core.spec import RunSpec
from ngnd.system import libc
from ngnd.system.credentials import Credentials

_FOLDER = "/run/ngn-secrets"  # on the host it is empty
_FOLDER_WITHOUT_ROOT = "/tmp/ngn-secrets"  # in the sandbox's own /tmp

_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT = 1, 2, 4, 8, 32
_MS_REC, _MS_SLAVE = 1 << 14, 1 << 19
_DATA_ONLY = _MS_NOSUID | _MS_NODEV | _MS_NOEXEC


def prepare_folder(spec: RunSpec) -> str:
    """The folder in which the job will find the files."""
    if os.getuid() == 0:
        if not os.path.isdir(_FOLDER):
            os.makedirs(_FOLDER, 0o755, exist_ok=True)
        return _FOLDER
    has_own_run_folder = spec["sandbox"] is not None and spec["sandbox"]["strict"]
    return _FOLDER if has_own_run_folder else _FOLDER_WITHOUT_ROOT


def mount_for_this_thread(files: Mapping[str, bytes], user: Credentials) -> None:
    """Give the calling thread, and what it starts, a mount namespace with these files. Needs root.

    In a sandbox, bubblewrap does this instead.
    """
    libc.unshare(_CLONE_NEWNS)
    libc.mount(None, "/", _MS_REC | _MS_SLAVE)  # the host's later mounts still arrive
    libc.mount("tmpfs", _FOLDER, _DATA_ONLY, f"mode=0500,uid={user.uid},gid={user.gid}")
    for path, contents in files.items():
        with open(path, "xb") as file:
            file.write(contents)
            os.fchown(file.fileno(), user.uid, user.gid)
            os.fchmod(file.fileno(), 0o400)
    libc.mount(None, _FOLDER, _MS_REMOUNT | _MS_RDONLY | _DATA_ONLY)
