"""A job, and its conversion to and from a row of the table."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ngnd.core.json_text import strict_json
from ngnd.runtime.generic import Generic, Payload
from ngnd.runtime.run_info import duration_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, TypedDict

    from ngnd.runtime.run_info import Duration

    class NewJob(TypedDict, Generic[Payload], total=False):
        """A job as `add` takes it."""

        key: str | int | None
        group: str | int | None
        payload: Payload
        priority: int | None
        delay: Duration | None
        max_attempts: int | None
else:
    NewJob = dict

DEFAULT_MAX_ATTEMPTS = 3
MAX_PAYLOAD_BYTES = 16 << 20  # as JSON
FIELDS = ("key", "group", "payload", "priority", "delay", "max_attempts")
STATUSES = ("ready", "leased", "done", "dead", "parked")

INSERT = """
    INSERT INTO _ngn_jobs (
        queue, key, group_key, payload, priority, max_attempts, takes_default,
        wake_at, created_at, updated_at
    ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING
"""
COLUMNS = """
    priority, id, attempts, max_attempts, key, group_key, payload, last_error, created_at, status
"""
_FIELD_SET = frozenset(FIELDS)
_from_json = json.JSONDecoder().decode


class Job(dict[str, "Any"], Generic[Payload]):
    """A job as a dict, whose items are attributes as well."""

    __slots__ = ("_id", "_lease")

    _id: int
    _lease: int | None  # the claim's token, so that a late worker cannot end a newer lease

    id: int
    key: str | None
    group: str | None
    payload: Payload
    priority: int
    status: str
    attempts: int  # including the current one
    max_attempts: int
    last_error: str | None
    created_at: int

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            try:
                return self[name]
            except KeyError:
                raise AttributeError(f"a job has no {name}; it has {', '.join(self)}") from None


def from_row(row: Sequence[Any], lease: int | None = None) -> Job:
    """The job in a row of COLUMNS; with `lease`, as it is once it has been claimed."""
    priority, job_id, attempts, max_attempts, key, group, payload, error, created_at, status = row
    job: Job = Job(
        id=job_id,
        key=key,
        group=group or None,
        payload=_from_json(payload),
        priority=priority,
        status="leased" if lease else status,
        attempts=attempts + 1 if lease else attempts,
        max_attempts=max_attempts,
        last_error=error,
        created_at=created_at,
    )
    job._id, job._lease = job_id, lease
    return job


def to_row(
    job: Mapping[str, Any], queue: str, max_attempts: int | None, now: int
) -> tuple[object, ...]:
    """The arguments of INSERT."""
    if type(job) is not dict and not isinstance(job, Mapping):
        raise TypeError(f'a job is a dict such as {{"payload": ...}}, not a {type(job).__name__}')
    if not _FIELD_SET.issuperset(job):
        unknown = next(field for field in job if field not in _FIELD_SET)
        raise ValueError(
            f"a job has no field {unknown!r}; it has {', '.join(FIELDS)}, and data goes in payload"
        )
    key, group, priority = job.get("key"), job.get("group"), job.get("priority")
    delay, own_max_attempts = job.get("delay"), job.get("max_attempts")
    payload = strict_json(job.get("payload"))
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"a payload is over {MAX_PAYLOAD_BYTES} bytes as JSON; keep it in a table")
    delay_ms = 0 if delay is None else duration_ms(delay, "delay")
    if own_max_attempts is not None:
        max_attempts = checked_integer(own_max_attempts, "max_attempts", 1)
    return (
        queue,
        None if key is None else checked_name(key, "key"),
        "" if group is None else checked_name(group, "group"),
        payload,
        0 if priority is None else checked_integer(priority, "priority", -(1 << 62)),
        max_attempts or DEFAULT_MAX_ATTEMPTS,
        0 if max_attempts else 1,
        now + delay_ms if delay_ms else None,
        now,
        now,
    )


def each_status(sql: str) -> str:
    """A list of `sql`, with each status in place of its @."""
    return ", ".join(sql.replace("@", status) for status in STATUSES)


def checked_name(value: object, field: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is not int:
        raise TypeError(f"{field} must be a string or an integer, not {type(value).__name__}")
    return str(value)


def checked_integer(value: object, field: str, minimum: int) -> int:
    if not isinstance(value, int) or not minimum <= value <= 1 << 62:
        bound = f" of at least {minimum}" if minimum >= 0 else ""
        raise ValueError(f"{field} must be an integer{bound}, not {value!r}")
    return int(value)
