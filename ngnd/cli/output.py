"""Printing what runs wrote, as it stands or as it comes."""

from __future__ import annotations

import re
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator

from ngnd.cli import times
from ngnd.cli.terminal import paint, remark
from ngnd.core import words
from ngnd.store import queries
from ngnd.store.queries import Row

POLL = 0.05  # seconds between looks at the history
_SIGPIPE_EXIT = 141
_PAGE = 500  # rows held at once, so that a huge log needs little memory and no long read


def plain(text: str) -> str:
    """A job's text less its colours and CRLF line ends, which would be noise once spelled out."""
    return text if text.isprintable() else re.sub(r"\x1b\[[0-9;]*m|\r(?=\n|\Z)", "", text)


def render(row: Row, prefix: str = "") -> str:
    """A row of `logs`, safe to print, with `prefix` before each of its lines."""
    text = plain(row["value"])
    if row["stream"] == "ngn":
        prefix += "[ngn] "
    elif row["stream"] == "log" and row["status"] != "info":
        text = f"{row['status']}: {text}"
    style = {"error": "red", "warning": "yellow"}.get(row["status"])
    return prefix + paint(text, style).replace("\n", f"\n{prefix}") + "\n"


def print_rows(rows: Iterable[Row], *, stamped: bool = False, indent: str = "") -> None:
    for row in rows:
        at = row["created_at"]
        stamp = paint(f"{times.local(at, '%F %T')}.{at % 1000:03} ", "dim") if stamped else ""
        sys.stdout.write(render(row, indent + stamp))


def read_all(db: sqlite3.Connection, run_id: int, after: int = -1) -> Iterator[Row]:
    while page := queries.logs(db, run_id, after=after, limit=_PAGE):
        yield from page
        after = page[-1]["seq"]


class Follower:
    """Hands on each log row of the runs that it watches, once."""

    def __init__(
        self, db: sqlite3.Connection, emit: Callable[[Iterable[Row]], None] | None
    ) -> None:
        self._db = db
        self._emit = emit
        self.watched: dict[int, int] = {}  # run id: the last seq handed on

    def watch(self, run_id: int, after: int = -1) -> None:
        self.watched.setdefault(run_id, after)

    def poll(self) -> list[Row]:
        """Hand on what is new, and return the runs that have ended."""
        ended = []
        for run_id, after in list(self.watched.items()):
            # Read first: a run's last lines are written no later than its outcome.
            run = queries.run(self._db, run_id)
            if self._emit:
                for row in read_all(self._db, run_id, after):
                    self._emit([row])
                    self.watched[run_id] = row["seq"]
            if run is None or run["status"] not in queries.OPEN:
                del self.watched[run_id]
                ended += [run] if run else []
        sys.stdout.flush()
        return ended


def summary(run: Row) -> str:
    """One sentence on how a run stands."""
    verb = {"success": "succeeded", "failure": "failed", "skipped": "was skipped"}
    text = f"run {run['id']} of {run['task']} {verb.get(run['status'], 'is ' + run['status'])}"
    if run["status"] in ("success", "failure") and run["started_at"]:
        text += f" after {words.took(run, times.now())}"
    if why := words.why(run):
        text += f": {why}"
    return text + ("; it will be tried again" if run["retried"] else "")


def remark_on_defaults(db: sqlite3.Connection, run: Row) -> None:
    """Explain a failure that comes of a default here, and would not happen in a terminal."""
    version = queries.version(db, run["version_id"]) if run["reason"] == "exit" else None
    if not version:
        return
    given = {row["field"]: row["value"] for row in queries.definition(version["definition"])}
    said = "\n".join(row["value"] for row in queries.log_tail(db, run["id"], 5))
    command = given.get("command")
    piped = isinstance(command, str) and "|" in command and "shell" not in given
    if piped and run["exit_code"] == _SIGPIPE_EXIT:
        remark(
            "hint: a reader such as head left a pipe early, and any failure in a pipe fails the"
            " run; set `shell: /bin/sh` to count only the last command"
        )
    elif '"no new privileges"' in said and "allow_setuid" not in given:
        remark("hint: sudo takes `allow_setuid: true`; or leave it out, and set `user`")
