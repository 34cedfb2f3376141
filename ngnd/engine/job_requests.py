"""What a running job asks of the engine: to store its records, to read a key, to take a lock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ngnd.core.queues import decode_queue
from ngnd.core.run import Outcome, Run
from ngnd.core.timers import Timer
from ngnd.engine.dead_jobs import DeadJobTracker
from ngnd.engine.locks import Locks, private_lock_name
from ngnd.engine.ports import SharedState
from ngnd.engine.state import Attempt, EngineContext

if TYPE_CHECKING:
    from ngnd.core.messages import Message


@dataclass(slots=True, eq=False)
class _LockRequest:
    """One call of `ctx.lock`, from when it is made until the lock is released."""

    name: str
    run: Run
    shared: SharedState | None  # set if other hosts must not hold it either
    granted: bool = False  # on this host
    timeout: Timer | None = None


class JobRequestHandler:
    """Serves the logs, `ctx.kv` and `ctx.lock` of running jobs."""

    def __init__(self, context: EngineContext, locks: Locks, dead_jobs: DeadJobTracker) -> None:
        self._dead_jobs = dead_jobs
        self._context = context
        self._locks = locks
        self._lock_requests: dict[int, dict[int, _LockRequest]] = {}  # by run id and request id
        self._key_errors: dict[int, str] = {}  # by run id: why a write was not stored

    def store_records(self, attempt: Attempt, records: Sequence[Message]) -> None:
        if (handle := attempt.handle) is None:
            return
        last_seq = records[-1]["seq"]
        self._write_keys(attempt, [record for record in records if record["op"] == "kv_set"])
        for record in records:
            if record["op"] == "queue":
                queue = decode_queue(record)
                self._dead_jobs.counted(attempt.scheduled, queue, record["at"], attempt.run.id)
        others = [record for record in records if record["op"] not in ("kv_set", "queue")]
        self._context.store.record(attempt.run, others, lambda: handle.stored(last_seq))
        if lines := [record for record in records if record["op"] == "log"]:
            task, run = attempt.task, attempt.run
            self._context.publish(lambda listener: listener.logged(task, run, lines))

    def _write_keys(self, attempt: Attempt, records: Sequence[Message]) -> None:
        """The job has gone on as if they were stored. If they cannot be, it is stopped."""
        run = attempt.run
        # A supervisor replays what the history lacks, but another run may have written since.
        values = {each["key"]: each["value"] for each in records if each["seq"] > run.last_key_seq}
        if not values or run.id in self._key_errors:
            return

        def stop_job(error: str | None) -> None:
            if error and attempt.handle and not attempt.is_over:
                detail = self._key_errors[run.id] = f"ctx.kv could not store a value: {error}"
                attempt.handle.kill(detail)

        if error := self._context.store.write_keys(run, values):
            stop_job(error)
            return
        run.last_key_seq = records[-1]["seq"]
        # Such a job was started by release 0.1, or before its task was shared.
        if shared := self._shared_state(attempt):
            shared.write_keys(attempt.task, run, f"seq {run.last_key_seq}", values, stop_job)

    def _shared_state(self, attempt: Attempt) -> SharedState | None:
        return self._context.shared_state_of(attempt.task, attempt.run.trigger)

    def storable_outcome(self, run_id: int, outcome: Outcome) -> Outcome:
        """The outcome, or a failure if the run's keys or its result cannot be kept."""
        detail = self._key_errors.pop(run_id, None)
        if outcome.result and (error := self._context.store.reserve_result(outcome.result)):
            outcome = replace(outcome, result=None)
            detail = detail or f"its result could not be stored: {error}"
        if detail is None:
            return outcome
        # Its work may have been done, so it is not retried.
        failure = replace(outcome, status="failure", reason="unknown", detail=detail)
        return replace(failure, skip_reason=None, raw=None, retry=False)

    def serve(self, attempt: Attempt, message: Message) -> None:
        if attempt.handle is None:
            return
        if message["op"] == "lock":
            self._lock(attempt, message)
        elif message["op"] == "unlock":
            self._unlock(attempt.run.id, message["id"])
        elif message["op"] == "kv_put":
            self._put_key(attempt, message)
        else:
            self._get_key(attempt, message)

    def _get_key(self, attempt: Attempt, message: Message) -> None:
        def answer(value: str | None, error: str | None) -> None:
            _reply(attempt, message, value, error and f"ctx.kv cannot be read: {error}")

        if shared := self._shared_state(attempt):
            shared.read_key(attempt.task, attempt.run, message["key"], answer)
        else:
            self._context.store.read_key(attempt.run, message["key"], answer)

    def _put_key(self, attempt: Attempt, message: Message) -> None:
        def answer(error: str | None) -> None:
            _reply(attempt, message, None, error and f"ctx.kv could not store a value: {error}")

        values = {message["key"]: message["value"]}
        if shared := self._shared_state(attempt):
            shared.write_keys(attempt.task, attempt.run, str(message["id"]), values, answer)
        else:  # its host has left the fleet since it started
            answer(self._context.store.write_keys(attempt.run, values))

    def release_locks(self, run_id: int) -> None:
        """Drop all the lock requests of a run that has ended."""
        requests = self._lock_requests.pop(run_id, {}).values()
        # Waiting requests go first, or they would be granted the locks that the others release.
        for request in sorted(requests, key=lambda request: request.granted):
            self._drop(request)

    def _lock(self, attempt: Attempt, message: Message) -> None:
        run, request_id, name = attempt.run, message["id"], message["name"]
        # A job may ask for one of its own `exclusive` locks, which must not deadlock it.
        if name in run.held_locks:
            request = _LockRequest(private_lock_name(run, name), run, None)
        else:
            request = _LockRequest(name, run, self._shared_state(attempt))
        self._lock_requests.setdefault(run.id, {})[request_id] = request
        asked_at, wait = self._context.now(), message["wait"]
        # With `held`, an adopted job only reports a lock that the last scheduler granted.
        is_held = message.get("held")

        def answer(granted: bool, error: str | None = None) -> None:
            if not granted:
                self._unlock(run.id, request_id)
            if not is_held:
                _reply(attempt, message, granted, error and f"ctx.lock failed: {error}")

        def try_to_take() -> None:
            if self._locks.is_held(request.name):
                self._locks.wait(request.name, request, try_to_take)
                return
            self._locks.take([request.name], run)
            request.granted = True
            if request.timeout:
                request.timeout.cancel()
            if request.shared is None:
                answer(True)
            elif is_held:
                request.shared.restore_lock(run, name)
            else:
                left = None if wait is None else asked_at + wait - self._context.now()
                request.shared.take_lock(run, name, left, answer)

        try_to_take()
        if not request.granted and wait is not None:
            request.timeout = self._context.call_later(wait, lambda: answer(False))

    def _unlock(self, run_id: int, request_id: int) -> None:
        if request := self._lock_requests.get(run_id, {}).pop(request_id, None):
            self._drop(request)

    def _drop(self, request: _LockRequest) -> None:
        if request.timeout:
            request.timeout.cancel()
        self._locks.stop_waiting(request)
        if request.granted:
            if request.shared:
                request.shared.release_lock(request.run, request.name)
            self._locks.release((request.name,))


def _reply(attempt: Attempt, request: Message, value: object, error: str | None) -> None:
    if attempt.handle is None or attempt.is_over:
        return
    if error:
        attempt.handle.refuse(request["id"], error)
    else:
        attempt.handle.answer(request["id"], value)
