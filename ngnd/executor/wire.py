"""Reads a supervisor's messages, from its socket or its spool, into the daemon's types.

The names in quotes are a released format: supervisors of an earlier release outlive an upgrade.
Names that this release does not know are ignored.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ngnd.core.run import Outcome, ResumePoint

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_RECORD_OPS = ("log", "log_preview", "log_cut", "log_rewrite", "timing", "step", "queue", "kv_set")


def decode_outcome(message: Message) -> Outcome:
    """The outcome in an `end` message."""
    return Outcome(
        status=message["status"],
        reason=message.get("reason"),
        detail=message.get("detail"),
        skip_reason=message.get("skip_reason"),
        started_at=message.get("started_at"),
        ended_at=message.get("ended_at"),
        exit_code=message.get("exit_code"),
        signal=message.get("signal"),
        result=message.get("result"),
        cpu_ms=message.get("cpu_ms"),
        memory_peak=message.get("memory_peak"),
        retry=message.get("retry", True),
        undone=message.get("undone"),
        tail=message.get("tail", ""),
        resume=_decode_resume_point(message.get("resume")),
    )


def _decode_resume_point(point: Message | None) -> ResumePoint | None:
    if point is None:
        return None
    return ResumePoint(point["step"], tuple(point["outputs"].items()), point["digest"])


def decode_records(message: Message) -> list[Message]:
    """The log lines, timings, steps, queues and stored keys in a `records` message."""
    return [record for record in message["items"] if record["op"] in _RECORD_OPS]
