"""Reading and writing the unified cgroup tree."""

from __future__ import annotations

import contextlib
import os

# A hybrid host keeps the unified tree to one side, without controllers.
ROOT = "/sys/fs/cgroup/unified" if os.path.isdir("/sys/fs/cgroup/unified") else "/sys/fs/cgroup"
_READ_BYTES = 16 << 10


def own_path() -> str:
    """The folder of this process's cgroup."""
    return path_of("self")


def path_of(pid: int | str) -> str:
    return ROOT + read(f"/proc/{pid}", "cgroup").rpartition("0::")[2].strip()


def ancestors(folder: str) -> list[str]:
    """The folders of the cgroups above one, the nearest first."""
    found = []
    while folder.startswith(f"{ROOT}/"):
        folder = os.path.dirname(folder)
        found.append(folder)
    return found


def read(folder: str, name: str) -> str:
    descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
    try:
        data = b""
        while chunk := os.read(descriptor, _READ_BYTES):
            data += chunk
        return data.decode(errors="replace")
    finally:
        os.close(descriptor)


def write(folder: str, name: str, value: object) -> None:
    descriptor = os.open(f"{folder}/{name}", os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def read_counter(folder: str, name: str, key: str) -> int:
    """One value from a file of `key value` lines."""
    return read_counters(folder, name, key)[0]


def read_counters(folder: str, name: str, *keys: str) -> list[int]:
    words = read(folder, name).split()
    return [int(words[words.index(key) + 1]) for key in keys]


def pids_below(folder: str) -> list[int]:
    """The processes of a cgroup and of its descendants."""
    pids: list[int] = []
    for below, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            pids += map(int, read(below, "cgroup.procs").split())
    return [pid for pid in pids if pid]  # 0 stands for one in another namespace
