"""From what an embedding program's parser returns to tasks."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.reconcile import Entry, Rejected
from ngnd.core.problem import Problem
from ngnd.core.settings import Settings
from ngnd.core.task import HandlerTarget, Task
from ngnd.embed.callbacks import CallResult
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.types import TaskDefinition, times_as_text
from ngnd.executor.inline import PROCESS_ONLY_FIELDS
from ngnd.runtime.results import describe
from ngnd.sources.loader import HostCheck, Loader
from ngnd.sources.rows import RowParser

_DAEMON_ONLY_FIELDS = ("notify", "ping")
_MAX_SHOWN_KEY_CHARS = 100


class ProgramLoader(Loader):
    """Loads definitions as a project's loader does, but refuses what a program cannot honour."""

    def __init__(
        self, settings: Settings, options: ScheduleOptions, why_cannot_run: HostCheck
    ) -> None:
        [source] = settings.sources
        super().__init__(settings, source, why_cannot_run)
        self._program_options = options

    def _why_rejected(self, task: Task) -> str | None:
        return _why_refused(task, self._program_options) or super()._why_rejected(task)

    def load(self, parsed_rows: Iterable[CallResult]) -> list[Entry]:
        """The entries for what the parser returned or raised for each row."""
        entries: list[Entry] = []
        for number, parsed in enumerate(parsed_rows, 1):
            definitions = functools.partial(self._definitions, parsed)
            for entry in self.load_entries(self.source.name, definitions):
                if isinstance(entry, Rejected):
                    problems = [self._with_row_number(each, number) for each in entry.problems]
                    entry = entry._replace(problems=problems)
                entries.append(entry)
        return entries

    def build(self, definition: Definition, *, last_good: bool = False) -> Task:
        for field in _DAEMON_ONLY_FIELDS:
            if definition.fields.get(field) not in (None, "none"):
                key = str(definition.fields.get("key") or definition.key or "") or None
                message = "is for the daemon; in a program, use a hook"
                problem = Problem(definition.file, definition.line, field, message, key)
                raise DefinitionError([problem], definition.fields)
        return super().build(definition, last_good=last_good)

    def _with_row_number(self, problem: Problem, number: int) -> Problem:
        """A row with no usable key can be named only by its position."""
        if problem.file != self.source.name:
            return problem
        return problem._replace(file=f"{self.source.name}, entry {number}")

    def _definitions(self, parsed: CallResult) -> list[Definition]:
        if isinstance(parsed.error, DefinitionError):
            raise parsed.error
        if parsed.error is not None:
            raise file_error(self.source.name, None, f"the parser raised {describe(parsed.error)}")
        values = parsed.value if isinstance(parsed.value, list) else [parsed.value]
        return [self._definition(value) for value in values]

    def _definition(self, value: object) -> Definition:
        name = self.source.name
        if isinstance(value, Definition):
            return value
        if isinstance(value, TaskDefinition):
            value = fields_of(value)
        if not isinstance(value, Mapping):
            message = f"the parser gave {type(value).__name__}; return a dict, or [] for none"
            raise file_error(name, None, message)
        key = value.get("key")
        show_key = isinstance(key, str) and key.isprintable() and len(key) <= _MAX_SHOWN_KEY_CHARS
        fields = {field: times_as_text(given) for field, given in value.items()}
        return Definition(fields, f"{name}#{key}" if show_key else name)


class RowLoader(ProgramLoader):
    """Loads the rows of a table that a schedule writes to, and in which it claims one-off jobs."""

    def __init__(
        self,
        settings: Settings,
        options: ScheduleOptions,
        why_cannot_run: HostCheck,
        parser: RowParser,
    ) -> None:
        super().__init__(settings, options, why_cannot_run)
        self._parser = parser

    def load_rows(self, rows: Sequence[Mapping[str, Any]]) -> list[Entry]:
        """Each row is an entry of its own, so that a bad one hides no other."""
        entries: list[Entry] = []
        for row in rows:
            entries += self.load_entries(self.source.name, functools.partial(self._parse, row))
        return entries

    def check_new_row(self, row: Mapping[str, Any]) -> Task:
        """Raises DefinitionError. A program wrote it, so a duration needs its unit."""
        return self.build(self._parser.parse(row)._replace(handwritten=True))

    def mean_the_same(
        self, rows: Sequence[Mapping[str, Any]], others: Sequence[Mapping[str, Any]]
    ) -> bool:
        """A database may give back a row in other types, or its JSON in another order."""
        if rows == others:
            return True
        if len(rows) != len(others):  # as for each job that has run, so it is worth not parsing
            return False
        try:
            return [*map(self._parse, rows)] == [*map(self._parse, others)]
        except DefinitionError:
            return False

    def build(self, definition: Definition, *, last_good: bool = False) -> Task:
        task = super().build(definition, last_good=last_good)
        if (one_off := task.timing.as_one_off()) is None:
            return task
        # Its row is deleted once it has run, and the task must go with it.
        cascade = "drain" if task.cascade == "keep" else task.cascade
        given: dict[str, Any] = vars(task) | {"timing": one_off, "cascade": cascade}
        return Task(**given)  # quicker than `replace`, which passes every field

    def _parse(self, row: Mapping[str, Any]) -> list[Definition]:
        return [self._parser.parse(row)]


def fields_of(definition: TaskDefinition) -> dict[str, object]:
    """Its `options`, overridden by those of its other attributes that are set."""
    fields = dict(definition.options)
    for attribute in dataclasses.fields(definition):
        value = getattr(definition, attribute.name)
        if attribute.name != "options" and value is not None:
            fields[attribute.name] = value
    return fields


def _why_refused(task: Task, options: ScheduleOptions) -> str | None:
    timing = task.timing
    if isinstance(task.target, HandlerTarget):
        for name in PROCESS_ONLY_FIELDS.intersection(json.loads(task.redacted_fields)):
            return f"{name}: cannot be enforced on a handler inside the program; use a file target"
    field = timing.field.name
    if timing.file_watch and isinstance(task.target, HandlerTarget):
        return f"{field}: a handler inside the program is not told of NGN_FILE; use a file target"
    if options.has_table and timing.as_one_off():
        if task.hosts:
            return "hosts: cannot go with a one-off job, which any instance may claim"
        return (
            "each_host: cannot go with a one-off job, which runs once" if task.each_host else None
        )
    if timing.must_remember and not options.history:
        return f"{field}: {timing.label} must remember {timing.must_remember}; add .history(path)"
    has_own_coordinator = not isinstance(options.coordinator, str | None)
    if has_own_coordinator and task.hosts:
        return "hosts: needs to know which hosts are up; use a URL as the coordinator"
    if has_own_coordinator and timing.needs_fleet_state and not task.each_host:
        return f"{field}: needs more than claim and release can tell; use a URL, or each_host"
    return None
