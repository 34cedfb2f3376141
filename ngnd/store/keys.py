"""The `ctx.kv` writes that the history does not have yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ngnd.core.task import Task
from ngnd.core.timing import Instant

KeyName = tuple[str, str]  # a task's key, and a key of its `ctx.kv`

# Sizes are rounded up to this, which covers a row's overhead, and lets a counter gain a digit.
_SIZE_STEP_BYTES = 512


class KeyWrite(NamedTuple):
    """The latest write to one key."""

    value: str | None  # None deletes the key
    written_at: Instant
    confined_source: str | None  # the task's source at the time, unless that was trusted


class PendingKeys:
    """The latest write to each key, from when a job makes it until the history has it."""

    def __init__(self, writes: Mapping[KeyName, KeyWrite]) -> None:
        self.size_bytes = 0
        self._by_task: dict[str, dict[str, KeyWrite]] = {}
        self._confined_sources: dict[str, str] = {}  # by task key
        for name, write in writes.items():
            self._put(name, write)

    def get(self, name: KeyName) -> KeyWrite | None:
        task, key = name
        return self._by_task.get(task, {}).get(key)

    def items(self) -> Iterator[tuple[KeyName, KeyWrite]]:
        for task, writes in self._by_task.items():
            for key, write in writes.items():
                yield (task, key), write

    def confined_source(self, task: str) -> str | None:
        return self._confined_sources.get(task)

    def note_source(self, task: Task, now: Instant) -> dict[KeyName, KeyWrite]:
        """A less trusted source that takes over a task must not read what its last owner stored.

        Returns the writes that delete those keys.
        """
        if task.origin.trusted:
            self._confined_sources.pop(task.key, None)
            return {}
        source = self._confined_sources[task.key] = task.origin.source
        writes = self._by_task.get(task.key, {})
        foreign = [key for key, write in writes.items() if write.confined_source != source]
        return self.write(task.key, dict.fromkeys(foreign), now)

    def growth_bytes(self, task: str, values: Mapping[str, str | None]) -> int:
        """How much `size_bytes` would change if these values were written."""
        return sum(self._growth_bytes((task, key), value) for key, value in values.items())

    def write(
        self, task: str, values: Mapping[str, str | None], now: Instant
    ) -> dict[KeyName, KeyWrite]:
        source = self.confined_source(task)
        writes = {(task, key): KeyWrite(value, now, source) for key, value in values.items()}
        for name, write in writes.items():
            self._put(name, write)
        return writes

    def remove(self, name: KeyName, write: KeyWrite) -> bool:
        """Forget a write, unless a later one has replaced it. Returns whether it was forgotten."""
        if self.get(name) is not write:
            return False
        task, key = name
        self.size_bytes -= _size_bytes(name, write.value)
        del self._by_task[task][key]
        if not self._by_task[task]:
            del self._by_task[task]
        return True

    def _growth_bytes(self, name: KeyName, value: str | None) -> int:
        earlier = self.get(name)
        return _size_bytes(name, value) - (_size_bytes(name, earlier.value) if earlier else 0)

    def _put(self, name: KeyName, write: KeyWrite) -> None:
        task, key = name
        self.size_bytes += self._growth_bytes(name, write.value)
        self._by_task.setdefault(task, {})[key] = write


def _size_bytes(name: KeyName, value: str | None) -> int:
    name_bytes = len("".join(name).encode(errors="replace"))
    size = 2 * name_bytes + len((value or "").encode())  # the name is in an index too
    return (size // _SIZE_STEP_BYTES + 1) * _SIZE_STEP_BYTES
