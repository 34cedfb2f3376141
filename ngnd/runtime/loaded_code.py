"""Telling whether the code that a template has imported is still the code on disk."""

from __future__ import annotations

import os
import sys
import time
from types import ModuleType

from ngnd.runtime.imports import is_installed_package

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class LoadedCode:
    """A record of the files behind this interpreter and its modules, as they are now.

    Each is looked at by the path that it was imported by, so a swapped symbolic link shows too.
    """

    def __init__(self, log_files: Iterable[str] = ()) -> None:
        folders = [folder for folder in sys.path if isinstance(folder, str)]
        # Installing a package changes its folder. Other folders change whenever a job saves a file.
        installed = [folder for folder in folders if is_installed_package(folder)]
        paths = {sys.executable, *installed, *_path_files(installed), *_module_files()}
        # Each is one object. After a fork, using hundreds of small ones would copy as many pages.
        self._files = _join(paths)
        self._places = _join([*folders, *log_files])  # these may change, but not be replaced
        self._fingerprint = self._take_fingerprint()

    def has_changed(self) -> bool:
        return self._take_fingerprint() != self._fingerprint

    def was_changed_since(self, time_ns: int) -> bool:
        """Whether a file or link changed during the imports, so that the record may be wrong."""
        files = self._files.split(b"\0")
        links = filter(os.path.islink, _with_ancestors(files))
        times = [os.lstat(link).st_ctime_ns for link in links]
        times += [status.st_ctime_ns for status in map(_status, files) if status]
        now_ns = time.time_ns()
        return any(time_ns <= changed_at <= now_ns for changed_at in times)

    def _take_fingerprint(self) -> bytearray:
        fingerprint = bytearray()
        for file in map(_status, self._files.split(b"\0")):
            if file:
                version = (file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns)
                fingerprint += b"%d %d %d %d" % version
            fingerprint += b"\n"
        for place in map(_status, self._places.split(b"\0")):
            fingerprint += b"%d %d\n" % (place.st_dev, place.st_ino) if place else b"\n"
        return fingerprint


def _join(paths: Iterable[str]) -> bytes:
    return b"\0".join(map(os.fsencode, sorted(paths)))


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


def _with_ancestors(paths: list[bytes]) -> set[bytes]:
    found: set[bytes] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found


def _status(path: bytes) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
