"""The protections that `sandbox.protect` can name. Each matches a setting of systemd.exec(5)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

# The flags of clone(2) for mounts, cgroups, the host name, IPC, users, pids and the network.
_NAMESPACE_FLAGS = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_TIME_NAMESPACE_FLAG = 0x80
_PROT_WRITE, _PROT_EXEC, _SHM_EXEC = 2, 4, 0o100000
_REALTIME_POLICIES = (1, 2, 6)  # FIFO, RR and DEADLINE
_SETUID_BITS = (0o4000, 0o2000)
# Which argument of each call is a file's mode.
_MODE_ARGUMENTS = {
    **dict.fromkeys(("chmod", "fchmod", "creat", "mkdir", "mknod"), 1),
    **dict.fromkeys(("fchmodat", "fchmodat2", "mkdirat", "mknodat", "open"), 2),
    "openat": 3,
}


class RefusedCall(NamedTuple):
    """A system call that fails if `argument & mask == value`; with no mask, always."""

    name: str
    argument: int = 0
    mask: int = 0
    value: int = 0


class Protection(NamedTuple):
    """What one protection takes from a job."""

    read_only: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    namespace: str | None = None  # as bubblewrap names it
    refused: tuple[RefusedCall, ...] = ()
    # Calls whose arguments a filter cannot read. They seem not to exist, so older ones are used.
    absent: tuple[str, ...] = ()


def _always(names: str) -> tuple[RefusedCall, ...]:
    return tuple(map(RefusedCall, names.split()))


def _with_bits(name: str, argument: int, bits: int) -> RefusedCall:
    return RefusedCall(name, argument, bits, bits)


_HOMES = ("/home", "/root", "/run/user")
_KERNEL_SETTINGS = ("acpi", "asound", "bus", "fs", "irq", "mtrr", "scsi", "sys", "sysrq-trigger")

# Those that are empty here are the supervisor's special cases.
PROTECTIONS: Mapping[str, Protection] = {
    "usr": Protection(read_only=("/usr", "/boot", "/efi")),
    "etc": Protection(read_only=("/etc",)),
    "files": Protection(),
    "homes": Protection(hidden=_HOMES),
    "home-files": Protection(read_only=_HOMES),
    "tmp": Protection(),
    "devices": Protection(
        capabilities=("CAP_MKNOD", "CAP_SYS_RAWIO"),
        refused=_always("ioperm iopl pciconfig_iobase pciconfig_read pciconfig_write"),
    ),
    "network": Protection(namespace="net"),
    "clock": Protection(
        capabilities=("CAP_SYS_TIME", "CAP_WAKE_ALARM"),
        refused=_always(
            "adjtimex clock_adjtime clock_adjtime64 clock_settime clock_settime64 settimeofday"
        ),
    ),
    "cgroups": Protection(read_only=("/sys/fs/cgroup",)),
    "hostname": Protection(
        read_only=("/proc/sys/kernel/hostname", "/proc/sys/kernel/domainname"),
        namespace="uts",
        refused=_always("sethostname setdomainname"),
    ),
    "kernel-logs": Protection(
        hidden=("/dev/kmsg",), capabilities=("CAP_SYSLOG",), refused=_always("syslog")
    ),
    "kernel-modules": Protection(
        hidden=("/usr/lib/modules",),
        capabilities=("CAP_SYS_MODULE",),
        refused=_always("init_module finit_module delete_module"),
    ),
    "kernel-tunables": Protection(
        read_only=("/sys", *(f"/proc/{name}" for name in _KERNEL_SETTINGS)),
        hidden=("/proc/kallsyms", "/proc/kcore"),
    ),
    "personality": Protection(),
    "write-execute": Protection(
        refused=(
            _with_bits("mmap", 2, _PROT_WRITE | _PROT_EXEC),
            _with_bits("mmap2", 2, _PROT_WRITE | _PROT_EXEC),
            _with_bits("mprotect", 2, _PROT_EXEC),
            _with_bits("pkey_mprotect", 2, _PROT_EXEC),
            _with_bits("shmat", 2, _SHM_EXEC),
        )
    ),
    "namespaces": Protection(
        refused=(
            *_always("setns"),
            *(_with_bits("unshare", 0, flag) for flag in (*_NAMESPACE_FLAGS, _TIME_NAMESPACE_FLAG)),
            *(_with_bits("clone", 0, flag) for flag in _NAMESPACE_FLAGS),
        ),
        absent=("clone3",),
    ),
    "realtime": Protection(
        refused=(
            *(RefusedCall("sched_setscheduler", 1, 0xFF, policy) for policy in _REALTIME_POLICIES),
            *_always("sched_setattr"),
        )
    ),
    "setuid-files": Protection(
        refused=tuple(
            _with_bits(name, argument, bit)
            for name, argument in _MODE_ARGUMENTS.items()
            for bit in _SETUID_BITS
        ),
        absent=("openat2",),
    ),
    "architecture": Protection(),
}


def needs_filter(names: tuple[str, ...] | list[str]) -> bool:
    """Whether any of these protections filters system calls."""
    return any(
        PROTECTIONS[name].refused or name in ("personality", "architecture") for name in names
    )
