"""What loading a definition asks of the host, and the answers for a check on another machine."""

from __future__ import annotations

import grp
import os
import resource
from collections.abc import Callable
from typing import Any

from ngnd.core.definitions.located import FieldError
from ngnd.core.problem import InvalidError
from ngnd.core.syscalls import CallGroups, parse_groups
from ngnd.sources import except_files
from ngnd.system import accounts, trust
from ngnd.system.accounts import User
from ngnd.system.programs import run_systemd_program

SERVICE_OPEN_FILES = 524_288  # the hard limit that systemd gives every user, and the service

_ORDINARY_ID = 1000


class HostLookups:
    """This host's accounts, files and limits. A `Loader` looks at the host only through this."""

    def find_user(self, name: str) -> User:
        return accounts.find_user(name)

    def find_group(self, name: str) -> grp.struct_group:
        return accounts.find_group(name)

    def is_barred(self, user: User, path: str, wanted: int) -> bool:
        return trust.is_barred(user, path, wanted)

    def path_owner(self, path: str) -> int:
        return trust.path_owner(path)

    def is_plain_file(self, path: str) -> bool:
        """Whether it is a file that cannot be executed."""
        return os.path.isfile(path) and not os.access(path, os.X_OK)

    def read_except_file(self, path: str, user: str | None) -> tuple[str, ...]:
        return except_files.read_except_file(path, user)

    def syscall_groups(self) -> CallGroups | None:
        """The installed systemd's groups of system calls. None if they cannot be known here."""
        try:
            return parse_groups(run_systemd_program(["systemd-analyze", "syscall-filter"]))
        except OSError as error:
            raise InvalidError(f"needs systemd's lists of calls: {error}") from None

    def max_open_files(self) -> int:
        """The most that an ordinary user may have."""
        return min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], SERVICE_OPEN_FILES)


class OfflineLookups(HostLookups):
    """A host on which every account exists, is in every group, and may read every file."""

    def find_user(self, name: str) -> User:
        if name in ("root", "0"):
            return User("root", 0, 0, (0,), "/root")
        return User(name, _ORDINARY_ID, _ORDINARY_ID, (_ORDINARY_ID,), f"/home/{name}")

    def find_group(self, name: str) -> grp.struct_group:
        return grp.struct_group((name, "", _ORDINARY_ID, []))

    def is_barred(self, user: User, path: str, wanted: int) -> bool:
        return False

    def path_owner(self, path: str) -> int:
        return 0

    def is_plain_file(self, path: str) -> bool:
        return False

    def read_except_file(self, path: str, user: str | None) -> tuple[str, ...]:
        return ()

    def syscall_groups(self) -> None:
        return None

    def max_open_files(self) -> int:
        return SERVICE_OPEN_FILES


def look_up(field: str, find: Callable[[Any], Any], name: object) -> Any:
    """Call `find`, and attribute its error to `field`."""
    try:
        return find(name)
    except InvalidError as error:
        raise FieldError(field.split("."), str(error)) from None
