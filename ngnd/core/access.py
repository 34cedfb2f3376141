"""Which ordinary accounts may see a task, and which may control it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

GROUP_PREFIX = "%"


class Access(NamedTuple):
    """The field `access`. A principal is a user's or a group's id, written as below."""

    view: tuple[str, ...] = ()  # accounts and %groups, as written
    run: tuple[str, ...] = ()
    # Their principals, which the loader looks up. Each runner is a viewer too.
    viewers: frozenset[str] = frozenset()
    runners: frozenset[str] = frozenset()


def user_principal(uid: int) -> str:
    return f"u{uid:d}"


def group_principal(gid: int) -> str:
    return f"g{gid:d}"


def principals_of(uid: int, gids: Iterable[int]) -> frozenset[str]:
    return frozenset([user_principal(uid), *map(group_principal, gids)])
