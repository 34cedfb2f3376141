"""A job's processes, as a cgroup or else as the supervisor's descendants."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence

from ngnd.core.spec import LimitsSpec
from ngnd.supervisor import oom
from ngnd.system import cgroup
from ngnd.system.processes import children, descendants, send_signal

_CPU_PERIOD_US = 100_000
_MAX_NAMED_PROCESSES = 20
_UNRECLAIMABLE_MEMORY = ("anon", "shmem", "kernel_stack", "pagetables")  # in memory.stat


class ProcessTree:
    """A job's processes, found as the supervisor's descendants. It enforces and counts nothing.

    As a subreaper, the supervisor stays an ancestor of whatever the job starts.
    """

    controllers: frozenset[str] = frozenset()  # the cgroup controllers that apply to the job
    events_fd: int | None = None  # signals POLLPRI when the tree empties
    ancestors: Sequence[str] = ()  # the cgroups whose limits the job shares with other jobs
    template_pid: int | None = None  # a child of the supervisor that is no part of the job

    def add(self, pid: int) -> None:
        """Put a new child of the supervisor under the tree's limits."""

    def set_template_aside(self, pid: int) -> None:
        """Stop counting a process that the job has forked to be its task's template."""
        self.template_pid = pid

    def is_populated(self, has_children: bool) -> bool:
        if has_children and self.template_pid:
            return any(pid != self.template_pid for pid in children(os.getpid()))
        return has_children

    def pids(self) -> list[int]:
        return [pid for pid in descendants(os.getpid()) if pid != self.template_pid]

    def strays(self) -> list[int]:
        """The job's processes that have left its cgroup, as PAM makes those under `su` do."""
        return []

    def shield_supervisor(self) -> None:
        """Give the supervisor a share of the processors that the job cannot take."""

    def kill(self) -> None:
        send_signal(self.pids(), signal.SIGKILL)

    def cpu_ms(self) -> int | None:
        return None

    def peak_memory_bytes(self) -> int | None:
        return None

    def unreclaimable_bytes(self) -> int | None:
        """The memory that only ending the job would free."""
        return None

    def why_out_of_memory(self) -> str | None:
        """Whose memory ran out, if the kernel has killed a process of the job for that."""
        return None

    def why_forks_failed(self) -> str | None:
        """Which limit on tasks the job has run into, if any."""
        return None

    def close(self) -> None:
        if self.events_fd is not None:
            os.close(self.events_fd)


class CgroupTree(ProcessTree):
    """A job's processes in a child cgroup of the scope, whose limits spare the supervisor.

    A process that has left the cgroup is still the supervisor's descendant, and still counts.
    """

    def __init__(self, unit: str, limits: LimitsSpec) -> None:
        scope = cgroup.own_path()
        if os.path.basename(scope).removeprefix("_") != unit:
            raise OSError(f"systemd did not move the run into {unit}")
        self._scope, self._job = scope, f"{scope}/job"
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
        self._shares_cpu = "cpu" in available and "cpu" not in self.controllers
        if "memory" in self.controllers:
            self.ancestors = cgroup.ancestors(scope)
        self._earlier_ooms = {each: oom.times_limit_was_hit(each) for each in self.ancestors}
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

    def set_template_aside(self, pid: int) -> None:
        super().set_template_aside(pid)
        with contextlib.suppress(ProcessLookupError):
            cgroup.write(cgroup.own_path(), "cgroup.procs", pid)

    def is_populated(self, has_children: bool) -> bool:
        assert self.events_fd is not None
        # Read in any case, since poll() goes on reporting a change until it has been read.
        in_cgroup = b"populated 1" in os.pread(self.events_fd, 100, 0)
        return in_cgroup or super().is_populated(has_children)

    def pids(self) -> list[int]:
        return sorted({*cgroup.pids_below(self._job), *super().pids()})

    def strays(self) -> list[int]:
        unlisted = set(super().pids()).difference(cgroup.pids_below(self._job))
        return [pid for pid in unlisted if self._is_elsewhere(pid)]

    def _is_elsewhere(self, pid: int) -> bool:
        """A process that has just ended is not listed in its cgroup either."""
        try:
            return not f"{cgroup.path_of(pid)}/".startswith(f"{self._scope}/")
        except OSError:
            return False

    def shield_supervisor(self) -> None:
        # Not done at the start, since it has a cost and a short job does not need it.
        if self._shares_cpu and self.controllers:
            self._shares_cpu = False
            with contextlib.suppress(OSError):  # the job is no worse off without it
                cgroup.write(self._scope, "cgroup.subtree_control", "+cpu")

    def kill(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # before Linux 5.14
            cgroup.write(self._job, "cgroup.kill", 1)
        super().kill()

    def cpu_ms(self) -> int | None:
        return round(cgroup.read_counter(self._job, "cpu.stat", "usage_usec") / 1000)

    def peak_memory_bytes(self) -> int | None:
        if "memory" in self.controllers:
            with contextlib.suppress(FileNotFoundError):  # before Linux 5.19
                return int(cgroup.read(self._job, "memory.peak"))
        return None

    def unreclaimable_bytes(self) -> int | None:
        if "memory" not in self.controllers:
            return None
        total = sum(cgroup.read_counters(self._job, "memory.stat", *_UNRECLAIMABLE_MEMORY))
        with contextlib.suppress(FileNotFoundError):  # a kernel without swap
            total += int(cgroup.read(self._job, "memory.swap.current"))
        return total

    def why_out_of_memory(self) -> str | None:
        if "memory" not in self.controllers:
            return None
        kills, own_ooms = cgroup.read_counters(self._job, "memory.events", "oom_kill", "oom")
        if not kills:
            return None
        if self._limits["memory"] and (own_ooms or oom.times_limit_was_hit(self._scope)):
            return oom.describe_own_limit(self._limits["memory"])
        for folder in (self._scope, *self.ancestors):
            if oom.times_limit_was_hit(folder) > self._earlier_ooms.get(folder, 0):
                return oom.describe_outer_limit(folder)
        return "the host ran out of memory"

    def why_forks_failed(self) -> str | None:
        limit = self._limits["tasks"]
        if not limit or "pids" not in self.controllers:
            return None
        if not cgroup.read_counter(self._job, "pids.events", "max"):
            return None
        with contextlib.suppress(FileNotFoundError):  # before Linux 6.1
            if int(cgroup.read(self._job, "pids.peak")) < limit:
                return "it was held back by a limit on tasks that it shares with other jobs"
        return f"it was held to {limit} tasks"


def describe_processes(pids: list[int]) -> str:
    """Names only: arguments may hold a password."""
    names = []
    for pid in pids[:_MAX_NAMED_PROCESSES]:
        with contextlib.suppress(OSError):
            names.append(f"{cgroup.read(f'/proc/{pid}', 'comm').strip()} ({pid})")
    unnamed = len(pids) - _MAX_NAMED_PROCESSES
    return ", ".join(names) + (f" and {unnamed} more" if unnamed > 0 else "")
