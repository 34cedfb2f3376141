"""Notices when a file of dates that `except` names has changed."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable

from ngnd.core.events import EventListener
from ngnd.core.task import Task
from ngnd.system.threads import ThreadPool

CHECK_INTERVAL_S = 5.0

FileVersion = tuple[int, int] | None  # its inode and change time; None if it cannot be seen


class ExceptFileMonitor(EventListener):
    """Has the sources read again after such a change. It runs only while a task names a file."""

    def __init__(self, reload: Callable[[], Awaitable[None]]) -> None:
        self._reload = reload
        self._paths: dict[str, tuple[str, ...]] = {}  # by task key
        self._checker: asyncio.Task[None] | None = None

    def defined(self, task: Task) -> None:
        if not task.except_files:
            self.undefined(task.key)
            return
        self._paths[task.key] = task.except_files
        if self._checker is None or self._checker.done():
            self._checker = asyncio.create_task(self._check_while_needed())

    def undefined(self, key: str) -> None:
        self._paths.pop(key, None)

    def close(self) -> None:
        if self._checker:
            self._checker.cancel()

    async def _check_while_needed(self) -> None:
        # A file that is new here counts as changed: it may have been, since it was loaded.
        loaded: dict[str, FileVersion] = {}
        with contextlib.closing(ThreadPool("except-files", serial=True)) as thread:
            while self._paths:
                await asyncio.sleep(CHECK_INTERVAL_S)
                paths = {path for paths in self._paths.values() for path in paths}
                versions = await thread.call(lambda: _versions(paths))  # noqa: B023
                if versions.items() - loaded.items():
                    await self._reload()
                loaded = versions


def _versions(paths: Iterable[str]) -> dict[str, FileVersion]:
    versions: dict[str, FileVersion] = dict.fromkeys(paths)
    for path in versions:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions[path] = status.st_ino, status.st_ctime_ns
    return versions
