"""Running out of memory: which job the kernel kills first, and whose limit it was.

The kernel kills the process with the highest sum of its own size and its `oom_score_adj`, both in
thousandths of the memory that ran out, and then the rest of that process's job. A job of many small
processes would so outlast a modest neighbour. Its supervisor therefore adds the size of the rest of
the job to each process's score.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from ngnd.core.units import format_size
from ngnd.system import cgroup
from ngnd.system.processes import sum_proc_fields

JOB_SCORE = 200  # above the host's services, which have 0, and the daemon, which has less
_MAX_SCORE = 1000


class MemoryRoom(NamedTuple):
    """The size of the memory that would run out first, and how much of it is left."""

    total_bytes: int
    free_bytes: int


def set_score(pid: int, score: int) -> None:
    # A user may not go below the score that root gave the scheduler. That one is high enough.
    with contextlib.suppress(PermissionError):
        cgroup.write(f"/proc/{pid}", "oom_score_adj", min(score, _MAX_SCORE))


def score_as_one(pids: Iterable[int], job_bytes: int, total_bytes: int) -> None:
    """Make each of a job's processes count for as much as the whole job."""
    for pid in pids:
        own_bytes = sum(sum_proc_fields([pid], "status", "VmRSS", "VmSwap")) * 1024
        with contextlib.suppress(OSError):  # it has ended
            set_score(pid, JOB_SCORE + _MAX_SCORE * max(0, job_bytes - own_bytes) // total_bytes)


def memory_room(ancestors: Iterable[str]) -> MemoryRoom:
    """Of the host and of the cgroups above a job, the one with the least memory left."""
    total_kib, free_kib = cgroup.read_counters("/proc", "meminfo", "MemTotal:", "MemAvailable:")
    rooms = [MemoryRoom(total_kib * 1024, free_kib * 1024)]
    for folder in ancestors:
        if limit_bytes := _limit_of(folder):
            used_bytes = int(cgroup.read(folder, "memory.current"))
            rooms.append(MemoryRoom(limit_bytes, limit_bytes - used_bytes))
    return min(rooms, key=lambda room: room.free_bytes)


def times_limit_was_hit(folder: str) -> int:
    """How often this cgroup's own limit has run out. The host's root cgroup has none."""
    try:
        return cgroup.read_counter(folder, "memory.events.local", "oom")
    except FileNotFoundError:
        return 0


def describe_own_limit(limit_bytes: int) -> str:
    return f"went over its memory limit of {format_size(limit_bytes)}"


def describe_outer_limit(folder: str) -> str:
    name = "this container" if folder == cgroup.ROOT else os.path.basename(folder)
    limit_bytes = _limit_of(folder)  # None if it has just been lifted
    size = f" of {format_size(limit_bytes)}" if limit_bytes else ""
    return f"{name} went over its memory limit{size}"


def _limit_of(folder: str) -> int | None:
    try:
        limit = cgroup.read(folder, "memory.max").strip()
    except FileNotFoundError:
        return None
    return None if limit == "max" else int(limit)
