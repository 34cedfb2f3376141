"""Running an SQLite source's query, in this process or, through `main`, as the file's owner."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sqlite3
import stat
import sys
import time

from ngnd.system.sqlite import open_readonly

MAX_ROWS = 50_000
MAX_BYTES = 32 << 20
_MAX_READER_MEMORY_BYTES = 512 << 20
TOO_LARGE = f"the answer is over {MAX_ROWS:,} rows or {MAX_BYTES >> 20}M; narrow it"

# The columns' names, and one row's values as JSON: small, and quick to compare with the last.
PackedRow = tuple[tuple[str, ...], str]

_decode_text = functools.partial(str, encoding="utf-8", errors="surrogateescape")
_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_decode_text
).encode


def unpack(row: PackedRow) -> dict[str, object]:
    names, values = row
    return dict(zip(names, json.loads(values), strict=True))


def fetch(path: str, query: str, timeout_s: float, *, limited: bool = True) -> list[str]:
    """A line of JSON for the names, then one for each row. Raises sqlite3.Error or OSError."""
    for name in (path, f"{path}-journal", f"{path}-wal", f"{path}-shm"):
        if (name == path or os.path.exists(name)) and not stat.S_ISREG(os.stat(name).st_mode):
            raise sqlite3.Error(f"{name} is not an ordinary file")
    deadline = time.monotonic() + timeout_s
    with contextlib.closing(open_readonly(path, timeout_s / 2)) as db:
        db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        db.text_factory = _decode_text  # one row of bad bytes must not fail the others
        cursor = db.execute(query)
        if cursor.description is None:
            raise sqlite3.Error("the query is not a SELECT")
        names = [column[0].lower() for column in cursor.description]
        if len(set(names)) < len(names):
            raise sqlite3.Error("two of the query's columns have one name")
        lines, size_bytes = [_encode(names)], 0
        for line in map(_encode, cursor):
            lines.append(line)
            size_bytes += len(line)
            if limited and (size_bytes > MAX_BYTES or len(lines) > MAX_ROWS + 1):
                raise sqlite3.Error(TOO_LARGE)
        return lines


def explain(error: Exception) -> str:
    if getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY_DIRECTORY":
        return "it is in WAL mode, so its reader must be able to write to its folder"
    return getattr(error, "strerror", None) or str(error) or TOO_LARGE


def main() -> None:
    """The subprocess of `SqliteSource.read_as_owner`."""
    import resource

    path, query, timeout_s, uid, groups = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_READER_MEMORY_BYTES, _MAX_READER_MEMORY_BYTES))
    os.setgroups(groups)
    os.setgid(groups[0])
    os.setuid(uid)
    try:
        lines = fetch(path, query, timeout_s)
    except (sqlite3.Error, OSError, MemoryError) as error:
        lines = [_encode(explain(error))]
    sys.stdout.buffer.writelines(f"{line}\n".encode(errors="surrogatepass") for line in lines)
