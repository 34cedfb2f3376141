"""A run's share of the processors and disks, and the slice in which that share holds.

A weight counts only among the siblings of a cgroup. Inside ngn.slice, `nice` and `io_weight` would
rank a job among the other jobs, while the slice as a whole still weighed as much as all of the
host's services. So a run with weights of its own gets a scope beside ngn.slice and system.slice.
"""

from __future__ import annotations

import os

from ngnd.core.task import Task
from ngnd.system.scope import ROOT_SLICE, SLICE

DEFAULT_WEIGHT = 100
_MAX_WEIGHT = 10_000
_WEIGHT_RATIO_PER_NICE = 1.25  # as in the kernel's scheduler
# Where `systemctl set-property` and `systemctl edit` leave their files.
_SLICE_OVERRIDES = [
    f"/{top}/systemd/{folder}/{SLICE}{suffix}"
    for top in ("etc", "run")
    for folder in ("system", "system.control")
    for suffix in ("", ".d")
]


def cpu_weight(task: Task) -> int:
    weight = round(DEFAULT_WEIGHT / _WEIGHT_RATIO_PER_NICE ** (task.nice or 0))
    return min(max(weight, 1), _MAX_WEIGHT)


def choose_slice(task: Task, controllers: frozenset[str]) -> str:
    own_cpu_weight = "cpu" in controllers and cpu_weight(task) != DEFAULT_WEIGHT
    own_io_weight = task.limits.io_weight not in (None, DEFAULT_WEIGHT)
    # A user's manager has no place beside the host's services.
    if not (own_cpu_weight or own_io_weight) or os.getuid() != 0:
        return SLICE
    # No job may get round what the administrator has set for all jobs together.
    return SLICE if any(map(os.path.lexists, _SLICE_OVERRIDES)) else ROOT_SLICE
