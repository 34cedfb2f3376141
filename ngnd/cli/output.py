"""Printing what runs wrote, all at once or as it comes."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable

from ngnd.api.history import OPEN_STATUSES, History, Row, field_values
from ngnd.api.log_rows import LineJoiner
from ngnd.cli import times
from ngnd.cli.terminal import columns, cut, one_line, print_stderr, styled_for_stdout
from ngnd.core import words
from ngnd.core.terminal_text import plain_text

POLL_INTERVAL_S = 0.05
_SIGPIPE_EXIT_CODE = 141
_ERASE_LINE = "\r\x1b[K"


def render(row: Row, prefix: str = "") -> str:
    """A row of `logs`, safe to print, with `prefix` before each of its lines."""
    text = plain_text(row["value"])  # a supervisor of release 0.1.0 sends it as printed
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


class LivePrinter:
    """Prints rows as they come, in whole lines. A terminal also gets the unfinished line."""

    def __init__(self, *, stamped: bool = False) -> None:
        self._stamped = stamped
        self._joiners: dict[int, LineJoiner] = {}  # by run id
        self._unfinished: dict[tuple[int, str], Row] = {}  # by run id and stream
        self._can_redraw = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._is_drawn = False

    def add(self, row: Row) -> None:
        run_id = row["task_run_id"]
        self._unfinished.pop((run_id, row["stream"]), None)
        if row["provisional"]:
            self._unfinished[run_id, row["stream"]] = row
        else:
            self._print(self._joiners.setdefault(run_id, LineJoiner()).add(row))

    def caught_up(self) -> None:
        """All rows so far have been added."""
        if self._can_redraw and self._unfinished:
            *_, row = self._unfinished.values()
            self._erase()
            sys.stdout.write(cut(one_line(row["value"]), (columns() or 80) - 1))
            self._is_drawn = True

    def run_ended(self, run_id: int, last_rows: Iterable[Row]) -> None:
        """`last_rows` are the end of its log, where a lost run may have left a line unfinished."""
        self._unfinished = {key: row for key, row in self._unfinished.items() if key[0] != run_id}
        self._print(self._joiners.pop(run_id, LineJoiner()).finish())
        self._print(row for row in last_rows if row["provisional"])

    def _print(self, rows: Iterable[Row]) -> None:
        self._erase()
        print_rows(rows, stamped=self._stamped)

    def _erase(self) -> None:
        if self._is_drawn:
            sys.stdout.write(_ERASE_LINE)
            self._is_drawn = False


class JsonPrinter(LivePrinter):
    """Prints rows as they are stored, one object a line, but for those that will be replaced."""

    def add(self, row: Row) -> None:
        if not row["provisional"]:
            self._print([row])

    def _print(self, rows: Iterable[Row]) -> None:
        for row in rows:
            print(json.dumps(row))


class LogFollower:
    """Passes each log row of the runs that it watches to `printer`, once."""

    def __init__(
        self, history: History, printer: LivePrinter | None, step: str | None = None
    ) -> None:
        self._step = step
        self._history = history
        self._printer = printer
        self.watched: dict[int, int] = {}  # run id: the last seq passed on

    def watch(self, run_id: int, after: int = -1) -> None:
        self.watched.setdefault(run_id, after)

    def poll(self) -> list[Row]:
        """Print what is new, and return the runs that have ended."""
        ended = []
        for run_id in list(self.watched):
            # Read first: a run's last lines are written no later than its outcome.
            run = self._history.run(run_id)
            has_ended = run is None or run["status"] not in OPEN_STATUSES
            if self._printer:
                self._print_new_rows(self._printer, run_id, has_ended=has_ended)
            if has_ended:
                del self.watched[run_id]
                if run:
                    ended.append(run)
        sys.stdout.flush()
        return ended

    def _print_new_rows(self, printer: LivePrinter, run_id: int, *, has_ended: bool) -> None:
        after = self.watched[run_id]
        for row in self._history.iter_logs(run_id, after=after, step=self._step):
            printer.add(row)
            self.watched[run_id] = row["seq"]
        if has_ended:
            printer.run_ended(run_id, self._history.log_tail(run_id, 2, step=self._step))
        elif self.watched[run_id] != after:
            printer.caught_up()


def run_name(run: Row) -> str:
    """A run's id, with its host if it is from the coordinator. A fire that nobody ran has none."""
    return str(run.get("ref", run["id"]) or "-")


def summary(run: Row) -> str:
    """One sentence on a run's status."""
    verb = {"success": "succeeded", "failure": "failed", "skipped": "was skipped"}
    text = f"run {run_name(run)} of {run['task']} {verb.get(run['status'], 'is ' + run['status'])}"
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
