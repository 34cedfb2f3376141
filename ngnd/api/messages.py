"""Every request that the scheduler takes, and its reply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ngnd.api.wire import ControlRequest, WireMessage, wire_field
from ngnd.core.problem import Problem, RefusedError


class EmptyReply(WireMessage):
    """Says only that the request was carried out."""


class StatusReply(WireMessage):
    """A running scheduler's description of itself."""

    pid: int = wire_field("pid", int)
    host: str = wire_field("host", str)
    executor: str = wire_field("executor", str)
    started_at: int = wire_field("started_at", int)
    settings_read_at: int = wire_field("settings_read_at", int)
    version: str = wire_field("version", str)
    # Which tasks it schedules: all (true), none (false), or those that match a pattern.
    schedule: str | bool = wire_field("schedule", str, bool)
    health_errors: list[str] = wire_field("troubles", list)


class StatusRequest(ControlRequest[StatusReply]):
    """Ask the scheduler how it is."""

    OP = "status"
    REPLY = StatusReply


def _decode_problems(rows: list[list[Any]]) -> list[Problem]:
    return [Problem(*row) for row in rows]


class ReloadReply(WireMessage):
    """What the scheduler holds after a reload."""

    task_count: int = wire_field("tasks", int)
    problems: list[Problem] = wire_field("problems", list, decode=_decode_problems)


class ReloadRequest(ControlRequest[ReloadReply]):
    """Read the settings and all sources again."""

    OP = "reload"
    REPLY = ReloadReply

    allow_empty: bool = wire_field("allow_empty", bool, default=False)


class RunCreatedReply(WireMessage):
    """Names a new run. Its row is already in the history."""

    run_id: int = wire_field("run", int)


class RunFinishedReply(WireMessage):
    """Names the last attempt of a fire that was waited for, and its outcome."""

    run_id: int = wire_field("done", int)
    status: str = wire_field("status", str)
    started_at: int | None = wire_field("started_at", int, default=None)
    retry_of: int | None = wire_field("retry_of", int, default=None)


_TRIGGER_WITH_OPTIONS = "trigger with options"


def _decode_params(params: dict[str, Any]) -> dict[str, str]:
    if not all(isinstance(value, str) for value in params.values()):
        raise ValueError("the values of params must be text")
    return params


class TriggerRequest(ControlRequest[RunCreatedReply]):
    """Run a task now.

    With `wait`, more replies follow: a `RunCreatedReply` for each retry, then a `RunFinishedReply`.
    """

    OP = "trigger"
    REPLY = RunCreatedReply

    task: str = wire_field("task", str)
    wait: bool = wire_field("wait", bool, default=False)
    cause: str = wire_field("trigger", str, default="manual")  # or "once", from run:once
    env: dict[str, str] | None = wire_field("env", dict, default=None)
    params: dict[str, str] | None = wire_field("params", dict, default=None, decode=_decode_params)
    for_time: str | None = wire_field("for", str, default=None)  # a date or time, as typed
    alone: bool = wire_field("alone", bool, default=False)

    def to_wire(self) -> dict[str, Any]:
        """A scheduler of release 0.1 would ignore the newer fields, and do other work."""
        wire = super().to_wire()
        if self.params or self.for_time is not None or self.alone:
            return wire | {"op": _TRIGGER_WITH_OPTIONS}
        return {name: wire[name] for name in wire if name not in ("params", "for", "alone")}


class RerunRequest(ControlRequest[RunCreatedReply]):
    """Run a task again, for the time and with the parameters of one of its runs."""

    OP = "rerun"
    REPLY = RunCreatedReply

    run_id: int = wire_field("run", int)
    first_step: str | None = wire_field("from", str, default=None)
    alone: bool = wire_field("alone", bool, default=False)


class ChainStatusReply(WireMessage):
    """Whether a chain goes on. If not, the history has all its outcomes."""

    is_open: bool = wire_field("open", bool)
    waiting: list[str] = wire_field("waiting", list)  # followers that still need other tasks


class ChainStatusRequest(ControlRequest[ChainStatusReply]):
    """Ask whether these fires, or any that come straight after them, are still to end."""

    OP = "chain_status"
    REPLY = ChainStatusReply

    fire_ids: list[int] = wire_field("runs", list)


class BackfillPlanReply(WireMessage):
    """The fires of a backfill."""

    total: int = wire_field("total", int)
    fires: list[int] = wire_field("fires", list)  # only for a dry run
    timezone: str = wire_field("timezone", str)


class BackfillRequest(ControlRequest[BackfillPlanReply]):
    """Run a task for each of its fires in a span, whose ends are dates or times as typed."""

    OP = "backfill"
    REPLY = BackfillPlanReply

    task: str = wire_field("task", str)
    first: str = wire_field("from", str)
    last: str = wire_field("to", str)
    params: dict[str, str] | None = wire_field("params", dict, default=None, decode=_decode_params)
    alone: bool = wire_field("alone", bool, default=False)
    dry_run: bool = wire_field("dry_run", bool, default=False)


class BackfillStatusReply(WireMessage):
    """How far a task's latest backfill has come."""

    status: str = wire_field("status", str)  # running, finished or cancelled
    total: int = wire_field("total", int)
    done: int = wire_field("done", int)
    failed: int = wire_field("failed", int)
    current: int | None = wire_field("current", int, default=None)
    timezone: str = wire_field("timezone", str)
    after_run: int = wire_field("after_run", int)  # its runs have higher ids


class BackfillStatusRequest(ControlRequest[BackfillStatusReply]):
    """Ask about a task's latest backfill, or with `cancel` end it first."""

    OP = "backfill_status"
    REPLY = BackfillStatusReply

    task: str = wire_field("task", str)
    cancel: bool = wire_field("cancel", bool, default=False)


