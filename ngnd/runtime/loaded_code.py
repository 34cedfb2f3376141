"""Telling whether the code that a template has imported is still the code on disk."""

from __future__ import annotations

import os
import sys
import time
from types import ModuleType

from ngnd.runtime.imports import is_installed_package


class LoadedCode:
    """A record of the files behind this interpreter and its modules, as they are now.

    Each is looked at by the path that it was imported by, so a swapped symbolic link shows too.
    """

    def __init__(self, log_files: list[str] | None = None) -> None:
        folders = [folder for folder in sys.path if isinstance(folder, str)]
        # Installing a package changes its folder. Other folders change whenever a job saves a file.
        installed = [folder for folder in folders if is_installed_package(folder)]
        paths = {sys.executable, *installed, *_path_files(installed), *_module_files()}
        self._versions = {path: _version(path) for path in paths}
        self._identities = {path: _identity(path) for path in (*folders, *(log_files or ()))}

    def has_changed(self) -> bool:
        return any(_version(path) != known for path, known in self._versions.items()) or any(
            _identity(path) != known for path, known in self._identities.items()
        )

    def was_changed_since(self, time_ns: int) -> bool:
        """Whether a file or link changed during the imports, so that the record may be wrong."""
        links = filter(os.path.islink, _with_ancestors(list(self._versions)))
        times = [os.lstat(link).st_ctime_ns for link in links]
        times += [version[-1] for version in self._versions.values() if version]
        now_ns = time.time_ns()
        return any(time_ns <= changed_at <= now_ns for changed_at in times)


def _module_files() -> list[str]:
    """Read from each module's dictionary, since asking a lazy module for anything loads it."""
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return [_archive_or_file(file) for file in files if isinstance(file, str)]


def _archive_or_file(path: str) -> str:
    """A module in a zip file changes with that file."""
    existing = path
    while existing and not os.path.exists(existing):
        existing = os.path.dirname(existing)
    return existing if os.path.isfile(existing) else path


def _path_files(folders: list[str]) -> list[str]:
    readable = [
        folder for folder in folders if os.path.isdir(folder) and os.access(folder, os.R_OK)
    ]
    paths = (os.path.join(folder, name) for folder in readable for name in os.listdir(folder))
    return [path for path in paths if path.endswith(".pth")]


def _with_ancestors(paths: list[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found


def _version(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _identity(path: str) -> tuple[int, ...] | None:
    version = _version(path)
    return version and version[:2]
