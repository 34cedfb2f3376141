"""Printing what runs wrote, all at once or as it comes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable

from ngnd.api.history import OPEN_STATUSES, History, Row, field_values
from ngnd.cli import times
from ngnd.cli.terminal import print_stderr, styled_for_stdout
from ngnd.core import words

POLL_INTERVAL_S = 0.05
_SIGPIPE_EXIT_CODE = 141


def strip_colours(text: str) -> str:
    """A job's text without its colours and CRLF line ends, which would be noise once escaped."""
    return text if text.isprintable() else re.sub(r"\x1b\[[0-9;]*m|\r(?=\n|\Z)", "", text)


def render(row: Row, prefix: str = "") -> str:
    """A row of `logs`, safe to print, with `prefix` before each of its lines."""
    text = strip_colours(row["value"])
    if row["stream"] == "ngn":
        prefix += "[ngn] "
    elif row["stream"] == "log" and row["status"] != "info":
        text = f"{row['status']}: {text}"
    style = {"error": "red", "warning": "yellow"}.get(row["status"])
    return prefix + styled_for_stdout(text, style).replace("\n", f"\n{prefix}") + "\n"


def print_rows(rows: Iterable[Row], *, stamped: bool = False, indent: str = "") -> None:
    for row in rows:
        at = row["created_at"]
        stamp = (
            styled_for_stdout(f"{times.local(at, '%F %T')}.{at % 1000:03} ", "dim")
            if stamped
            else ""
        )
        sys.stdout.write(render(row, indent + stamp))


class LogFollower:
    """Passes each log row of the runs that it watches to `emit`, once."""

    def __init__(
        self,
        history: History,
        emit: Callable[[Iterable[Row]], None] | None,
        step: str | None = None,
    ) -> None:
        self._step = step
        self._history = history
        self._emit = emit
        self.watched: dict[int, int] = {}  # run id: the last seq emitted

    def watch(self, run_id: int, after: int = -1) -> None:
        self.watched.setdefault(run_id, after)

    def poll(self) -> list[Row]:
        """Emit what is new, and return the runs that have ended."""
        ended = []
        for run_id, after in list(self.watched.items()):
            # Read first: a run's last lines are written no later than its outcome.
            run = self._history.run(run_id)
            if self._emit:
                for row in self._history.iter_logs(run_id, after=after, step=self._step):
                    self._emit([row])
                    self.watched[run_id] = row["seq"]
            if run is None or run["status"] not in OPEN_STATUSES:
                del self.watched[run_id]
                if run:
                    ended.append(run)
        sys.stdout.flush()
        return ended


def summary(run: Row) -> str:
    """One sentence on a run's status."""
    verb = {"success": "succeeded", "failure": "failed", "skipped": "was skipped"}
    text = f"run {run['id']} of {run['task']} {verb.get(run['status'], 'is ' + run['status'])}"
    if run["status"] in ("success", "failure") and run["started_at"]:
        text += f" after {words.run_duration(run, times.now())}"
    if why := words.run_explanation(run):
        text += f": {why}"
    return text + ("; it will be tried again" if run["retried"] else "")


def hint_about_defaults(history: History, run: Row) -> None:
    """Explain a failure that is caused by a default here, and would not happen in a terminal."""
    version = history.version(run["version_id"]) if run["reason"] == "exit" else None
    if not version:
        return
    fields = field_values(version)
    commands = [step.get("command") for step in (fields, *fields.get("steps", ()))]
    has_pipe = any(isinstance(command, str) and "|" in command for command in commands)
    piped = has_pipe and "shell" not in fields
    if piped and run["exit_code"] == _SIGPIPE_EXIT_CODE:
        print_stderr(
            "hint: a reader such as head left a pipe early, and any failure in a pipe fails the"
            " run; set `shell: /bin/sh` to count only the last command"
        )
