"""A confined folder of the service, which may belong to one of its `users`."""

from __future__ import annotations

import functools
import grp
from collections.abc import Callable, Sequence
from typing import TypeVar

from ngnd.sources.files import FileProbe
from ngnd.sources.folder import FolderListing, FolderSource, TaskFile
from ngnd.system.accounts import User
from ngnd.system.thread_rights import call_as
from ngnd.system.trust import Author

T = TypeVar("T")


class ConfinedFolderSource(FolderSource):
    """Read with only its owner's rights, so that no link in it reaches what they could not read.

    While `find_owner` returns None, it has to be root's like any other folder.
    """

    def __init__(
        self, path: str, match: Sequence[str], find_owner: Callable[[], User | None]
    ) -> None:
        super().__init__(path, match, root_only=True)
        self._find_owner = find_owner

    def list_files(
        self,
        on_folder: Callable[[str], object] = lambda folder: None,
        on_link: Callable[[str], object] = lambda link: None,
    ) -> FolderListing:
        self._author = _as_author(self._find_owner())
        return self._call_as_author(functools.partial(super().list_files, on_folder, on_link))

    def read_one(self, path: str, probe: FileProbe | None = None) -> TaskFile:
        self._author = self._author or _as_author(self._find_owner())
        return self._call_as_author(functools.partial(super().read_one, path, probe))

    def _call_as_author(self, function: Callable[[], T]) -> T:
        return call_as(self._author.name, None, function) if self._author else function()


def _as_author(user: User | None) -> Author | None:
    if user is None:
        return None
    try:
        group = grp.getgrgid(user.gid)
    except KeyError:
        return Author(user.name, user.uid, None)
    # With such a group, the usual umask makes each new file writable by it.
    is_private = group.gr_name == user.name and set(group.gr_mem) <= {user.name}
    return Author(user.name, user.uid, user.gid if is_private else None)
