"""A job's processes, as a cgroup or else as the supervisor's descendants."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable

from ngnd.core.spec import LimitsSpec
from ngnd.system import cgroup

CPU_PERIOD = 100_000  # microseconds


class ProcessTree:
    """As a subreaper, the supervisor stays an ancestor of whatever the job starts."""

    enforces: frozenset[str] = frozenset()
    events: int | None = None  # a descriptor that signals when the tree empties

    def enter(self, pid: int) -> None:
        pass

    def populated(self, has_children: bool) -> bool:
        return has_children

    def pids(self) -> list[int]:
        import psutil

        return [child.pid for child in psutil.Process().children(recursive=True)]

    def kill(self) -> None:
        send(self.pids(), signal.SIGKILL)

    def cpu_ms(self) -> int | None:
        return None

    def memory_peak(self) -> int | None:
        return None

    def ran_out_of_memory(self) -> bool:
        return False

    def hit_task_limit(self) -> bool:
        return False

    def close(self) -> None:
        if self.events is not None:
            os.close(self.events)


class CgroupTree(ProcessTree):
    """A child cgroup of the scope. The supervisor stays outside it, and so outlives its limits."""

    def __init__(self, unit: str, limits: LimitsSpec) -> None:
        scope = cgroup.own()
        if os.path.basename(scope).removeprefix("_") != unit:
            raise OSError(f"systemd did not move the run into {unit}")
        self._job = f"{scope}/job"
        wanted = {"memory": True, "pids": limits["tasks"], "cpu": limits["cpu"]}
        offered = cgroup.read(scope, "cgroup.controllers").split()
        self.enforces = frozenset(name for name in offered if wanted.get(name))
        for field, controller in (("cpu", "cpu"), ("io_weight", "io")):
            if limits.get(field) and controller not in offered:
                raise OSError(f"limits.{field}: the scope has no {controller} controller")
        os.mkdir(self._job)
        if self.enforces:  # a cgroup with processes cannot hand controllers down
            os.mkdir(f"{scope}/supervisor")
            cgroup.write(f"{scope}/supervisor", "cgroup.procs", 0)
            cgroup.write(scope, "cgroup.subtree_control", " ".join(f"+{c}" for c in self.enforces))
        self._limits = limits
        self.events = os.open(f"{self._job}/cgroup.events", os.O_RDONLY)

    def enter(self, pid: int) -> None:
        job, limits = self._job, self._limits
        if "memory" in self.enforces:
            cgroup.write(job, "memory.oom.group", 1)
            if limits["memory"]:
                cgroup.write(job, "memory.max", limits["memory"])
                with contextlib.suppress(FileNotFoundError):  # a kernel without swap
                    cgroup.write(job, "memory.swap.max", 0)
        if "pids" in self.enforces:
            cgroup.write(job, "pids.max", limits["tasks"])
        if limits["cpu"]:
            cgroup.write(job, "cpu.max", f"{limits['cpu'] * CPU_PERIOD // 100} {CPU_PERIOD}")
        cgroup.write(job, "cgroup.procs", pid)

    def populated(self, has_children: bool) -> bool:
        assert self.events is not None
        return b"populated 1" in os.pread(self.events, 100, 0)

    def pids(self) -> list[int]:
        return cgroup.members(self._job)

    def kill(self) -> None:
        try:
            cgroup.write(self._job, "cgroup.kill", 1)
        except FileNotFoundError:  # before Linux 5.14
            super().kill()

    def cpu_ms(self) -> int | None:
        return round(cgroup.counter(self._job, "cpu.stat", "usage_usec") / 1000)

    def memory_peak(self) -> int | None:
        if "memory" in self.enforces:
            with contextlib.suppress(FileNotFoundError):  # before Linux 5.19
                return int(cgroup.read(self._job, "memory.peak"))
        return None

    def ran_out_of_memory(self) -> bool:
        if "memory" not in self.enforces:
            return False
        return cgroup.counter(self._job, "memory.events", "oom_kill") > 0

    def hit_task_limit(self) -> bool:
        return "pids" in self.enforces and cgroup.counter(self._job, "pids.events", "max") > 0


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def total(pids: Iterable[int], file: str, *names: str) -> list[int]:
    """Sums of the named numbers in each process's /proc file."""
    sums = dict.fromkeys(names, 0)
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in cgroup.read(f"/proc/{pid}", file).splitlines():
                name, _, value = line.partition(":")
                if name in sums:
                    sums[name] += int(value.split()[0])
    return list(sums.values())


def describe(pids: list[int]) -> str:
    """Names only: arguments may hold a password."""
    names = []
    for pid in pids[:20]:
        with contextlib.suppress(OSError):
            names.append(f"{cgroup.read(f'/proc/{pid}', 'comm').strip()} ({pid})")
    return ", ".join(names) + (f" and {len(pids) - 20} more" if len(pids) > 20 else "")
