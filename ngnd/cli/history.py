"""Finding the history and things in it, with a helpful word when they are not there."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Sequence
from functools import cached_property

from ngnd.cli import times
from ngnd.core.problem import Problem, RefusedError, refuse_if_rejected
from ngnd.core.suggest import did_you_mean
from ngnd.sources.locate import history_path, locate
from ngnd.store import queries
from ngnd.store.queries import Row
from ngnd.store.schema import check_readable
from ngnd.system.sqlite import MEMORY, open_readonly


class NoHistoryError(RefusedError):
    pass


class Reader:
    """One command's view of the service or a project."""

    def __init__(self, root: str | None) -> None:
        self._root = root
        self.locations = locate(root)
        self.now = times.now()

    @cached_property
    def path(self) -> str:
        return history_path(self.locations)

    @cached_property
    def db(self) -> sqlite3.Connection:
        if self.path == MEMORY:
            raise NoHistoryError(f"no history is kept, as db_path is {MEMORY}")
        try:
            os.stat(self.path)
            if not os.access(self.path, os.R_OK):
                raise PermissionError
            db = open_readonly(self.path)
            if check_readable(db):
                return db
        except FileNotFoundError:
            pass
        except PermissionError:
            fix = "ask its owner" if self.locations.root else "use sudo, or join the group adm"
            raise RefusedError(f"you may not read {self.path}; {fix}") from None
        except sqlite3.Error as error:
            raise RefusedError(f"cannot read {self.path}: {error}") from None
        raise NoHistoryError(f"there is no history yet at {self.path}; {self.how_to_start}")

    @property
    def has_history(self) -> bool:
        try:
            return bool(self.db)
        except NoHistoryError:
            return False

    def scheduler_is_alive(self) -> bool:
        daemon = queries.daemon(self.db) if self.has_history else None
        return bool(daemon and daemon["alive"])

    def problems(self) -> list[Problem]:
        """What the scheduler last rejected."""
        return [Problem(**row) for row in queries.problems(self.db)]

    def require_project(self) -> str:
        if self.locations.root is None:
            raise RefusedError(
                "there is no ngn.yaml of yours here; make a project with `ngn init`, or name one"
                f" with --root (the service's tasks go in {self.locations.definitions})"
            )
        return self.locations.root

    def command(self, *arguments: object) -> str:
        """A command for the reader to type next, about the same project."""
        from shlex import join

        *first, last = map(str, arguments)
        root = ["--root", self._root] if self._root else []
        dashes = ["--"] if last.startswith("-") and not last.startswith("--") else []
        return join(["ngn", *root, *first, *dashes, last])

    @property
    def start_command(self) -> str:
        return self.command("run") if self.locations.root else "sudo systemctl start ngnd"

    @property
    def how_to_start(self) -> str:
        project = "" if self.locations.root else " (for a project, go to its folder or give --root)"
        return f"start the scheduler with: {self.start_command}{project}"

    def unknown_task(self, key: str, known: Sequence[str], where: str = "") -> RefusedError:
        # People leave out a key's folder, or add its file's folder and extension.
        stem = os.path.splitext(os.path.basename(key))[0]
        alike = [name for name in known if name.rpartition("/")[2] == stem]
        hint = f"; did you mean {alike[0]}?" if alike else did_you_mean(key, known)
        hint = hint or f"; see: {self.command('list')}"
        return RefusedError(f"there is no task {key}{where}{hint}")

    def require_task(self, key: str) -> None:
        """Refuse a key that the history has never seen."""
        if not (queries.task(self.db, key) or queries.runs(self.db, task=key, limit=1)):
            refuse_if_rejected(key, self.problems())
            raise self.unknown_task(key, queries.task_keys(self.db), " in the history")

    def run(self, run_id: int) -> Row:
        if run := queries.run(self.db, run_id):
            return run
        raise RefusedError(
            f"there is no run {run_id}, or retention has removed it; see: {self.command('runs')}"
        )

    def find_run(self, which: str) -> Row | None:
        """A run by its id; or a task's latest that started, and failing that its latest row."""
        if (number := run_id(which)) is not None:
            return self.run(number)
        self.require_task(which)
        rows = queries.runs(self.db, task=which, limit=1)
        return queries.latest_started(self.db, which) or next(iter(rows), None)


def run_id(word: str) -> int | None:
    """The run that a TASK|RUN argument names, or None if it names a task: no key is all digits."""
    return int(word) if word.isascii() and word.isdigit() and len(word) <= 100 else None
