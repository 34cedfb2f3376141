"""What is wrong with the store's two files, if anything."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Literal

log = logging.getLogger("ngnd")

_REBUILT_NOTICE_S = 10  # how long a rebuilt ledger counts as a health error

StoreFile = Literal["ledger", "history"]


class StoreHealth:
    """Holds the store's health errors, and tells its owner when they change, on the loop."""

    def __init__(self) -> None:
        self.errors: dict[StoreFile, str] = {}  # why a file cannot be written
        self.on_error: Callable[[], None] = lambda: None
        self.on_rebuilt: Callable[[str | None], None] = lambda notice: None  # None: it has expired
        self._rebuilt_notice: str | None = None

    def all_errors(self) -> list[str]:
        """Those of the files, and the notice of a recent rebuild. Any thread may call this."""
        return [error for error in (*self.errors.values(), self._rebuilt_notice) if error]

    def set_error(self, file: StoreFile, text: str | None) -> None:
        self.errors.pop(file, None)
        if text:
            self.errors[file] = text
        self.on_error()

    def report_rebuilt(self, fault: str) -> None:
        notice = f"the ledger {fault}, and has been rebuilt"
        log.error("%s", notice)
        self._set_rebuilt_notice(notice)
        asyncio.get_running_loop().call_later(_REBUILT_NOTICE_S, self._set_rebuilt_notice, None)

    def _set_rebuilt_notice(self, notice: str | None) -> None:
        self._rebuilt_notice = notice
        self.on_rebuilt(notice)
