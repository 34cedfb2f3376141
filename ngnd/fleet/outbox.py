"""What this host has yet to tell the database, kept through outages and restarts."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

Kind = Literal["end", "pass", "pause"]

log = logging.getLogger("ngnd")


class Outbox:
    """Messages by kind and number, oldest first. With no `path`, they are only in memory.

    The file is appended to, and rewritten now and then: telling a thing twice does no harm.
    It is not synced, since after a power cut a run is `lost` in any case.
    """

    def __init__(self, path: str | None) -> None:
        self.waiting: dict[Kind, dict[int, Any]] = {"end": {}, "pass": {}, "pause": {}}
        self._numbers = itertools.count()
        self._path = path
        self._file: int | None = None
        self._lines = 0
        if path:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                for line in file:
                    with contextlib.suppress(ValueError):  # cut short by a crash or a full disk
                        kind, message = json.loads(line)
                        self.waiting[kind][next(self._numbers)] = message
            self._rewrite(path)

    def __len__(self) -> int:
        return sum(map(len, self.waiting.values()))

    def add(self, kind: Kind, message: Any) -> int:
        number = next(self._numbers)
        self.waiting[kind][number] = message
        if self._file is not None:
            self._lines += 1
            with contextlib.suppress(OSError):  # it is still in memory
                os.write(self._file, _line(kind, message))
        return number

    def remove(self, kind: Kind, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.waiting[kind].pop(number, None)
        if self._path and self._lines > 2 * len(self) + 1000:
            self._rewrite(self._path)

    def _rewrite(self, path: str) -> None:
        lines = [_line(kind, m) for kind, each in self.waiting.items() for m in each.values()]
        self._lines = len(lines)
        try:
            with open(path + ".new", "wb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(lines)
            os.replace(path + ".new", path)
            self._shut()
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            log.warning("cannot keep what the coordinator has yet to hear: %s", error)

    def _shut(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None

    def close(self) -> None:
        if self._path:
            self._rewrite(self._path)
        self._shut()
        self._path = None


def _line(kind: Kind, message: Any) -> bytes:
    return b"\n" + json.dumps([kind, message]).encode()
