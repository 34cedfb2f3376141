"""Sampling a running job, for what its cgroup does not do by itself."""

from __future__ import annotations

from typing import NamedTuple

from ngnd.core.spec import LimitsSpec
from ngnd.supervisor import oom
from ngnd.supervisor.tree import ProcessTree
from ngnd.system.processes import sum_proc_fields

_FIRST_ENFORCING_DELAY_S = 0.01
_ENFORCING_INTERVAL_S = 0.1  # while a limit depends on the samples
_FIRST_DELAY_S = 0.25  # most jobs are over by then, and are never sampled
_MIN_INTERVAL_S = 0.25
_MAX_INTERVAL_S = 10
_MAX_LIMITED_INTERVAL_S = 1  # for a job with limits, which a process may leave at any time
_FASTEST_GROWTH_BYTES_PER_S = 2 << 30
_RESCORE_STEP = 0.02  # of all memory: a smaller change in a job's size leaves its OOM scores alone


class BrokenLimit(NamedTuple):
    """A limit that a sample found the job to be over, as its outcome will say."""

    reason: str
    detail: str


class UsageSampler:
    """Enforces the limits that no cgroup does, and keeps the job's OOM scores up to date.

    A cgroup enforces nothing without its controller, nor for a process that has left it.
    """

    def __init__(self, limits: LimitsSpec) -> None:
        self._limits = limits
        self._scored_bytes = 0
        self._saw_strays = False  # processes of the job outside its cgroup
        self._peak_memory_bytes = 0
        self.next_delay_s = _ENFORCING_INTERVAL_S

    def first_delay_s(self, tree: ProcessTree) -> float:
        """How long after a command's start to take the first sample."""
        self._scored_bytes = 0
        return _FIRST_ENFORCING_DELAY_S if self._enforces_limits(tree) else _FIRST_DELAY_S

    def sample(self, tree: ProcessTree) -> BrokenLimit | None:
        tree.shield_supervisor()
        has_strays = bool(tree.strays())
        self._saw_strays |= has_strays
        enforcing = self._enforces_limits(tree)
        memory_bytes = None if has_strays else tree.unreclaimable_bytes()
        if enforcing or has_strays:
            sampled_bytes, tasks = self._measure(tree.pids())
            if broken := self._broken_limit(sampled_bytes, tasks):
                return broken
            memory_bytes = memory_bytes or sampled_bytes

        room = oom.memory_room(tree.ancestors)
        if memory_bytes is not None:
            self._update_scores(tree, memory_bytes, room.total_bytes)
        self.next_delay_s = _ENFORCING_INTERVAL_S if enforcing else self._relaxed_delay_s(room)
        return None

    def peak_bytes(self, tree: ProcessTree, largest_process_bytes: int) -> int:
        """The job's peak memory: by its cgroup, unless that did not count all of it."""
        counted_bytes = tree.peak_memory_bytes() or 0
        if counted_bytes and not self._saw_strays:
            return counted_bytes
        return max(counted_bytes, self._peak_memory_bytes, largest_process_bytes)

    def _enforces_limits(self, tree: ProcessTree) -> bool:
        limits = self._limits
        in_kernel = frozenset() if self._saw_strays else tree.controllers
        return bool(
            (limits["memory"] and "memory" not in in_kernel)
            or (limits["tasks"] and "pids" not in in_kernel)
        )

    def _measure(self, pids: list[int]) -> tuple[int, int]:
        """The processes' memory in bytes, and their number of threads."""
        rss_kib, swap_kib, tasks = sum_proc_fields(pids, "status", "VmRSS", "VmSwap", "Threads")
        memory_bytes = (rss_kib + swap_kib) * 1024
        if len(pids) > 1 and memory_bytes > self._peak_memory_bytes:
            # This is slower to read, but counts shared pages once.
            memory_bytes = sum(sum_proc_fields(pids, "smaps_rollup", "Pss", "SwapPss")) * 1024
        self._peak_memory_bytes = max(self._peak_memory_bytes, memory_bytes)
        return memory_bytes, tasks

    def _broken_limit(self, memory_bytes: int, tasks: int) -> BrokenLimit | None:
        max_memory_bytes, max_tasks = self._limits["memory"], self._limits["tasks"]
        if max_memory_bytes and memory_bytes > max_memory_bytes:
            return BrokenLimit("oom", oom.describe_own_limit(max_memory_bytes))
        if max_tasks and tasks > max_tasks:
            return BrokenLimit("killed", f"went over {max_tasks} tasks")
        return None

    def _update_scores(self, tree: ProcessTree, memory_bytes: int, total_bytes: int) -> None:
        if abs(memory_bytes - self._scored_bytes) > _RESCORE_STEP * total_bytes:
            self._scored_bytes = memory_bytes
            oom.score_as_one(tree.pids(), memory_bytes, total_bytes)

    def _relaxed_delay_s(self, room: oom.MemoryRoom) -> float:
        """As long as the job would need to take the memory that is left."""
        has_limits = self._limits["memory"] or self._limits["tasks"]
        longest_s = _MAX_LIMITED_INTERVAL_S if has_limits else _MAX_INTERVAL_S
        return min(max(room.free_bytes / _FASTEST_GROWTH_BYTES_PER_S, _MIN_INTERVAL_S), longest_s)
