"""Reading the files of dates that `except` names."""

from __future__ import annotations

import codecs
from functools import lru_cache

from ngnd.core.definitions.blackout_kinds import entries_in_file
from ngnd.core.definitions.located import FieldError
from ngnd.core.problem import InvalidError
from ngnd.sources.files import read_file, why_unreadable
from ngnd.system.thread_rights import call_as


def read_except_file(path: str, user: str | None) -> tuple[str, ...]:
    """The file's entries. With a `user`, it is read with that user's rights."""
    try:
        data, _ = call_as(user, None, lambda: read_file(path)) if user else read_file(path)
        return _entries(data)
    except (OSError, InvalidError) as error:
        raise FieldError(("except",), f"{path}: {why_unreadable(error)}") from None


@lru_cache(maxsize=4)  # many tasks share one file
def _entries(data: bytes) -> tuple[str, ...]:
    if not data:
        raise InvalidError("is empty, as a full disk leaves a file; for no dates, write a comment")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidError("is UTF-16 text; save it as UTF-8")
    # Only a note can have letters outside ASCII, so their encoding does not matter.
    return tuple(entries_in_file(data.decode("utf-8-sig", errors="replace")))
