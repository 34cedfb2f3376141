"""The stored form of runs, task states and pauses.

The keys below are a released format: they are the JSON keys in the ledger, and a run's are also
columns of the history. Attributes can be renamed or moved freely, but keys cannot. To add a key,
give it a default in its decoder, because older records lack it. Unknown keys are ignored.

The ledger leaves out keys whose value is None.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from ngnd.core.faults import decode_faults, encode_fault
from ngnd.core.queues import decode_queue, encode_queue
from ngnd.core.run import Pause, Reason, Run, RunCause, Status, TaskState
from ngnd.core.stored_requests import (
    Stored,
    StoredRequest,
    StoredResumePoint,
    decode_request,
    decode_resume_point,
    encode_request,
    encode_resume_point,
)
from ngnd.core.timing import Instant
from ngnd.core.watch import FinishedFile, WatchedFile
from ngnd.store import chain_records

OPEN_STATUSES = ("pending", "running")


class StoredRun(TypedDict):
    """A copy of a run under its stored names, safe to hand to another thread."""

    id: int
    task: str
    scheduled_for: Instant
    trigger: RunCause
    attempt: int
    retry_of: int | None
    status: Status
    reason: Reason | None
    detail: str | None
    skip_reason: str | None
    fires: int
    due_at: Instant
    started_at: Instant | None
    ended_at: Instant | None
    exit_code: int | None
    signal: int | None
    result: str | None
    unit: str | None
    executor: str | None
    cpu_ms: int | None
    memory_peak: int | None
    retried: bool
    version: str | None
    address: str | None
    holds: Sequence[str]
    key_seq: int
    request_lost: bool
    for_time: Instant
    params: str | None  # JSON
    side_run: bool
    upstream_runs: str | None  # JSON
    file: str | None


def encode_run(run: Run) -> StoredRun:
    link = run.request.link
    return {
        "id": run.id,
        "task": run.task,
        "scheduled_for": run.scheduled_for,
        "trigger": run.trigger,
        "attempt": run.attempt,
        "retry_of": run.retry_of,
        "status": run.status,
        "reason": run.reason,
        "detail": run.detail,
        "skip_reason": run.skip_reason,
        "fires": run.fires,
        "due_at": run.due_at,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "exit_code": run.exit_code,
        "signal": run.signal,
        "result": run.result,
        "unit": run.unit,
        "executor": run.executor,
        "cpu_ms": run.cpu_ms,
        "memory_peak": run.memory_peak,
        "retried": run.retried,
        "version": run.version,
        "address": run.address,
        "holds": run.held_locks,
        "key_seq": run.last_key_seq,
        "request_lost": run.request_lost,
        "for_time": run.for_time,
        "params": json.dumps(run.params, ensure_ascii=False) if run.params else None,
        "side_run": run.request.is_side_run,
        "upstream_runs": json.dumps(link.upstream_runs) if link and link.upstream_runs else None,
        "file": run.request.file.path if run.request.file else None,
    }


class LedgerRun(StoredRun, StoredRequest):
    """A run with the rest of its request, which the history must not be given."""

    env: NotRequired[Mapping[str, str] | None]
    resume: NotRequired[StoredResumePoint | None]


def encode_ledger_run(run: Run) -> LedgerRun:
    request = run.request
    return {
        **encode_run(run),
        **encode_request(request),
        "env": None if run.over else request.env,  # a retry has a record of its own
        "resume": encode_resume_point(run.resume),
    }


def decode_run(stored: LedgerRun) -> Run:
    params = stored.get("params")
    return Run(
        id=stored["id"],
        task=stored["task"],
        scheduled_for=stored["scheduled_for"],
        request=decode_request(stored),
        attempt=stored["attempt"],
        retry_of=stored.get("retry_of"),
        status=stored["status"],
        reason=stored.get("reason"),
        detail=stored.get("detail"),
        skip_reason=stored.get("skip_reason"),
        fires=stored["fires"],
        due_at=stored["due_at"],
        started_at=stored.get("started_at"),
        ended_at=stored.get("ended_at"),
        exit_code=stored.get("exit_code"),
        signal=stored.get("signal"),
        result=stored.get("result"),
        unit=stored.get("unit"),
        executor=stored.get("executor"),
        cpu_ms=stored.get("cpu_ms"),
        memory_peak=stored.get("memory_peak"),
        retried=stored["retried"],
        version=stored.get("version"),
        params=json.loads(params) if params else None,
        address=stored.get("address"),
        held_locks=tuple(stored["holds"]),
        resume=decode_resume_point(stored.get("resume")),
        last_key_seq=stored.get("key_seq", 0),
        request_lost=stored.get("request_lost", False),
    )


class StoredTaskState(TypedDict):
    """A copy of a task's state under its stored names."""

    cursor: Instant
    peak: Instant
    timing: str
    boot: str
    failures: int
    held_back: int
    last_success_at: Instant | None
    satisfied: NotRequired[Sequence[str]]  # release 0.1's form of `round`
    latest_for_time: Instant | None
    round: Stored | None
    side_rounds: Sequence[Stored] | None
    backfill: Stored | None
    finished_files: NotRequired[Sequence[Any] | None]  # each is a file and the end of its run
    paused_row: Sequence[int]  # empty, or the run's id, its first fire and its count of fires
    faults: NotRequired[Sequence[Mapping[str, Any]] | None]
    queues: NotRequired[Sequence[Mapping[str, Any]] | None]  # api/queues.py reads these too


