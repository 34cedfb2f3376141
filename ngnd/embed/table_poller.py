"""Keeping a schedule's tasks in step with a table that `add` and `remove` write to."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.definitions.reconcile import Entry, Reconciler, TaskChanges
from ngnd.core.problem import RefusedError
from ngnd.core.task import Task
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.loader import RowLoader
from ngnd.embed.poller import failure_text
from ngnd.embed.table import DefinitionTable
from ngnd.fleet.connections import Row
from ngnd.sources.loader import Loader
from ngnd.sources.poller import Publish, SourcePoller
from ngnd.sources.rows import COLUMNS

CHANGE_POLL_INTERVAL_S = 0.4
FALLBACK_READ_INTERVAL_S = 60.0  # between whole reads, at most, while the changes cannot be read

RowsByKey = Mapping[str, Sequence[Row]]  # a key that has been deleted has no rows


class LoadedKey(NamedTuple):
    """The rows that have one key, normally only one, and what was made of them."""

    rows: Sequence[Row]
    entries: Sequence[Entry]

    @property
    def task(self) -> Task | None:
        return next((entry for entry in self.entries if isinstance(entry, Task)), None)


_ABSENT = LoadedKey([], [])


class TablePoller(SourcePoller):
    """Reads the rows that other instances have changed, and the whole table at each `sync`.

    Each key is a unit of its own, so a change costs the same however many rows there are.
    `read_all` is the source's read, and `on_read` gets what it raised, if anything.
    """

    def __init__(
        self,
        loader: Loader,
        publish: Publish,
        options: ScheduleOptions,
        row_loader: RowLoader,
        read_all: Callable[[], list[Row]],
        on_read: Callable[[BaseException | None], None],
    ) -> None:
        super().__init__(loader, publish)
        self.row_loader = row_loader
        self._table = DefinitionTable(options.source)  # its own, so that reads delay no write
        self._read_all = read_all
        self._on_read = on_read
        self._allow_empty = options.allow_empty
        self._interval_s = (options.sync_interval_ms or math.inf) / 1000
        self._next_read_at = math.inf
        self._last_change: int | None = None  # the id of the latest that has been applied
        self._is_failing = False
        self._lock = threading.Lock()  # guards what follows, and keeps publishing in order
        self._loaded: dict[str, LoadedKey] = {}
        self._written_here: set[str] = set()  # since the current read began, so it may lack them

    def loaded(self, key: str) -> LoadedKey:
        """Any thread may ask."""
        return self._loaded.get(key, _ABSENT)

    def apply_own_write(self, key: str, row: Row | None, task: Task | None) -> None:
        """Apply a row that this program has written or deleted, without reading it back."""
        with self._lock:
            self._written_here.add(key)
            self._publish_keys({key: LoadedKey([row], [task]) if row and task else _ABSENT})

    def apply_rows(self, found: RowsByKey, before: Mapping[str, LoadedKey]) -> None:
        """Apply rows that another thread has read, unless newer ones have come since `before`."""
        keys = self._load(found)
        with self._lock:
            self._written_here.update(keys)
            self._publish_keys({key: keys[key] for key in keys if self.loaded(key) is before[key]})

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        has_changed = has_gap = False
        try:
            has_changed, has_gap = self._read_changes()
        except RefusedError:  # a whole read will find the changes, or report the source as failing
            fallback_at = time.monotonic() + FALLBACK_READ_INTERVAL_S
            self._next_read_at = min(self._next_read_at, fallback_at)
        is_due = time.monotonic() >= self._next_read_at
        if reload or is_due or has_gap or (has_changed and self._is_failing):
            self._read_whole_table(allow_empty or has_gap or self._allow_empty)
            self._next_read_at = time.monotonic() + self._interval_s
        elif has_changed:
            self._on_read(None)
        return True

    def wait(self) -> None:
        self.sleep(max(0, min(CHANGE_POLL_INTERVAL_S, self._next_read_at - time.monotonic())))

    def close(self) -> None:
        self._table.close()

    def _read_changes(self) -> tuple[bool, bool]:
        """Returns whether anything has changed, and whether some changes were pruned unread."""
        if self._last_change is None:
            if not self._is_failing:
                return False, False
            self._last_change = 0
        self._begin_read()
        if not (changes := self._table.changes_after(self._last_change)):
            return False, False
        has_gap = changes[0]["change_id"] > self._last_change + 1
        found = {change["changed_key"]: rows_in(change) for change in changes}
        if self._apply_read(found):
            self._last_change = changes[-1]["change_id"]
        return True, has_gap

    def _read_whole_table(self, allow_empty: bool) -> None:
        self._table.close()  # the file may have been replaced
        with contextlib.suppress(RefusedError):
            if self._allow_empty and not self._table.has_table("task_definitions"):
                self._table.write([], [], {})
            # It only ever goes back, as it must for a database that was restored.
            latest = self._table.last_change()
            self._last_change = min(
                latest, latest if self._last_change is None else self._last_change
            )
        self._begin_read()
        try:
            rows = self._read_all()
        except (Exception, SystemExit) as error:
            self._is_failing = True
            self.publish_error(failure_text(error))
            self._on_read(error)
            return
        found: dict[str, list[Row]] = {key: [] for key in list(self._loaded)}
        for row in rows:
            found.setdefault(str(row["key"]), []).append(row)
        name, may_be_empty = self.source.name, bool(rows or allow_empty or self._written_here)

        def clear_failure_or_refuse(reconciler: Reconciler) -> TaskChanges:
            self._is_failing = not may_be_empty and reconciler.has_tasks(name)
            return (
                reconciler.refuse_empty(name) if self._is_failing else reconciler.fail(name, None)
            )

        self.publish(clear_failure_or_refuse)
        if may_be_empty or not self._is_failing:
            self._apply_read(found)
        self._on_read(None)

    def _begin_read(self) -> None:
        with self._lock:
            self._written_here = set()

    def _apply_read(self, found: RowsByKey) -> bool:
        """Returns False if some rows were left out, as this program has written them meanwhile."""
        changed = self._load(
            {key: found[key] for key in found if found[key] != self.loaded(key).rows}
        )
        with self._lock:
            outdated = changed.keys() & self._written_here
            self._publish_keys({key: changed[key] for key in changed if key not in outdated})
        return not outdated

    def _load(self, found: RowsByKey) -> dict[str, LoadedKey]:
        return {
            key: LoadedKey(rows, self.row_loader.load_rows(rows)) for key, rows in found.items()
        }

    def _publish_keys(self, keys: Mapping[str, LoadedKey]) -> None:
        for key, loaded in keys.items():
            if loaded.rows:
                self._loaded[key] = loaded
            else:
                self._loaded.pop(key, None)
        if units := {(self.source.name, key): loaded.entries for key, loaded in keys.items()}:
            self.publish(lambda reconciler: reconciler.update(units))


def rows_in(joined: Mapping[str, Any]) -> list[Row]:
    """The definition in the result of an outer join, if there is one."""
    return [] if joined["key"] is None else [{name: joined[name] for name in COLUMNS}]
