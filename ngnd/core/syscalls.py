"""`sandbox.syscalls`: filters of system calls, written as for systemd's SystemCallFilter."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ngnd.core.problem import InvalidError
from ngnd.core.suggest import did_you_mean

CallGroups = Mapping[str, frozenset[str]]  # such as "@mount", and the calls in it

_ALWAYS_IN_ALLOW_LIST = "@default"
_NEEDED_TO_START = ("execve", "futex")


class SyscallFilter(NamedTuple):
    """A filter with its groups written out."""

    is_allow_list: bool
    calls: tuple[str, ...]


def check_filter_line(line: str) -> str:
    """Check the spelling of one line. Only a host can say whether its names exist."""
    words = line.strip().removeprefix("~").split()
    if any(":" in word for word in words):
        raise InvalidError("takes no error number; a refused call always gets EPERM")
    if not words or not all(re.fullmatch(r"@?[a-z0-9_-]{1,64}", word) for word in words):
        raise InvalidError(
            'must be calls and @groups with spaces between, such as "@system-service";'
            " a ~ in front of them all refuses them"
        )
    return line.strip()


def parse_groups(listing: str) -> CallGroups:
    """Read what `systemd-analyze syscall-filter` prints."""
    members: dict[str, list[str]] = {}
    current: list[str] = []
    for line in listing.splitlines():
        if line.startswith("@"):
            current = members[line.strip()] = []
        elif (name := line.strip()) and not name.startswith("#"):
            current.append(name)

    def calls_of(name: str) -> frozenset[str]:
        if name not in members:
            return frozenset([name])
        return frozenset().union(*map(calls_of, members[name]))

    return {group: calls_of(group) for group in members}


def resolve_filter(lines: Sequence[str], groups: CallGroups) -> SyscallFilter:
    """The first line sets the kind of list. A later line adds to it, or takes calls off it."""
    is_allow_list = not lines[0].startswith("~")
    listed = set(groups[_ALWAYS_IN_ALLOW_LIST]) if is_allow_list else set()
    for line in lines:
        calls = _expand(line.removeprefix("~").split(), groups)
        allows = not line.startswith("~")
        listed = listed | calls if allows == is_allow_list else listed - calls
    for call in _NEEDED_TO_START:
        if (call in listed) != is_allow_list:
            raise InvalidError(f"refuses {call}, without which no job can start; allow it")
    return SyscallFilter(is_allow_list, tuple(sorted(listed)))


def _expand(names: Iterable[str], groups: CallGroups) -> set[str]:
    calls: set[str] = set()
    for name in names:
        if name in groups:
            calls |= groups[name]
        elif any(name in group for group in groups.values()):
            calls.add(name)
        else:
            hint = did_you_mean(name, sorted(set(groups).union(*groups.values())))
            hint = hint or "; see `systemd-analyze syscall-filter`"
            raise InvalidError(f"this host's systemd does not know {name}{hint}")
    return calls