class RunCodeRequest(ControlRequest[RunCreatedReply]):
    """Run the code of a task file once, without saving it. For projects only."""

    OP = "live"
    REPLY = RunCreatedReply

    code: str = wire_field("code", str)


class JobSetupReply(WireMessage):
    """What it takes to start a command as a task's job would be started."""

    spec: dict[str, Any] = wire_field("spec", dict)  # a RunSpec, with no command yet
    # None under the process executor.
    scope_properties: dict[str, Any] | None = wire_field("scope", dict, default=None)
    # What the scheduler's supervisors inherit. None: the caller's own variables stand.
    env: dict[str, str] | None = wire_field("env", dict, default=None)
    open_files: int = wire_field("open_files", int)


class JobSetupRequest(ControlRequest[JobSetupReply]):
    """Ask how a task's job is set up, or one step's. The reply has the values of its `env`."""

    OP = "job_setup"
    REPLY = JobSetupReply

    task: str = wire_field("task", str)
    step: str | None = wire_field("step", str, default=None)


QUEUE_ACTIONS = ("stats", "show", "retry", "prune")


class QueueReply(WireMessage):
    """A queue's counts after a request, with the jobs that it showed or the number it changed."""

    stats: dict[str, Any] = wire_field("stats", dict)  # as from `Queue.stats`
    # The latest first. `payload` is JSON text, which is incomplete if `payload_is_cut`.
    jobs: list[dict[str, Any]] = wire_field("jobs", list)
    changed: int = wire_field("changed", int)


class QueueRequest(ControlRequest[QueueReply]):
    """Count, show, retry or prune the jobs of a queue that a task has opened.

    It applies to the jobs that match all the fields from `status` on that are given.
    """

    OP = "queue"
    REPLY = QueueReply

    task: str = wire_field("task", str)
    name: str = wire_field("name", str)
    path: str = wire_field("path", str)
    action: str = wire_field("action", str)  # one of QUEUE_ACTIONS
    limit: int = wire_field("limit", int, default=20)  # for `show`
    status: str | None = wire_field("status", str, default=None)  # `retry` and `prune` need it
    job_ids: list[int] | None = wire_field("job_ids", list, default=None)
    keys: list[str] | None = wire_field("keys", list, default=None)
    groups: list[str] | None = wire_field("groups", list, default=None)
    older_than_ms: int | None = wire_field("older_than", int, default=None)


class KillReply(WireMessage):
    """The runs that were killed. They have all ended, unless the request did not wait."""

    run_ids: list[int] = wire_field("killed", list)


class KillRequest(ControlRequest[KillReply]):
    """End one run, or every run of a task."""

    OP = "kill"
    REPLY = KillReply

    task: str | None = wire_field("task", str, default=None)
    run_id: int | None = wire_field("run", int, default=None)
    wait: bool = wire_field("wait", bool, default=True)


class PauseReply(WireMessage):
    """The keys that were paused. A scheduler of release 0.1 does not say."""

    keys: list[str] | None = wire_field("paused", list, default=None)


class PauseRequest(ControlRequest[PauseReply]):
    """Skip the fires of the tasks that a key or a glob names. A lone `*` is the pause of all."""

    OP = "pause"
    REPLY = PauseReply

    task: str = wire_field("task", str)
    duration_ms: int | None = wire_field("duration", int, default=None)  # None: until resumed
    until: int | None = wire_field("until", int, default=None)  # wins over `duration_ms`
    reason: str = wire_field("reason", str, default="")


class ResumeReply(WireMessage):
    """The keys whose pauses were ended."""

    keys: list[str] = wire_field("resumed", list)


class ResumeRequest(ControlRequest[ResumeReply]):
    """End the pauses of the tasks that a key or a glob names. A lone `*` is the pause of all."""

    OP = "resume"
    REPLY = ResumeReply

    task: str = wire_field("task", str)


class AckReply(WireMessage):
    """The kinds of fault that were acknowledged, by task key."""

    faults: dict[str, list[str]] = wire_field("acknowledged", dict)


class AckRequest(ControlRequest[AckReply]):
    """Clear the faults of the tasks that some keys or globs name, until new ones arise."""

    OP = "ack"
    REPLY = AckReply

    tasks: list[str] = wire_field("tasks", list)
    reason: str = wire_field("reason", str, default="")


class MatchReply(WireMessage):
    """The keys of the matching tasks, sorted."""

    keys: list[str] = wire_field("tasks", list)


class MatchRequest(ControlRequest[MatchReply]):
    """Find tasks by a glob of their key, or of their file's path below the project."""

    OP = "match"
    REPLY = MatchReply

    pattern: str = wire_field("pattern", str)


class ReadHistoryRequest(ControlRequest[EmptyReply]):
    """Go on to query the history on this connection: see api/history_reader.py."""

    OP = "read_history"
    REPLY = EmptyReply


class StopRequest(ControlRequest[EmptyReply]):
    """Exit once the runs in progress have ended."""

    OP = "stop"
    REPLY = EmptyReply


class HandOverRequest(ControlRequest[EmptyReply]):
    """Exit now, and leave the runs in progress for the next scheduler to adopt."""

    OP = "hand_over"
    REPLY = EmptyReply


def parse_request(message: Mapping[str, Any]) -> ControlRequest[Any]:
    """The typed request in a decoded JSON object."""
    op = TriggerRequest.OP if message["op"] == _TRIGGER_WITH_OPTIONS else message["op"]
    for request_type in ControlRequest.__subclasses__():
        if op == request_type.OP:
            return request_type.from_wire(message)
    raise RefusedError(f"this scheduler does not know how to {op}; restart it")
