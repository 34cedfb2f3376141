"""A process's priority for disk access, which its children inherit. See ioprio_set(2)."""

from __future__ import annotations

from ngnd.system.libc import syscall, syscall_number

_IOPRIO_SET = syscall_number(
    {"x86_64": 251, "i386": 289, "arm": 314, "powerpc": 273, "s390": 282, "mips64": 5273},
    generic=30,
)
_WHO_PROCESS = 1
_BEST_EFFORT_CLASS, _IDLE_CLASS = 2 << 13, 3 << 13


def set_io_priority(pid: int, level: int | str) -> None:
    """`level` is from 0 to 7, or `idle`."""
    priority = _BEST_EFFORT_CLASS | level if isinstance(level, int) else _IDLE_CLASS
    syscall(_IOPRIO_SET, _WHO_PROCESS, pid, priority)
