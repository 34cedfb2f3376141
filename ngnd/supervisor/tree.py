"""A job's processes, as a cgroup or else as the supervisor's descendants."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable

from ngnd.core.spec import LimitsSpec
from ngnd.system import cgroup

_CPU_PERIOD_US = 100_000
_MAX_NAMED_PROCESSES = 20


class ProcessTree:
    """A job's processes, found as the supervisor's descendants. It enforces and counts nothing.

    As a subreaper, the supervisor stays an ancestor of whatever the job starts.
    """

    controllers: frozenset[str] = frozenset()  # the cgroup controllers that apply to the job
    events_fd: int | None = None  # signals POLLPRI when the tree empties

    def add(self, pid: int) -> None:
        """Put a new child of the supervisor under the tree's limits."""

    def is_populated(self, has_children: bool) -> bool:
        return has_children

    def pids(self) -> list[int]:
        import psutil  # loaded only when needed: it takes over a megabyte

        return [child.pid for child in psutil.Process().children(recursive=True)]

    def kill(self) -> None:
        send_signal(self.pids(), signal.SIGKILL)

    def cpu_ms(self) -> int | None:
        return None

    def peak_memory_bytes(self) -> int | None:
        return None

    def ran_out_of_memory(self) -> bool:
        return False

    def hit_task_limit(self) -> bool:
        return False

    def close(self) -> None:
        if self.events_fd is not None:
            os.close(self.events_fd)


class CgroupTree(ProcessTree):
    """A job's processes in a child cgroup of the scope, whose limits spare the supervisor."""

    def __init__(self, unit: str, limits: LimitsSpec) -> None:
        scope = cgroup.own_path()
        if os.path.basename(scope).removeprefix("_") != unit:
            raise OSError(f"systemd did not move the run into {unit}")
        self._job = f"{scope}/job"
        wanted = {"memory": True, "pids": limits["tasks"], "cpu": limits["cpu"]}
        available = cgroup.read(scope, "cgroup.controllers").split()
        self.controllers = frozenset(name for name in available if wanted.get(name))
        for field, controller in (("cpu", "cpu"), ("io_weight", "io")):
            if limits.get(field) and controller not in available:
                raise OSError(f"limits.{field}: the scope has no {controller} controller")
        os.mkdir(self._job)
        if self.controllers:  # a cgroup with processes cannot hand controllers down
            os.mkdir(f"{scope}/supervisor")
            cgroup.write(f"{scope}/supervisor", "cgroup.procs", 0)
            enable = " ".join(f"+{name}" for name in self.controllers)
            cgroup.write(scope, "cgroup.subtree_control", enable)
        self._limits = limits
        self.events_fd = os.open(f"{self._job}/cgroup.events", os.O_RDONLY)

    def add(self, pid: int) -> None:
        job, limits = self._job, self._limits
        if "memory" in self.controllers:
            cgroup.write(job, "memory.oom.group", 1)
            if limits["memory"]:
                cgroup.write(job, "memory.max", limits["memory"])
                with contextlib.suppress(FileNotFoundError):  # a kernel without swap
                    cgroup.write(job, "memory.swap.max", 0)
        if "pids" in self.controllers:
            cgroup.write(job, "pids.max", limits["tasks"])
        if limits["cpu"]:
            quota_us = limits["cpu"] * _CPU_PERIOD_US // 100
            cgroup.write(job, "cpu.max", f"{quota_us} {_CPU_PERIOD_US}")
        cgroup.write(job, "cgroup.procs", pid)

    def is_populated(self, has_children: bool) -> bool:
        assert self.events_fd is not None
        return b"populated 1" in os.pread(self.events_fd, 100, 0)

    def pids(self) -> list[int]:
        return cgroup.pids_below(self._job)

    def kill(self) -> None:
        try:
            cgroup.write(self._job, "cgroup.kill", 1)
        except FileNotFoundError:  # before Linux 5.14
            super().kill()

    def cpu_ms(self) -> int | None:
        return round(cgroup.read_counter(self._job, "cpu.stat", "usage_usec") / 1000)

    def peak_memory_bytes(self) -> int | None:
        if "memory" in self.controllers:
            with contextlib.suppress(FileNotFoundError):  # before Linux 5.19
                return int(cgroup.read(self._job, "memory.peak"))
        return None

    def ran_out_of_memory(self) -> bool:
        if "memory" not in self.controllers:
            return False
        return cgroup.read_counter(self._job, "memory.events", "oom_kill") > 0

    def hit_task_limit(self) -> bool:
        return (
            "pids" in self.controllers and cgroup.read_counter(self._job, "pids.events", "max") > 0
        )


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


def describe_processes(pids: list[int]) -> str:
    """Names only: arguments may hold a password."""
    names = []
    for pid in pids[:_MAX_NAMED_PROCESSES]:
        with contextlib.suppress(OSError):
            names.append(f"{cgroup.read(f'/proc/{pid}', 'comm').strip()} ({pid})")
    unnamed = len(pids) - _MAX_NAMED_PROCESSES
    return ", ".join(names) + (f" and {unnamed} more" if unnamed > 0 else "")
