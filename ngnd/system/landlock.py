"""Landlock domains, used only to keep processes of one user apart. See landlock(7).

A process in a domain cannot inspect any process outside it: not its environment, its memory or its
open files. That holds for every domain, so ours restrict as little else as the kernel allows.
"""

from __future__ import annotations

import functools
import os
import struct

from ngnd.system.libc import syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # on all architectures but MIPS
_GET_ABI_VERSION = 1
_RULE_PATH_BENEATH = 1
_ACCESS_REFER = 1 << 13  # to link or rename a file into another folder
_SCOPE_SIGNAL = 1 << 1
_REFER_ABI = 2  # Linux 5.19. Before it, no process in a domain can move a file to another folder.
_SCOPE_ABI = 6  # Linux 6.12
_RULESET = struct.Struct("QQQ")  # handled file access, handled network access, scopes
_PATH_BENEATH = struct.Struct("=Qi")  # allowed access, the folder's descriptor


@functools.cache
def _abi_version() -> int:
    try:
        return syscall(_CREATE_RULESET, None, 0, _GET_ABI_VERSION)
    except OSError:  # not built in, not enabled, or filtered out by a container
        return 0


def is_available() -> bool:
    return _abi_version() >= _REFER_ABI


def forbids_mounts() -> bool:
    """A domain must restrict something: signals where it can, or else files, and so mounts."""
    return _abi_version() < _SCOPE_ABI


def enter_new_domain() -> None:
    """Put the calling thread, and all that it starts, in a domain of its own, for good.

    The thread needs CAP_SYS_ADMIN or no-new-privileges.
    """
    ruleset = _file_ruleset() if forbids_mounts() else _create_ruleset(scopes=_SCOPE_SIGNAL)
    try:
        syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _create_ruleset(*, file_access: int = 0, scopes: int = 0) -> int:
    return syscall(_CREATE_RULESET, _RULESET.pack(file_access, 0, scopes), _RULESET.size, 0)


def _file_ruleset() -> int:
    """A ruleset that handles one kind of access to files, and allows it everywhere."""
    ruleset = _create_ruleset(file_access=_ACCESS_REFER)
    root = os.open("/", os.O_PATH)
    try:
        syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, _PATH_BENEATH.pack(_ACCESS_REFER, root), 0)
    finally:
        os.close(root)
    return ruleset