def without_nulls(record: Mapping[str, Any]) -> dict[str, Any]:
    """In a stored record, a missing key means null. Leaving those keys out keeps rows short."""
    return {name: value for name, value in record.items() if value is not None}


def encode_task_state(state: TaskState) -> StoredTaskState:
    return {
        "cursor": state.cursor,
        "peak": state.cursor_before_correction,
        "timing": state.timing,
        "boot": state.boot,
        "failures": state.failures,
        "held_back": state.breaker_skips,
        "last_success_at": state.last_success_at,
        "latest_for_time": state.latest_for_time or None,
        "round": chain_records.encode_round(state.round),
        "side_rounds": chain_records.encode_side_rounds(state.side_rounds),
        "backfill": chain_records.encode_backfill(state.backfill),
        "paused_row": state.paused_row,
        "finished_files": state.finished_files or None,
        "faults": [encode_fault(fault) for fault in state.faults] if state.faults else None,
        "queues": [encode_queue(queue) for queue in state.queues] if state.queues else None,
    }


def decode_task_state(stored: StoredTaskState) -> TaskState:
    return TaskState(
        cursor=stored["cursor"],
        cursor_before_correction=stored["peak"],
        timing=stored["timing"],
        boot=stored["boot"],
        failures=stored["failures"],
        breaker_skips=stored["held_back"],
        last_success_at=stored.get("last_success_at"),
        latest_for_time=stored.get("latest_for_time") or 0,
        round=chain_records.decode_round(stored.get("round"), stored.get("satisfied", ())),
        side_rounds=chain_records.decode_side_rounds(stored.get("side_rounds")),
        backfill=chain_records.decode_backfill(stored.get("backfill")),
        finished_files=tuple(
            FinishedFile(WatchedFile(*file), ended_at)
            for file, ended_at in stored.get("finished_files") or ()
        ),
        paused_row=tuple(stored["paused_row"]),
        faults=decode_faults(stored.get("faults") or ()),
        queues=tuple(map(decode_queue, stored.get("queues") or ())),
    )


class StoredPause(TypedDict):
    """A pause under its stored names."""

    since: Instant
    until: Instant | None
    reason: str


def encode_pause(pause: Pause) -> StoredPause:
    return {"since": pause.since, "until": pause.until, "reason": pause.reason}


def decode_pause(stored: StoredPause) -> Pause:
    return Pause(since=stored["since"], until=stored.get("until"), reason=stored["reason"])
