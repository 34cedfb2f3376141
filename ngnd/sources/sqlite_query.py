"""Running a source's query. As a program, it first becomes the database's owner."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import stat
import sys
import time

from ngnd.system.sqlite import open_readonly

MAX_ROWS = 50_000
MAX_BYTES = 32 << 20
TOO_LARGE = f"the answer is over {MAX_ROWS:,} rows or {MAX_BYTES >> 20}M; narrow it"


def fetch(path: str, query: str, seconds: float) -> list[dict[str, object]]:
    """Raises sqlite3.Error or OSError."""
    for name in (path, f"{path}-journal", f"{path}-wal", f"{path}-shm"):
        if (name == path or os.path.exists(name)) and not stat.S_ISREG(os.stat(name).st_mode):
            raise sqlite3.Error(f"{name} is not an ordinary file")
    deadline = time.monotonic() + seconds
    with contextlib.closing(open_readonly(path, seconds / 2)) as db:
        db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        db.text_factory = _text  # one row of bad bytes must not fail the others
        cursor = db.execute(query)
        if cursor.description is None:
            raise sqlite3.Error("the query is not a SELECT")
        names = [column[0].lower() for column in cursor.description]
        if len(set(names)) < len(names):
            raise sqlite3.Error("two of the query's columns have one name")
        rows, size = [], 0
        for row in cursor:
            values = [_text(value) if isinstance(value, bytes) else value for value in row]
            size += sum(len(value) for value in values if isinstance(value, str))
            rows.append(dict(zip(names, values, strict=True)))
            if len(rows) > MAX_ROWS or size > MAX_BYTES:
                raise sqlite3.Error(TOO_LARGE)
        return rows


def explain(error: Exception) -> str:
    if getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY_DIRECTORY":
        return "it is in WAL mode, so its reader must be able to write to its folder"
    return getattr(error, "strerror", None) or str(error) or TOO_LARGE


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def main() -> None:
    import resource

    path, query, seconds, uid, groups = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
    os.setgroups(groups)
    os.setgid(groups[0])
    os.setuid(uid)
    try:
        answer: object = fetch(path, query, seconds)
    except (sqlite3.Error, OSError, MemoryError) as error:
        answer = explain(error)
    sys.stdout.write(json.dumps(answer))
