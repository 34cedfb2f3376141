"""Looking up the accounts that a task's `access` names, and the one that a folder belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from ngnd.core.access import GROUP_PREFIX, Access, group_principal, user_principal
from ngnd.core.definitions.located import FieldError
from ngnd.core.locations import PRIVATE_USER
from ngnd.core.problem import InvalidError
from ngnd.core.settings import Settings, SourceSettings
from ngnd.sources.host_lookups import HostLookups
from ngnd.system.accounts import User


def resolve_access(access: Access, owner: User | None, lookups: HostLookups) -> Access:
    """With its principals. The owner of the task's folder is a runner, whatever it says."""

    def principals(part: str, names: Sequence[str]) -> frozenset[str]:
        try:
            return frozenset(_principal(name, lookups) for name in names)
        except InvalidError as error:
            raise FieldError(("access", part), str(error)) from None

    runners = principals("run", access.run)
    if owner:
        runners |= {user_principal(owner.uid)}
    return access._replace(viewers=principals("view", access.view) | runners, runners=runners)


def _principal(name: str, lookups: HostLookups) -> str:
    if name.startswith(GROUP_PREFIX):
        return group_principal(lookups.find_group(name.removeprefix(GROUP_PREFIX)).gr_gid)
    return user_principal(lookups.find_user(name).uid)


def refuse_outsiders(written: Mapping[str, Sequence[str]], source: SourceSettings) -> None:
    """A confined source can grant access only to its own `users`."""
    allowed = [user for user in source.users or () if user != PRIVATE_USER]
    for part, names in written.items():
        if not set(names) <= set(allowed):
            message = f"may only name this source's `users`: {', '.join(allowed) or 'nobody'}"
            raise FieldError(("access", part), message)


def possible_owners(settings: Settings, source: SourceSettings, lookups: HostLookups) -> list[User]:
    """The accounts that a source's folder is allowed to belong to."""
    owners = []
    if settings.locations.root is None and source.type == "folder":
        for name in source.users or ():
            with contextlib.suppress(InvalidError):  # its tasks report a missing account
                owners.append(lookups.find_user(name))
    return [owner for owner in owners if owner.uid != 0]


def folder_owner(settings: Settings, source: SourceSettings, lookups: HostLookups) -> User | None:
    """The one of a confined folder's `users` that it belongs to. None if it is not theirs."""
    if owners := possible_owners(settings, source, lookups):
        uid = lookups.path_owner(source.location)
        return next((owner for owner in owners if owner.uid == uid), None)
    return None


def folders_by_uid(settings: Settings) -> dict[int, list[str]]:
    """The confined folders that may belong to each account."""
    folders: dict[int, list[str]] = {}
    for source in settings.sources:
        for owner in possible_owners(settings, source, HostLookups()):
            folders.setdefault(owner.uid, []).append(source.location)
    return folders
