"""A folder of YAML and Python task files."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ngnd.core.definitions.definition import Definition, file_error
from ngnd.core.definitions.yaml_text import yaml_definitions
from ngnd.core.globs import matcher
from ngnd.core.problem import InvalidError
from ngnd.sources.files import FileProbe, read_file, why_unreadable
from ngnd.system.trust import Author, only_root_can_change, others_can_change

MAX_FILES = 100_000
MAX_FOLDERS = 5000

_EXTENSIONS = (".yaml", ".yml", ".py")


class TaskFile(NamedTuple):
    """A file of a folder source, read but not yet parsed."""

    path: str
    key: str  # its path below the folder, without the extension
    data: bytes
    fault: str | None = None  # why it, or the subfolder of this name, could not be read
    status: os.stat_result | None = None


class FolderListing(NamedTuple):
    """The paths of the task files in a folder and its subfolders."""

    files: list[str]
    faults: dict[str, str]  # subfolders that cannot be read, and why


def is_ignored(name: str) -> bool:
    """Whether a file or folder of this name is left out of a folder source."""
    return name.startswith((".", "_"))


class FolderSource:
    """Finds and reads the task files in a folder and its subfolders.

    `match` narrows them with glob patterns for full paths. With `root_only`, files that anyone but
    root can change are refused.
    """

    def __init__(
        self, path: str | os.PathLike[str], match: Sequence[str] = (), *, root_only: bool = False
    ) -> None:
        self.path = os.path.abspath(path)
        self._matches = matcher(match) if match else None
        self._root_only = root_only
        self._author: Author | None = None  # who may change them besides root

    def read(self) -> list[TaskFile]:
        files, faults = self.list_files()
        unreadable = [TaskFile(path, "", b"", fault) for path, fault in faults.items()]
        return [*map(self.read_one, files), *unreadable]

    def is_task_file(self, path: str) -> bool:
        return path.lower().endswith(_EXTENSIONS) and (not self._matches or self._matches(path))

    def key_of(self, path: str) -> str:
        return path[len(self.path) + 1 :].rpartition(".")[0]

    def read_one(self, path: str, probe: FileProbe | None = None) -> TaskFile:
        try:
            fault = None
            try:
                data, status = read_file(path, probe, os.O_NOFOLLOW if self._root_only else 0)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                data, status = read_file(path, probe)
                # It is a link, so check all of its target's path.
                fault = only_root_can_change(path, author=self._author)
            if self._root_only:
                fault = others_can_change(path, status, author=self._author) or fault
            return TaskFile(path, self.key_of(path), b"" if fault else data, fault, status)
        except (OSError, InvalidError) as error:
            return TaskFile(path, self.key_of(path), b"", why_unreadable(error))

    def list_files(
        self,
        on_folder: Callable[[str], object] = lambda folder: None,
        on_link: Callable[[str], object] = lambda link: None,
    ) -> FolderListing:
        """List the task files. Raises OSError or InvalidError if the top folder is unreadable.

        The callbacks get each folder and each link before it is read, so that it can be watched.
        """
        found = FolderListing([], {})
        unvisited: list[tuple[str, frozenset[tuple[int, int]]]] = [(self.path, frozenset())]
        for _ in range(MAX_FOLDERS):
            folder, ancestors = unvisited.pop()
            try:
                status = os.stat(folder)
                identity = (status.st_dev, status.st_ino)
                if identity not in ancestors:  # otherwise links have made a loop
                    self._refuse_if_others_can_change(folder)
                    on_folder(folder)
                    subfolders = self._scan_folder(folder, found, on_link)
                    unvisited += [(path, ancestors | {identity}) for path in reversed(subfolders)]
            except (OSError, InvalidError) as error:
                if folder == self.path:
                    raise
                found.faults[folder] = why_unreadable(error)
            if len(found.files) > MAX_FILES:
                break
            if not unvisited:
                return found
        raise InvalidError(f"has over {MAX_FILES:,} task files or {MAX_FOLDERS:,} folders")

    def _refuse_if_others_can_change(self, folder: str) -> None:
        if self._root_only and (reason := only_root_can_change(folder, author=self._author)):
            raise InvalidError(reason)

    def _scan_folder(
        self, folder: str, found: FolderListing, on_link: Callable[[str], object]
    ) -> list[str]:
        subfolders = []
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if is_ignored(entry.name) or entry.name == "lost+found":
                    continue
                if entry.is_symlink():
                    on_link(entry.path)
                    is_folder = os.path.isdir(entry.path)
                    if not os.path.exists(entry.path) and "." not in entry.name:
                        is_folder = True  # perhaps on a disk that is not mounted
                else:
                    is_folder = entry.is_dir()
                if is_folder:
                    subfolders.append(entry.path)
                elif self.is_task_file(entry.path):
                    found.files.append(entry.path)
        return subfolders


class FolderParser:
    """Turns a YAML or Python task file into its definitions."""

    def parse(self, entry: TaskFile) -> list[Definition]:
        if entry.fault:
            raise file_error(entry.path, None, entry.fault)
        if not entry.path.isprintable():
            raise file_error(entry.path, None, "its path is not plain UTF-8 text; rename it")
        if not entry.data:
            # A save on a full disk leaves an empty file, so this must not remove the tasks.
            raise file_error(entry.path, None, "is empty; write a task in it, or delete it")
        if entry.path.lower().endswith(".py"):
            from ngnd.core.definitions.python_exports import python_definitions

            return python_definitions(entry.data, entry.path, entry.key)
        return yaml_definitions(entry.data, entry.path, entry.key)
