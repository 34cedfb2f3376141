"""Carrying out requests on a scheduler. Nothing here knows of the socket."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from ngnd.api.caller import Caller
from ngnd.api.delegation import DelegateRules, Grants
from ngnd.api.messages import (
    AckReply,
    AckRequest,
    BackfillRequest,
    BackfillStatusRequest,
    ChainStatusRequest,
    EmptyReply,
    KillReply,
    KillRequest,
    MatchReply,
    MatchRequest,
    PauseReply,
    PauseRequest,
    ReadHistoryRequest,
    RerunRequest,
    ResumeReply,
    ResumeRequest,
    RunCreatedReply,
    RunFinishedReply,
    TriggerRequest,
)
from ngnd.api.run_handlers import RunHandlers
from ngnd.api.wire import ControlRequest, ReplyT, WireMessage
from ngnd.core.policy import NEVER
from ngnd.core.problem import RefusedError
from ngnd.core.run import ALL_TASKS, Pause, Run
from ngnd.core.text import storable
from ngnd.core.units import format_duration
from ngnd.scheduler.scheduler import Scheduler
from ngnd.scheduler.selection import is_glob, select_keys, task_matcher
from ngnd.system import clock
from ngnd.system.sqlite import MEMORY

MAX_REASON_CHARS = 500

RequestT = TypeVar("RequestT", bound=ControlRequest[Any])
Handler = Callable[[RequestT, Caller], Awaitable[WireMessage]]


class RequestDispatcher:
    """Checks that the caller may make a request, and passes it to its handler.

    It has the handlers that any scheduler can serve. Its owner adds others with `register`.
    Make it before the scheduler loads its tasks.
    """

    def __init__(self, scheduler: Scheduler, project_root: str | None) -> None:
        self._scheduler = scheduler
        self._project_root = project_root
        self._handlers: dict[type, Handler[Any]] = {}
        self.grants = Grants()
        scheduler.add_listener(self.grants)
        self._delegate_rules = DelegateRules(scheduler, self.grants)
        runs = RunHandlers(scheduler, self.grants)
        self.register(TriggerRequest, runs.trigger)
        self.register(RerunRequest, runs.rerun)
        self.register(ChainStatusRequest, runs.chain_status)
        self.register(BackfillRequest, runs.backfill)
        self.register(BackfillStatusRequest, runs.backfill_status)
        self.register(KillRequest, self._kill)
        self.register(PauseRequest, self._pause)
        self.register(ResumeRequest, self._resume)
        self.register(AckRequest, self._acknowledge)
        self.register(MatchRequest, self._match)
        self.register(ReadHistoryRequest, self._prepare_reads)

    def register(self, request_type: type[RequestT], handler: Handler[RequestT]) -> None:
        self._handlers[request_type] = handler

    async def call(self, request: ControlRequest[ReplyT], caller: Caller) -> ReplyT:
        """Carry out a request. Every request passes through here."""
        await self._authorize(request, caller)
        handler = self._handlers.get(type(request))
        if handler is None:
            raise RefusedError(f"this scheduler does not take {request.OP} requests")
        return cast(ReplyT, await handler(request, caller))

    async def _authorize(self, request: ControlRequest[Any], caller: Caller) -> None:
        """A request is root's alone, unless api/delegation.py has a rule for it."""
        if not caller.is_admin:
            await self._delegate_rules.check(request, caller)

    async def replies(
        self, request: ControlRequest[Any], caller: Caller
    ) -> AsyncIterator[WireMessage]:
        """The reply of `call`, and for a trigger that waits, those that follow it."""
        if not (isinstance(request, TriggerRequest) and request.wait):
            yield await self.call(request, caller)
            return
        scheduler = self._scheduler
        with scheduler.watch_ended_runs() as ended:  # first, as the run may end at once
            created = await self.call(request, caller)
            yield created
            first_id = created.run_id
            while True:
                run = await ended.get()
                if first_id not in (run.id, run.retry_of):
                    continue
                retry_ids = [each.id for each in scheduler.open_runs() if each.retry_of == first_id]
                await scheduler.flush()
                if not run.retried:
                    yield RunFinishedReply(
                        run_id=run.id,
                        status=run.status,
                        started_at=run.started_at,
                        retry_of=run.retry_of,
                    )
                    return
                for retry_id in retry_ids:
                    yield RunCreatedReply(run_id=retry_id)

    async def _kill(self, request: KillRequest, caller: Caller) -> KillReply:
        if request.task is None and request.run_id is None:
            raise RefusedError("name a task or a run")

        def record(runs: Sequence[Run]) -> None:
            events = [caller.event("kill", run.task, run_id=run.id) for run in runs]
            self._scheduler.record_events(events)

        run_ids = await self._scheduler.kill(
            key=request.task,
            run_id=request.run_id,
            detail="killed by `ngn kill`",
            on_kill=record,
            wait=request.wait,
        )
        return KillReply(run_ids=run_ids)

    async def _pause(self, request: PauseRequest, caller: Caller) -> PauseReply:
        keys = (
            [ALL_TASKS]
            if request.task == ALL_TASKS
            else await self._find_keys(request.task, caller)
        )
        now, until = clock.now(), request.until
        if until is None and request.duration_ms is not None:
            until = now + request.duration_ms
        if until is not None:
            until = min(max(until, now), NEVER)  # the history could not store just any number
        pause = Pause(now, until, _stored(request.reason))
        terms = _describe_pause(pause)
        self._scheduler.record_events([caller.event("pause", key, terms) for key in keys])
        await self._scheduler.pause(keys, pause)
        return PauseReply(keys=keys)

    async def _resume(self, request: ResumeRequest, caller: Caller) -> ResumeReply:
        pauses = self._scheduler.pauses
        if request.task == ALL_TASKS:
            keys = [ALL_TASKS] if ALL_TASKS in pauses else []
        elif not caller.is_admin:
            keys = [key for key in await self._find_keys(request.task, caller) if key in pauses]
            if not keys and ALL_TASKS in pauses:
                raise RefusedError("all tasks are paused together, which only root can end")
        else:
            # Among the pauses first, since a pause outlives its task's definition.
            is_key = self._scheduler.task(request.task) is not None
            keys = select_keys(request.task, pauses.keys() - {ALL_TASKS}, literally=is_key)
            if not keys:
                await self._find_keys(request.task, caller)
                if ALL_TASKS in pauses:
                    raise RefusedError("all tasks are paused together; use `ngn resume --all`")
        self._scheduler.record_events([caller.event("resume", key) for key in keys])
        await self._scheduler.resume(keys)
        return ResumeReply(keys=keys)

    async def _acknowledge(self, request: AckRequest, caller: Caller) -> AckReply:
        keys: set[str] = set()
        for pattern in request.tasks:
            keys.update(await self._find_keys(str(pattern), caller))
        faults = await self._scheduler.acknowledge(sorted(keys), _stored(request.reason))
        kinds = {key: [fault.kind for fault in faults[key]] for key in faults}
        reason = request.reason and f": {_stored(request.reason)}"
        events = [caller.event("ack", key, ", ".join(kinds[key]) + reason) for key in kinds]
        self._scheduler.record_events(events)
        await self._scheduler.flush()
        return AckReply(faults=kinds)

    async def _find_keys(self, pattern: str, caller: Caller) -> list[str]:
        """The tasks that a key or a glob names. Raises RefusedError if there are none."""
        if not caller.is_admin:
            return await self._delegate_rules.find_keys(pattern, caller)
        scheduler = self._scheduler
        if scheduler.task(pattern) or not is_glob(pattern):
            return [(await scheduler.require_task(pattern)).key]
        await scheduler.sync_sources()  # a task that was saved a moment ago may match
        if keys := select_keys(pattern, scheduler.tasks()):
            return keys
        raise RefusedError(f"no task matches {pattern}; see: ngn list")

    async def _prepare_reads(self, request: ReadHistoryRequest, caller: Caller) -> EmptyReply:
        """The owner of the connection does the rest."""
        if self._scheduler.history_path in (None, MEMORY):
            raise RefusedError(f"no history is kept, as db_path is {MEMORY}")
        return EmptyReply()

    async def _match(self, request: MatchRequest, caller: Caller) -> MatchReply:
        await self._scheduler.sync_sources()
        matches = task_matcher(request.pattern, self._project_root)
        tasks = self._scheduler.tasks()
        return MatchReply(keys=[key for key in sorted(tasks) if matches(tasks[key].task)])


def _describe_pause(pause: Pause) -> str:
    length = "until resumed"
    if pause.until is not None:
        length = f"for {format_duration(pause.until - pause.since)}"
    return f"{length}: {pause.reason}" if pause.reason else length


def _stored(reason: str) -> str:
    return storable(reason[:MAX_REASON_CHARS])
