"""Reading and writing the unified cgroup tree."""

from __future__ import annotations

import contextlib
import os

# A hybrid host keeps the unified tree to one side, without controllers.
ROOT = "/sys/fs/cgroup/unified" if os.path.isdir("/sys/fs/cgroup/unified") else "/sys/fs/cgroup"


def own() -> str:
    return ROOT + read("/proc/self", "cgroup").rpartition("0::")[2].strip()


def read(folder: str, name: str) -> str:
    descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 1 << 14), b"")).decode(errors="replace")
    finally:
        os.close(descriptor)


def write(folder: str, name: str, value: object) -> None:
    descriptor = os.open(f"{folder}/{name}", os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def counter(folder: str, name: str, key: str) -> int:
    words = read(folder, name).split()
    return int(words[words.index(key) + 1])


def members(folder: str) -> list[int]:
    pids: list[int] = []
    for below, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            pids += map(int, read(below, "cgroup.procs").split())
    return [pid for pid in pids if pid]  # 0 stands for one in another namespace
