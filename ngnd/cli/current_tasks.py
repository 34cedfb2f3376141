"""The current tasks: the scheduler's while one is up, and otherwise the definitions'."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ngnd.api.definitions import offline_rejections, offline_task_rows
from ngnd.api.history import Row
from ngnd.api.task_states import OfflineEdits, TaskStates, is_rejected
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import print_stderr
from ngnd.core.locations import Locations
from ngnd.core.problem import SOURCE_KEY, Problem, ProblemIndex, RefusedError, refuse_if_rejected

if TYPE_CHECKING:
    from ngnd.core.task import Task


class CurrentTasks:
    """Rows of `tasks`, whether or not a scheduler is keeping that table up to date."""

    def __init__(self, context: CommandContext) -> None:
        self._context = context
        history = context.history_or_none()
        self._is_scheduling = _is_scheduling(context)
        self.from_scheduler = self._is_scheduling and history is not None
        self.pauses = history.pauses(context.now) if history else []
        self._offline_rows: dict[str, Row] = {}
        if self.from_scheduler:
            self.problems = context.history.problems()
        else:
            tasks, self.problems = read_definitions(context.locations)
            self._offline_rows = offline_task_rows(history, tasks, self.problems, context.now)

    @cached_property
    def states(self) -> TaskStates:
        context = self._context
        if self.from_scheduler:
            return TaskStates(context.history, context.now)
        rejections = offline_rejections(self._offline_rows, self.problems)
        edits = OfflineEdits(
            {key: row["enabled"] for key, row in self._offline_rows.items()}, rejections
        )
        return TaskStates(context.history_or_none(), context.now, edits)

    def all(self) -> list[Row]:
        """Every task, by key."""
        if self.from_scheduler:
            return self._context.history.tasks()
        return [self._offline_rows[key] for key in sorted(self._offline_rows)]

    def values(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """Only the named columns of every task, which is much faster for many tasks."""
        if self.from_scheduler:
            return self._context.history.task_values(names)
        return [tuple(task[name] for name in names) for task in self.all()]

    def get(self, key: str) -> Row:
        context = self._context
        task = context.history.task(key) if self.from_scheduler else self._offline_rows.get(key)
        if task and task["defined"]:
            return task
        refuse_if_rejected(key, self.problems)
        if task:
            runs = context.command("runs", key)
            raise RefusedError(f"{key} is no longer defined; for its history, see: {runs}")
        raise context.unknown_task_error(key, [known for (known,) in self.values(["key"])])

    def pause_of(self, key: str) -> Row | None:
        """The pause that holds this task back the longest."""
        pauses = [row for row in self.pauses if row["task"] in (key, "*")]
        return max(pauses, key=lambda row: row["until"] or float("inf"), default=None)

    def warn_if_scheduler_down(self) -> None:
        if not self._is_scheduling:
            start = self._context.start_command
            print_stderr(
                f"the scheduler is not running, so nothing will fire; start it with: {start}"
            )


def _is_scheduling(context: CommandContext) -> bool:
    """Whether a scheduler is up, other than one that run:once started, which plans no fires."""
    is_alive = context.scheduler_is_alive()
    if context.locations.root is None or (context.keeps_history and not is_alive):
        return is_alive
    from ngnd.cli.scheduler import status_or_none

    status = status_or_none(context)
    return is_alive if status is None else status.schedule is not False


def warn_of_rejections(task: Row, problems: Sequence[Problem]) -> None:
    """Say if the task's latest edit is rejected, or a second definition of its key.

    `task` has been through `TaskStates.annotate`.
    """
    key = task["key"]
    own = ProblemIndex(problems).of_task(key, task["file"])
    if is_rejected(task):
        print_stderr(f"{key} is at its last good version; the latest edit is rejected:")
    elif own := [problem for problem in own if problem.key == key]:
        print_stderr(f"{key} is loaded from {task['file']}; another definition of it is rejected:")
    for problem in own:
        print_stderr(f"  {problem}")


def read_definitions(locations: Locations) -> tuple[list[Task], list[Problem]]:
    """The tasks and the problems that a scheduler would find, last good settings included."""
    from ngnd.sources.check import check
    from ngnd.sources.last_good_settings import usable_settings
    from ngnd.sources.settings_file import SettingsError

    try:
        settings = usable_settings(locations)
    except SettingsError as error:
        return [], [problem._replace(key=SOURCE_KEY) for problem in error.problems]
    tasks, problems = check(settings)
    return tasks, [settings.problem, *problems] if settings.problem else problems
