"""What an account other than root may ask of the scheduler. All that is not listed is refused."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from ngnd.api.caller import Caller
from ngnd.api.history import Row
from ngnd.api.messages import (
    AckRequest,
    ChainStatusRequest,
    KillRequest,
    PauseRequest,
    ReadHistoryRequest,
    RerunRequest,
    ResumeRequest,
    TriggerRequest,
)
from ngnd.api.wire import ControlRequest
from ngnd.core.access import Access
from ngnd.core.events import EventListener
from ngnd.core.problem import RefusedError
from ngnd.core.run import ALL_TASKS
from ngnd.core.task import Task
from ngnd.scheduler.scheduler import Scheduler
from ngnd.scheduler.selection import is_glob, select_keys
from ngnd.system.control import NotAllowedError

MAX_TASKS_PER_REQUEST = 200  # the engine deals with them all between two ticks
MAX_PATTERNS_PER_REQUEST = 20
MAX_PATTERN_CHARS = 300

_KEYS_MATCHED_AT_ONCE = 500
_OPTION_NAMES = {"for_time": "--for", "first_step": "--from", "alone": "--alone"}

Check = Callable[[Any, Caller], Awaitable[None]]


class Grants(EventListener):
    """The `access` of the tasks that are defined now, and the confined folders of each user."""

    def __init__(self) -> None:
        self.by_task: dict[str, Access] = {}
        self.folders_by_uid: Mapping[int, Sequence[str]] = {}
        self._task_counts = Counter[str]()  # by principal

    def defined(self, task: Task) -> None:
        self.undefined(task.key)
        if task.access:
            self.by_task[task.key] = task.access
            self._task_counts.update(task.access.viewers)

    def undefined(self, key: str) -> None:
        if access := self.by_task.pop(key, None):
            self._task_counts.subtract(access.viewers)

    def has_any(self, uid: int, principals: Collection[str]) -> bool:
        """Whether the account is a delegate at all."""
        return uid in self.folders_by_uid or any(self._task_counts[each] for each in principals)

    def may_view(self, caller: Caller, key: str) -> bool:
        access = self.by_task.get(key)
        return access is not None and not access.viewers.isdisjoint(caller.principals)

    def may_run(self, caller: Caller, key: str) -> bool:
        access = self.by_task.get(key)
        return access is not None and not access.runners.isdisjoint(caller.principals)


class DelegateRules:
    """Checks delegates' requests. A task that is not granted is refused as if it did not exist."""

    def __init__(self, scheduler: Scheduler, grants: Grants) -> None:
        self._scheduler = scheduler
        self._grants = grants
        # For each request that a delegate may make: its check, and the fields that may be set.
        self._rules: dict[type, tuple[Check, tuple[str, ...]]] = {
            ReadHistoryRequest: (self._check_nothing, ()),
            ChainStatusRequest: (self._check_nothing, ("fire_ids",)),
            TriggerRequest: (self._check_trigger, ("task", "params", "wait")),
            RerunRequest: (self._check_rerun, ("run_id",)),
            KillRequest: (self._check_kill, ("task", "run_id")),
            PauseRequest: (self._check_pause, ("task", "duration_ms", "until", "reason")),
            ResumeRequest: (self._check_pause, ("task",)),
            AckRequest: (self._check_ack, ("tasks", "reason")),
        }

    async def check(self, request: ControlRequest[Any], caller: Caller) -> None:
        """Raises RefusedError unless the caller may make this request."""
        if not self._grants.has_any(caller.uid, caller.principals):
            raise NotAllowedError
        if type(request) not in self._rules:
            raise NotAllowedError("only root and the scheduler's own user may do this; try sudo")
        check, allowed_fields = self._rules[type(request)]
        for name in request.given_fields():
            if name not in allowed_fields:
                raise RefusedError(f"only root may use {_OPTION_NAMES.get(name, name)}")
        await check(request, caller)

    async def find_keys(self, pattern: str, caller: Caller) -> list[str]:
        """The tasks that a key or a glob names, of those that the caller may run."""
        grants = self._grants
        if grants.may_view(caller, pattern) or not is_glob(pattern):
            return [self._require_run_grant(pattern, caller).key]
        if len(pattern) > MAX_PATTERN_CHARS:
            raise RefusedError(f"a glob may have {MAX_PATTERN_CHARS} characters at most")
        candidates = list(grants.by_task)
        found: list[str] = []
        for start in range(0, len(candidates), _KEYS_MATCHED_AT_ONCE):
            await asyncio.sleep(0)
            some = candidates[start : start + _KEYS_MATCHED_AT_ONCE]
            found += select_keys(pattern, [key for key in some if grants.may_run(caller, key)])
            _refuse_if_too_many(found)
        if found := [key for key in found if grants.may_run(caller, key)]:  # time has passed
            return sorted(found)
        raise RefusedError(f"no task that you may control matches {pattern}; see: ngn list")

    def _require_run_grant(self, key: str, caller: Caller) -> Task:
        task = self._scheduler.task(key)
        if task and self._grants.may_run(caller, key):
            return task
        if self._grants.may_view(caller, key):
            raise RefusedError(f"you may only view {key}; its `access` does not give you `run`")
        raise RefusedError(f"there is no task {key} that you may control; see: ngn list")

    async def _check_nothing(self, request: ControlRequest[Any], caller: Caller) -> None:
        """For requests whose answers are filtered."""

    async def _check_trigger(self, request: TriggerRequest, caller: Caller) -> None:
        _refuse_free_params(self._require_run_grant(request.task, caller), request.params or {})

    async def _check_rerun(self, request: RerunRequest, caller: Caller) -> None:
        await self._scheduler.flush()
        run = await asyncio.to_thread(self._read_visible_run, request.run_id, caller)
        if run is None:
            raise RefusedError(f"there is no run {request.run_id} that you may see; see: ngn runs")
        task = self._require_run_grant(run["task"], caller)
        _refuse_free_params(task, json.loads(run["params"] or "{}"))

    def _read_visible_run(self, run_id: int, caller: Caller) -> Row | None:
        # Not at start-up: few schedulers have delegates.
        from ngnd.api.database import DatabaseError
        from ngnd.api.granted_history import GrantedHistory

        path = self._scheduler.history_path or ""
        try:
            with contextlib.closing(GrantedHistory(path, caller.principals)) as history:
                return history.run(run_id)
        except DatabaseError as error:
            raise RefusedError(f"cannot read the history: {error}") from None

    async def _check_kill(self, request: KillRequest, caller: Caller) -> None:
        if request.task is not None:
            self._require_run_grant(request.task, caller)
        versions = self._scheduler.tasks_of_open_runs(key=request.task, run_id=request.run_id)
        # A key's last owner may have left a run behind.
        are_granted = all(
            self._grants.may_view(caller, version.key) and self._is_of_present_owner(version)
            for version in versions
        )
        if not are_granted or (request.task is None and not versions):
            subject = request.task or f"run {request.run_id}"
            raise RefusedError(f"{subject} is not running, or you may not end it; see: ngn runs")
        for version in versions:
            self._require_run_grant(version.key, caller)

    def _is_of_present_owner(self, version: Task) -> bool:
        task = self._scheduler.task(version.key)
        return task is not None and (
            task.origin.trusted or task.origin.source == version.origin.source
        )

    async def _check_pause(self, request: PauseRequest | ResumeRequest, caller: Caller) -> None:
        if request.task == ALL_TASKS:
            raise RefusedError(
                "only root may use --all; '*' matches all the tasks that you control"
            )
        await self.find_keys(request.task, caller)

    async def _check_ack(self, request: AckRequest, caller: Caller) -> None:
        if len(request.tasks) > MAX_PATTERNS_PER_REQUEST:
            raise RefusedError(f"name {MAX_PATTERNS_PER_REQUEST} tasks at most, or use a glob")
        keys: set[str] = set()
        for pattern in request.tasks:
            keys.update(await self.find_keys(str(pattern), caller))
        _refuse_if_too_many(keys)


def _refuse_if_too_many(keys: Collection[str]) -> None:
    if len(keys) > MAX_TASKS_PER_REQUEST:
        raise RefusedError(f"only root may name over {MAX_TASKS_PER_REQUEST} tasks at once")


def _refuse_free_params(task: Task, values: Mapping[str, str]) -> None:
    for param in task.params:
        is_free = not param.choices and param.pattern is None
        if is_free and values.get(param.name, param.default) != param.default:
            raise RefusedError(
                f"only root may set {param.name}, as it has neither `choices` nor a `pattern`"
            )
