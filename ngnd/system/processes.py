"""Finding, measuring and signalling processes, any of which may end at any moment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from ngnd.system import cgroup

_HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")  # an option of the kernel


def descendants(pid: int) -> list[int]:
    """A process's children, their children and so on. Some may be missed while others exit."""
    if not _HAS_CHILDREN_FILES:
        return _descendants_by_scan(pid)
    found = _children(pid)
    for parent in found:  # the list grows as it is read
        found.extend(_children(parent))
    return found


def children(pid: int) -> list[int]:
    if _HAS_CHILDREN_FILES:
        return _children(pid)
    return _descendants_by_scan(pid, recursive=False)


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, cgroup.read(f"/proc/{pid}/task/{thread}", "children").split())
    return found


def _descendants_by_scan(pid: int, *, recursive: bool = True) -> list[int]:
    import psutil  # loaded only when needed: it takes over a megabyte

    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=recursive)]
    except psutil.Error:
        return []


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def sum_proc_fields(pids: Iterable[int], file: str, *names: str) -> list[int]:
    """Sums of the named numbers in each process's /proc file."""
    sums = dict.fromkeys(names, 0)
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in cgroup.read(f"/proc/{pid}", file).splitlines():
                name, _, value = line.partition(":")
                if name in sums:
                    sums[name] += int(value.split()[0])
    return list(sums.values())
