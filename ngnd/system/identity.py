"""Telling one boot, and one process, from any other."""

from __future__ import annotations


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def process_identity(pid: int) -> str | None:
    """A name that a later process with the same pid will not have; None if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else f"{boot_id()}:{int(fields[19])}"
