"""`add` and `remove`: from a program's definitions to the rows of its source."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ngnd.core.definitions import values
from ngnd.core.definitions.fields import ALIASES
from ngnd.core.definitions.keys import KEY
from ngnd.core.json_text import strict_json
from ngnd.core.problem import InvalidError
from ngnd.embed.components import instantiate
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.loader import RowLoader, fields_of
from ngnd.embed.source import settings_for
from ngnd.embed.table import DefinitionTable
from ngnd.embed.table_poller import TablePoller
from ngnd.embed.types import TaskDefinition, times_as_text
from ngnd.fleet.connections import Row
from ngnd.sources.rows import COLUMNS


class DefinitionWriter:
    """Checks definitions and writes them to a schedule's table, whether or not it is running.

    Calls block, and any thread may make them. While there is a `poller`, it is told of each write.
    """

    def __init__(self, options: ScheduleOptions) -> None:
        self.table = DefinitionTable(options.source)
        self.poller: TablePoller | None = None
        # The host that writes a row need not be one that can run it, so its tasks are not checked.
        parser = instantiate(options.parser, None)
        self._loader = RowLoader(settings_for(options), options, lambda task: None, parser)
        self._lock = threading.Lock()  # so that the poller hears of writes in their order

    def add(self, definition: Mapping[str, Any] | TaskDefinition) -> None:
        row = _as_row(definition)
        poller = self.poller
        task = (poller.row_loader if poller else self._loader).check_new_row(row)
        with self._lock:
            self.table.put(row)
            if poller:
                poller.apply_own_write(task.key, row, task)

    def remove(self, key: str) -> bool:
        key = KEY.read(key, False)
        with self._lock:
            existed = self.table.delete(key)
            if poller := self.poller:
                poller.apply_own_write(key, None, None)
        return existed


def _as_row(definition: Mapping[str, Any] | TaskDefinition) -> Row:
    """A field goes in the column of its name if that can hold it, and else in `options`."""
    if isinstance(definition, TaskDefinition):
        definition = fields_of(definition)
    if not isinstance(definition, Mapping):
        raise TypeError(f"add takes a dict of fields, not {type(definition).__name__}")
    fields = {name: value for name, value in definition.items() if value is not None}
    if "at" in fields:
        fields["at"] = _fire_even_if_past(fields["at"], has_zone="timezone" in fields)
    row: Row = dict.fromkeys(COLUMNS) | {"enabled": 1}
    for name, value in list(fields.items()):
        column = "expression" if ALIASES.get(name, name) == "schedule" else name
        is_text = column in ("key", "expression", "timezone") and isinstance(value, str) and value
        if (is_text or (column == "retry" and type(value) is int)) and row[column] is None:
            row[column] = fields.pop(name)
    with contextlib.suppress(InvalidError, KeyError):  # a bad value is left for the loader to name
        row["enabled"] = int(values.flag(fields["enabled"]))
        del fields["enabled"]
    if row["key"] is None:
        raise InvalidError("key: is missing; give the task a name, as text")
    try:
        if "target" in fields:
            row["target"] = strict_json(times_as_text(fields.pop("target")))
        if fields:
            row["options"] = strict_json(times_as_text(fields))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"{row['key']}: a definition must fit in JSON: {error}") from None
    return row


def _fire_even_if_past(at: object, *, has_zone: bool) -> object:
    """A job's time may pass before an instance has loaded it."""
    if isinstance(at, Mapping):
        return {"even_if_past": True, **at}
    times = list(at) if isinstance(at, list | tuple) else [at]
    if not has_zone and any(isinstance(time, datetime) and not time.tzinfo for time in times):
        raise InvalidError("at: this datetime has no zone; use datetime.now(UTC), or give timezone")
    return {"times": times, "even_if_past": True}
