"""What a program asks of its running schedule, through the requests that `ngn` sends."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Mapping
from datetime import date

from ngnd.api.caller import Caller
from ngnd.api.database import DatabaseError, open_history
from ngnd.api.handlers import RequestDispatcher
from ngnd.api.history import STATUSES, Row
from ngnd.api.messages import AckRequest, KillRequest, PauseRequest, ResumeRequest, TriggerRequest
from ngnd.api.wire import ControlRequest, ReplyT
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.timing import Instant, Millis
from ngnd.embed.reporter import ProgramReporter
from ngnd.embed.types import TaskRun, run_of_row
from ngnd.scheduler.scheduler import Scheduler
from ngnd.system.accounts import own_user

VIA_PROGRAM = "program"  # in the history's events


class ScheduleControl:
    """Carries out a program's requests on its scheduler, and on its fleet if it has a URL."""

    def __init__(
        self, scheduler: Scheduler, reporter: ProgramReporter, coordinator_url: str | None
    ) -> None:
        self._scheduler = scheduler
        self._reporter = reporter
        self._url = coordinator_url
        self._dispatcher = RequestDispatcher(scheduler, None)
        user = own_user()
        self._caller = Caller(os.getuid(), frozenset(), user.name, via=VIA_PROGRAM)

    async def trigger(
        self, key: str, params: Mapping[str, str] | None, for_time: date | str | None
    ) -> int:
        for name, value in (params or {}).items():
            if not isinstance(value, str):
                raise InvalidError(f"{name}: a parameter is text, not {type(value).__name__}")
        request = TriggerRequest(
            task=key,
            params=dict(params) if params else None,
            for_time=for_time.isoformat() if isinstance(for_time, date) else for_time,
        )
        return (await self._send(request)).run_id

    async def pause(
        self, pattern: str, duration_ms: Millis | None, until: Instant | None, reason: str
    ) -> list[str]:
        request = PauseRequest(task=pattern, duration_ms=duration_ms, until=until, reason=reason)
        keys = (await self._send(request)).keys or []
        await self._scheduler.exchange_with_fleet()
        return keys

    async def resume(self, pattern: str) -> list[str]:
        await self._scheduler.exchange_with_fleet()  # another worker may just have paused it
        keys = (await self._send(ResumeRequest(task=pattern))).keys
        await self._scheduler.exchange_with_fleet()
        return keys

    async def ack(self, pattern: str, reason: str) -> dict[str, list[str]]:
        return (await self._send(AckRequest(tasks=[pattern], reason=reason))).faults

    async def kill(self, key_or_run_id: str | int) -> list[int]:
        if isinstance(key_or_run_id, int):
            return (await self._send(KillRequest(run_id=key_or_run_id))).run_ids
        killed = (await self._send(KillRequest(task=key_or_run_id))).run_ids
        if self._url:
            from ngnd.api import fleet  # only a schedule with a URL needs it in memory

            await self._scheduler.exchange_with_fleet()
            elsewhere = await asyncio.to_thread(fleet.kill_at, self._url, key_or_run_id)
            for each in elsewhere:
                if not each.ended:
                    raise RefusedError(f"{fleet.run_label(each.run)} was told to end, but has not")
            killed += [each.run["id"] for each in elsewhere]
        return killed

    async def runs(self, key: str | None, status: str | None, limit: int) -> list[TaskRun]:
        if status not in (None, *STATUSES):
            raise InvalidError(f"status: must be one of {', '.join(STATUSES)}")
        if type(limit) is not int or limit < 0:
            raise InvalidError("limit: must be a whole number, 0 or more")
        await self._scheduler.flush()
        await self._scheduler.exchange_with_fleet()
        if self._url or self._scheduler.history_path:
            rows = await asyncio.to_thread(self._read_runs, key, status, limit)
        else:
            rows = self._reporter.recent_runs(self._scheduler.open_runs(), key, status, limit)
        return [run_of_row(row) for row in rows]

    def _read_runs(self, key: str | None, status: str | None, limit: int) -> list[Row]:
        if self._url:
            from ngnd.api import fleet

            return fleet.runs_at(self._url, task=key, status=status, limit=limit)
        path = self._scheduler.history_path or ""
        try:
            if (history := open_history(path)) is None:
                return []
            with contextlib.closing(history):
                return history.runs(task=key, status=status, limit=limit)
        except (OSError, DatabaseError) as error:
            raise RefusedError(f"cannot read {path}: {error}") from None

    async def _send(self, request: ControlRequest[ReplyT]) -> ReplyT:
        return await self._dispatcher.call(request, self._caller)
