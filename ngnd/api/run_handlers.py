"""Carrying out the requests that make runs: trigger, rerun and backfill.

Each checks all of its input before it changes anything.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
from collections.abc import Mapping

from ngnd.api.caller import Caller
from ngnd.api.database import DatabaseError, open_history
from ngnd.api.delegation import Grants
from ngnd.api.history import OPEN_STATUSES, Row
from ngnd.api.messages import (
    BackfillPlanReply,
    BackfillRequest,
    BackfillStatusReply,
    BackfillStatusRequest,
    ChainStatusReply,
    ChainStatusRequest,
    RerunRequest,
    RunCreatedReply,
    TriggerRequest,
)
from ngnd.core.audit import AuditEvent
from ngnd.core.backfill import MAX_BACKFILL_FIRES, Backfill
from ngnd.core.params import bind_params
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.run import RunRequest
from ngnd.core.run_times import parse_for_time, parse_span
from ngnd.core.steps import resume_point
from ngnd.core.task import Task
from ngnd.core.timing import Calendar, Instant
from ngnd.core.watch import WatchedFile
from ngnd.scheduler.scheduler import Scheduler
from ngnd.system import clock
from ngnd.system.sqlite import MEMORY


class RunHandlers:
    """The handlers of the requests that make runs, and of those that ask how far they are."""

    def __init__(self, scheduler: Scheduler, grants: Grants) -> None:
        self._grants = grants
        self._scheduler = scheduler

    async def trigger(self, request: TriggerRequest, caller: Caller) -> RunCreatedReply:
        task = await self._scheduler.require_task(request.task)
        params = _checked_params(task, request.params)
        for_time = None
        if request.for_time is not None:
            for_time = parse_for_time(request.for_time, task.timezone, task.calendar)
        run_request = RunRequest(
            "once" if request.cause == "once" else "manual",
            requester_uid=caller.uid,
            for_time=for_time,
            env=request.env,
            params=params,
            is_side_run=self._scheduler.is_other_work(task.key, for_time, params),
            alone=request.alone,
        )
        options = _describe_options(params, request.alone, {"for": request.for_time})
        return await self._fire(task, run_request, caller.event("trigger", task.key, options))

    async def rerun(self, request: RerunRequest, caller: Caller) -> RunCreatedReply:
        await self._scheduler.flush()
        row, outputs = await asyncio.to_thread(self._read_run, request.run_id)
        if row["status"] in OPEN_STATUSES:
            raise RefusedError(f"run {row['id']} is not over; wait for it, or use `ngn kill`")
        if row["fires"] > 1:
            raise RefusedError(
                f"run {row['id']} stands for {row['fires']:,} skipped fires; use `ngn backfill`"
            )
        task = await self._scheduler.require_task(row["task"])
        try:
            params = _checked_params(task, json.loads(row["params"] or "{}"))
        except RefusedError as error:
            raise RefusedError(f"{error}; give new values with `ngn trigger -p --for`") from None
        step = request.first_step
        resume = None if step is None else resume_point(task, step, outputs)
        for_time = row["for_time"] or row["scheduled_for"]
        # Values that a follower inherited differ from its defaults, yet were its own work.
        other_params = params if row["side_run"] else {}
        run_request = RunRequest(
            "rerun",
            requester_uid=caller.uid,
            for_time=for_time,
            params=params,
            is_side_run=self._scheduler.is_other_work(task.key, for_time, other_params),
            resume=resume,
            alone=request.alone,
            file=WatchedFile(row["file"], 0, 0, 0) if row["file"] else None,  # only its path counts
        )
        options = _describe_options({}, request.alone, {"of run": str(row["id"]), "from": step})
        return await self._fire(task, run_request, caller.event("rerun", task.key, options))

    def _read_run(self, run_id: int) -> tuple[Row, dict[str, str]]:
        """A run's row, and the outputs of its steps."""
        path = self._scheduler.history_path
        if path is None or path == MEMORY:
            raise RefusedError("no history is kept, so no run can be repeated; use `ngn trigger`")
        try:
            if history := open_history(path):
                with contextlib.closing(history):
                    if row := history.run(run_id):
                        return row, history.step_outputs(run_id)
        except (OSError, DatabaseError) as error:
            raise RefusedError(f"cannot read {path}: {error}") from None
        raise RefusedError(
            f"there is no run {run_id}, or retention has removed it; use `ngn trigger --for`"
        )

    async def _fire(self, task: Task, request: RunRequest, event: AuditEvent) -> RunCreatedReply:
        run_id = self._scheduler.trigger(task.key, request).id
        self._scheduler.record_events([event._replace(task_run_id=run_id)])
        await self._scheduler.flush()
        return RunCreatedReply(run_id=run_id)

    async def chain_status(self, request: ChainStatusRequest, caller: Caller) -> ChainStatusReply:
        is_open, waiting = self._scheduler.chain_status(set(request.fire_ids))
        if not caller.is_admin:  # nothing is waited for that the caller cannot see
            is_shown = functools.partial(self._grants.may_view, caller)
            waiting = [key for key in waiting if is_shown(key)]
            open_keys = [run.task for run in self._scheduler.open_runs()]
            is_open = is_open and any(map(is_shown, [*waiting, *open_keys]))
        if not is_open:  # the caller now reads the outcomes
            await self._scheduler.flush()
        return ChainStatusReply(is_open=is_open, waiting=waiting)

    async def backfill(self, request: BackfillRequest, caller: Caller) -> BackfillPlanReply:
        task = await self._scheduler.require_task(request.task)
        if (calendar := task.calendar) is None:
            fix = "backfill the task that it comes after" if task.timing.upstream else None
            raise RefusedError(
                f"{task.key} has no fixed times; {fix or 'use `ngn trigger --for` for each time'}"
            )
        params = _checked_params(task, request.params)
        before = parse_span(request.first, task.timezone).first - 1
        until = parse_span(request.last, task.timezone).last
        if until <= before:
            raise RefusedError("--to is earlier than --from; swap them")
        until = min(until, clock.now())  # later fires will run by themselves
        # In a thread, as is the list of fires, since a long span must not hold up a tick.
        total = await asyncio.to_thread(calendar.count, before, until) if before < until else 0
        if not total:
            raise RefusedError(f"{task.key} has had no fire in that span; see `ngn next --after`")
        if total > MAX_BACKFILL_FIRES:
            raise RefusedError(
                f"that span has {total:,} fires, and the limit is {MAX_BACKFILL_FIRES:,}; split it"
            )
        if request.dry_run:
            fires = await asyncio.to_thread(_list_fires, calendar, before, total)
            return BackfillPlanReply(total=total, fires=fires, timezone=task.timezone)
        backfill = Backfill(
            cursor=before,
            until=until,
            total=total,
            counted_by=calendar,
            params=params,
            alone=request.alone,
            requester_uid=caller.uid,
        )
        await self._scheduler.require_task(task.key)  # it may have been removed during the count
        self._scheduler.start_backfill(task.key, backfill)
        span = {"from": request.first, "to": request.last}
        options = _describe_options(params, request.alone, span)
        self._scheduler.record_events([caller.event("backfill", task.key, options)])
        await self._scheduler.flush()
        return BackfillPlanReply(total=total, fires=[], timezone=task.timezone)

    async def backfill_status(
        self, request: BackfillStatusRequest, caller: Caller
    ) -> BackfillStatusReply:
        task = await self._scheduler.require_task(request.task)
        backfill = self._scheduler.backfill_of(task.key)
        if backfill is None or (request.cancel and backfill.phase != "running"):
            raise RefusedError(f"no backfill of {task.key} is under way; give --from and --to")
        if request.cancel:
            self._scheduler.record_events([caller.event("backfill", task.key, "cancelled")])
            await self._scheduler.cancel_backfill(task.key)
        reply = BackfillStatusReply(
            status=backfill.phase,
            total=backfill.total,
            done=backfill.done,
            failed=backfill.failed,
            current=backfill.current,
            timezone=task.timezone,
            after_run=backfill.after_run,
        )
        if backfill.phase != "running":  # the caller now reads the outcomes
            await self._scheduler.flush()
        return reply


def _checked_params(task: Task, given: Mapping[str, str] | None) -> dict[str, str]:
    try:
        bind_params(task.params, given or {})
    except InvalidError as error:
        raise RefusedError(f"{task.key}: {error}") from None
    return dict(given or {})


def _describe_options(
    params: Mapping[str, str], alone: bool, others: Mapping[str, str | None]
) -> str:
    """How a run was asked for, as the detail of its event."""
    parts = [f"{words} {value}" for words, value in others.items() if value is not None]
    if alone:
        parts.append("alone")
    return ", ".join([*parts, *(f"{name}={value}" for name, value in params.items())])


def _list_fires(calendar: Calendar, after: Instant, count: int) -> list[Instant]:
    fires: list[Instant] = []
    while len(fires) < count and (fire := calendar.first_after(after)) is not None:
        fires.append(fire)
        after = fire
    return fires
