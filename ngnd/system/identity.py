"""Telling one boot, and one process, from any other."""

from __future__ import annotations

import functools
import os


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def booted_with_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def process_identity(pid: int) -> str | None:
    """A name that a later process with the same pid will not have; None if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    state, start_ticks = fields[0], int(fields[19])
    return None if state == b"Z" else f"{boot_id()}:{start_ticks}"


@functools.cache
def host_name() -> str:
    """As it was when first asked for, so that all parts of a scheduler agree after a rename."""
    return os.uname().nodename
