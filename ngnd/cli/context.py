"""What a command works from, and the hints that it gives when something is not there."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from ngnd.api.database import DatabaseError, open_history
from ngnd.api.history import History, Row
from ngnd.cli import times
from ngnd.cli.terminal import print_stderr
from ngnd.core.problem import RefusedError, refuse_if_rejected
from ngnd.core.suggest import did_you_mean_task
from ngnd.sources.locate import history_path, locate, may_set
from ngnd.system.sqlite import MEMORY

if TYPE_CHECKING:
    from ngnd.api.fleet_view import FleetView
    from ngnd.core.settings import Settings

T = TypeVar("T")

_MAX_RUN_ID_DIGITS = 100  # int() refuses a very long number


class NoHistoryError(RefusedError):
    """No scheduler has written a history yet, or none is kept."""


class CommandContext:
    """One command's view of the service, or of the project that `--root` or the folder names."""

    def __init__(self, root: str | None) -> None:
        self._root = root
        self.locations = locate(root)
        self.now = times.now()

    @cached_property
    def history_path(self) -> str:
        return history_path(self.locations)

    @cached_property
    def settings(self) -> Settings:
        """Those that the scheduler would start on, with a warning if they are not the file's."""
        from ngnd.sources.last_good_settings import usable_settings  # the parser is slow to load

        settings = usable_settings(self.locations)
        if settings.problem:
            print_stderr(str(settings.problem))
        return settings

    @property
    def keeps_history(self) -> bool:
        return self.history_path != MEMORY

    @cached_property
    def history(self) -> History:
        path = self.history_path
        if not self.keeps_history:
            raise NoHistoryError(f"no history is kept, as db_path is {MEMORY}")
        try:
            history = open_history(path)
        except PermissionError:
            if self.locations.root:
                raise RefusedError(f"you may not read {path}; ask its owner") from None
            return self._history_for_delegate()
        except DatabaseError as error:
            raise RefusedError(f"cannot read {path}: {error}") from None
        if history is None:
            raise NoHistoryError(f"there is no history yet at {path}; {self._start_hint()}")
        return history

    def _history_for_delegate(self) -> History:
        from ngnd.api.client import DaemonDownError, NotAllowedError  # only delegates need these
        from ngnd.api.remote_history import RemoteHistory

        try:
            return RemoteHistory(self.locations.socket)
        except NotAllowedError:
            raise self._unreadable_error() from None
        except DaemonDownError as error:
            raise RefusedError(f"{error}, and {self._unreadable_error()}") from None

    def _unreadable_error(self) -> RefusedError:
        path = self.history_path
        return RefusedError(f"you may not read {path}; use sudo, or join the group adm")

    @property
    def is_delegate(self) -> bool:
        """Whether the caller sees only the tasks that are granted to it."""
        history = self.history_or_none()
        return history is not None and history.is_remote

    def refuse_delegate(self) -> None:
        """For a command that `access` does not grant."""
        if self.is_delegate:
            raise self._unreadable_error()

    def history_or_none(self) -> History | None:
        try:
            return self.history
        except NoHistoryError:
            return None

    @cached_property
    def fleet(self) -> FleetView | None:
        """None without a coordinator, and for a delegate: its rows are not limited to a grant."""
        if not may_set(self.locations, "coordinator") or not os.access(self.history_path, os.R_OK):
            return None
        from ngnd.api.fleet_view import FleetView

        try:
            url = self.settings.coordinator
            return FleetView(url, self.history_or_none()) if url else None
        except RefusedError as error:
            print_stderr(f"showing only this host's runs: {error}")
            return None

    def ask_fleet(self, question: Callable[[FleetView], T]) -> T | None:
        """The answer, or None if there is no fleet or, with a warning, it cannot be read."""
        try:
            return question(self.fleet) if self.fleet else None
        except RefusedError as error:
            print_stderr(f"showing only this host's runs: {error}")
            self.fleet = None
            return None

    def scheduler_is_alive(self) -> bool:
        """Whether the process that the history names still exists. It may not answer."""
        history = self.history_or_none()
        daemon = history.daemon() if history else None
        return daemon is not None and daemon["alive"]

    def require_project(self) -> str:
        if self.locations.root is None:
            raise RefusedError(
                "there is no ngn.yaml of yours here; make a project with `ngn init`, or name one"
                f" with --root (the service's tasks go in {self.locations.definitions})"
            )
        return self.locations.root

    def command(self, *arguments: object) -> str:
        """A command line for the user to type next, about the same project."""
        from shlex import join

        *first, last = map(str, arguments)
        root = ["--root", self._root] if self._root else []
        dashes = ["--"] if last.startswith("-") and not last.startswith("--") else []
        return join(["ngn", *root, *first, *dashes, last])

    @property
    def start_command(self) -> str:
        return self.command("run") if self.locations.root else "sudo systemctl start ngnd"

    def _start_hint(self) -> str:
        settings_here = os.path.realpath("ngn.yaml") if os.path.isfile("ngn.yaml") else None
        if not self.locations.root and settings_here not in (None, self.locations.settings):
            return "the project in this folder is another user's, so run ngn as that user"
        project = "" if self.locations.root else " (for a project, go to its folder or give --root)"
        return f"start the scheduler with: {self.start_command}{project}"

    def unknown_task_error(self, key: str, known: Sequence[str], where: str = "") -> RefusedError:
        hint = did_you_mean_task(key, known) or f"; see: {self.command('list')}"
        return RefusedError(f"there is no task {key}{where}{hint}")

    def require_task(self, key: str) -> None:
        """Refuse a key that the history has never seen."""
        history = self.history
        if not (history.task(key) or history.runs(task=key, limit=1)):
            refuse_if_rejected(key, history.problems())
            raise self.unknown_task_error(key, history.task_keys(), " in the history")

    def require_run(self, run_id: int) -> Row:
        if run := self.history.run(run_id):
            return run
        raise RefusedError(
            f"there is no run {run_id}, or retention has removed it; see: {self.command('runs')}"
        )

    def find_run(self, task_or_run: str) -> Row | None:
        """A run by its id; or a task's latest that started, and failing that its latest row.

        In a fleet it may be another host's, for which `is_remote` holds.
        """
        run_id = parse_run_id(task_or_run)
        if run_id is not None:
            return self.require_run(run_id)
        if run := self.find_host_run(task_or_run):
            return run
        self.require_task(task_or_run)
        if shared := self.ask_fleet(lambda fleet: fleet.latest(task_or_run)):
            return self.whole_run(shared)
        if started := self.history.latest_started(task_or_run):
            return started
        rows = self.history.runs(task=task_or_run, limit=1)
        return rows[0] if rows else None

    def find_host_run(self, argument: str) -> Row | None:
        """The run that a HOST:ID names in a fleet. None if the argument is not of that form."""
        host, _, number = argument.rpartition(":")
        if host and parse_run_id(number) and self.fleet and not self.history.task(argument):
            return self._require_fleet_run(self.fleet, host, int(number))
        return None

    def _require_fleet_run(self, fleet: FleetView, host: str, run_id: int) -> Row:
        own = self.history.run(run_id)
        if own and own["host"] == host:
            return own
        if shared := fleet.find(host, run_id):
            return self.whole_run(shared)
        raise RefusedError(f"the fleet has no run {run_id} of {host}; see: {self.command('runs')}")

    def whole_run(self, shared: Row) -> Row:
        """This history's row for a run of the fleet, if it ran here."""
        return (shared["local_id"] and self.history.run(shared["local_id"])) or shared


def is_remote(run: Row) -> bool:
    """Whether a row is from the coordinator, so that this history has nothing under its id."""
    return "ref" in run


def parse_run_id(argument: str) -> int | None:
    """The run that a TASK|RUN argument names, or None if it names a task: no key is all digits."""
    if argument.isascii() and argument.isdigit() and len(argument) <= _MAX_RUN_ID_DIGITS:
        return int(argument)
    return None
