"""What a program can do with an instance of a `Schedule`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from datetime import date, datetime
from typing import Any, ClassVar, Self

from ngnd.core.definitions import values
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.run import Status
from ngnd.core.timing import Millis
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.control import ScheduleControl
from ngnd.embed.definitions import DefinitionWriter
from ngnd.embed.fields import TaskFields
from ngnd.embed.running import RunningSchedule
from ngnd.embed.types import (
    Duration,
    ScheduleStatus,
    TaskDefinition,
    TaskRun,
    times_as_text,
)

_FORKED = (
    "the schedule was started before this process forked, and does not run in it; call start()"
    " in each worker, as the recipes of ngn-embedding(7) do"
)
# A parent's schedules. They are kept, as freeing them would close files that the parent uses.
_inherited: list[RunningSchedule | None] = []


def duration_ms(step: str, duration: Duration, minimum_ms: int = 1) -> Millis:
    try:
        if isinstance(duration, bool | float) and duration:
            raise InvalidError(f'{duration} has no unit; write text such as "30s", or a timedelta')
        millis: Millis = values.duration(minimum_ms).read(times_as_text(duration), True)
    except InvalidError as error:
        raise InvalidError(f"{step}: {error}") from None
    return millis


class ScheduleInstance:
    """The methods of a schedule that has been built. `ScheduleRunner` adds the steps."""

    _options: ClassVar[ScheduleOptions] = ScheduleOptions()

    def __init__(self) -> None:
        self._current: RunningSchedule | None = None
        self._last_start_or_stop: asyncio.Task[None] | None = None
        self._writer = DefinitionWriter(self._options) if self._options.has_table else None

    async def start(self) -> None:
        """Build the components, read the source once, and fire. A second call changes nothing."""
        for component, step in ((self._options.source, "source"), (self._options.parser, "task")):
            if component is None:
                raise RefusedError(f"the schedule lacks a step; add .{step}(...)")
        self._forget_if_forked()
        await self._serialized(self._start)

    async def _start(self) -> None:
        if not (self._current and self._current.running):
            started = RunningSchedule(self._options, self._writer)
            await started.start()
            self._current = started

    async def stop(self, timeout: Duration | None = None) -> None:
        """Fire no more, and wait for the runs in flight. Any that outlast `timeout` are killed."""
        timeout_s = None if timeout is None else duration_ms("stop", timeout, 0) / 1000

        async def stop() -> None:
            if self._current and self._current.running:
                await self._current.stop(timeout_s)

        if not self._is_forked:
            await self._serialized(stop)

    async def _serialized(self, operation: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a start or a stop once the one before it has finished."""

        async def run_after(previous: asyncio.Task[None] | None) -> None:
            if previous and not previous.done():
                await asyncio.wait([previous])
            await operation()

        self._last_start_or_stop = asyncio.create_task(run_after(self._last_start_or_stop))
        await self._last_start_or_stop

    async def _sync_now(self, *, allow_empty: bool = False) -> None:
        """Read the source and apply it. With `allow_empty`, an empty answer removes every task."""
        await self._require_running().sync(allow_empty=allow_empty)

    async def add(self, definition: TaskFields | TaskDefinition) -> None:
        """Write a task to the source, in place of any with its key. It need not be running."""
        await asyncio.to_thread(self._require_writer().add, definition)
        await self._wait_for_changes()

    async def remove(self, key: str) -> bool:
        """Delete a task from the source. Returns whether it was there."""
        existed = await asyncio.to_thread(self._require_writer().remove, key)
        await self._wait_for_changes()
        return existed

    async def trigger(
        self,
        key: str,
        *,
        params: Mapping[str, str] | None = None,
        for_time: date | str | None = None,
    ) -> int:
        """Run a task now, as `ngn trigger` does. Returns the run's id."""
        return await (await self._control()).trigger(key, params, for_time)

    async def pause(
        self,
        key: str,
        duration: Duration | None = None,
        *,
        until: datetime | None = None,
        reason: str = "",
    ) -> list[str]:
        """Skip the fires of a key, a glob or `"*"`, for a time or until `resume`."""
        length_ms = None if duration is None else duration_ms("pause", duration)
        if until and not until.tzinfo:
            raise InvalidError("until: this datetime has no zone; use datetime.now(UTC)")
        until_ms = round(until.timestamp() * 1000) if until else None
        return await (await self._control()).pause(key, length_ms, until_ms, reason)

    async def resume(self, key: str) -> list[str]:
        """End a pause. Returns the keys that were paused."""
        return await (await self._control()).resume(key)

    async def ack(self, key: str, *, reason: str = "") -> dict[str, list[str]]:
        """Clear the faults of a key or a glob until new ones arise. Returns their kinds, by key."""
        return await (await self._control()).ack(key, reason)

    async def kill(self, key: str | int) -> list[int]:
        """End a task's runs, or the run of this instance that has this id. Returns their ids."""
        return await (await self._control()).kill(key)

    async def runs(
        self, key: str | None = None, *, status: Status | None = None, limit: int = 20
    ) -> list[TaskRun]:
        """The latest runs, newest first."""
        return await (await self._control()).runs(key, status, limit)

    async def _control(self) -> ScheduleControl:
        running = self._require_running()
        await running.wait_for_changes()
        return running.control

    async def _wait_for_changes(self) -> None:
        if self._current and self._current.running:
            await self._current.wait_for_changes()

    def _require_running(self) -> RunningSchedule:
        if self._is_forked:
            raise RefusedError(_FORKED)
        if not (self._current and self._current.running):
            raise RefusedError("the schedule is not running; call start() first")
        return self._current

    def _require_writer(self) -> DefinitionWriter:
        if self._is_forked:
            raise RefusedError(_FORKED)
        if self._writer is None:
            raise RefusedError(
                "add and remove need a SqliteSource or a PostgresSource with no query, and"
                " .task(RowParser); write to any other source yourself, and call sync()"
            )
        return self._writer

    @property
    def _is_forked(self) -> bool:
        """Whether it was running when this process was forked, which left its threads behind."""
        current = self._current
        return current is not None and current.running and current.pid != os.getpid()

    def _forget_if_forked(self) -> None:
        if self._is_forked:
            _inherited.append(self._current)
            ScheduleInstance.__init__(self)

    def status(self, *, with_tasks: bool = True) -> ScheduleStatus:
        """Any thread may call this. With many tasks, it is far quicker not to list them."""
        if self._is_forked:
            return ScheduleStatus(running=False, problems=[_FORKED])
        if self._current is None:
            return ScheduleStatus(running=False)
        return self._current.status(with_tasks=with_tasks)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
