"""The store of a scheduler that writes nothing to disk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from ngnd.core.run import Pause, Run, TaskState
from ngnd.core.task import Task
from ngnd.core.timing import Instant

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class NullStore:
    """Discards every write, except that it keeps the values of `ctx.kv` in memory."""

    def __init__(self) -> None:
        self._stored: dict[tuple[str, str], str | None] = {}

    def claim(self, run: Run, done: Callable[[str | None], None], *, needed_by: Instant) -> None:
        done(None)

    def withdraw(self, run: Run, done: Callable[[], None]) -> None:
        done()

    def save(
        self,
        run: Run,
        done: Callable[[], None] | None = None,
        *,
        delayed: Callable[[], None] | None = None,
    ) -> None:
        if done:
            done()

    def record(self, run: Run, records: Sequence[Message], done: Callable[[], None]) -> None:
        done()

    def write_keys(self, run: Run, values: Mapping[str, str | None]) -> None:
        self._stored |= {(run.task, key): value for key, value in values.items()}

    def read_key(self, run: Run, key: str, done: Callable[[str | None, str | None], None]) -> None:
        done(self._stored.get((run.task, key)), None)

    def reserve_result(self, result: str) -> None: ...

    def save_task_state(
        self, key: str, task_state: TaskState | None, next_at: Instant | None
    ) -> None: ...

    def define(self, task: Task, now: Instant) -> None: ...

    def undefine(self, key: str) -> None: ...

    def pause(self, key: str, pause: Pause | None) -> None: ...

    def lock(self, name: str, holder: Run | None, now: Instant) -> None: ...
