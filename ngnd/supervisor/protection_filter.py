"""The filter of system calls that `sandbox.protect` implies, for bubblewrap to load."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from typing import Any

from ngnd.core.protections import PROTECTIONS, RefusedCall
from ngnd.supervisor.syscall_filter import export_bpf, libseccomp

_PERSONALITY_BITS = 32
_IS_S390 = os.uname().machine.startswith("s390")
# Calls that are newer than Debian 12's libseccomp. Their numbers are the same on all but MIPS.
_NEWER_CALLS = {"fchmodat2": 452}


def compile_filter(names: Sequence[str]) -> bytes:
    """The filter as a BPF program."""
    seccomp = libseccomp()
    program = seccomp.SyscallFilter(seccomp.ALLOW)
    # Another architecture's numbers would get past the rules.
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    for name in names:
        for call in PROTECTIONS[name].refused:
            _refuse(program, call)
        for absent in PROTECTIONS[name].absent:
            program.add_rule(seccomp.ERRNO(errno.ENOSYS), _number(absent))
    if "personality" in names:
        # Leaves the usual personality, 0, and the query for it, which has every bit set.
        for bit in range(_PERSONALITY_BITS):
            this, following = 1 << bit, 1 << (bit + 1) % _PERSONALITY_BITS
            _refuse(program, RefusedCall("personality", 0, this | following, this))
    return export_bpf(program)


def _refuse(program: Any, call: RefusedCall) -> None:
    seccomp = libseccomp()
    if call.name == "mmap" and (_IS_S390 or _number("mmap2") >= 0):
        if _IS_S390:
            raise OSError(0, "sandbox: write-execute cannot be enforced on s390")
        call = RefusedCall("mmap")  # the old form, whose arguments are behind a pointer
    elif call.name == "clone" and _IS_S390:
        call = call._replace(argument=1)
    tests = [seccomp.Arg(call.argument, seccomp.MASKED_EQ, call.mask, call.value)]
    program.add_rule(seccomp.ERRNO(errno.EPERM), _number(call.name), *(tests if call.mask else ()))


def _number(name: str) -> int:
    """Negative for a call that this architecture lacks, which libseccomp then leaves out."""
    seccomp = libseccomp()
    number: int = seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
    return _NEWER_CALLS[name] if number == -1 else number
