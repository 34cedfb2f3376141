"""Times, counts, schedules and outcomes, as a person would say them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ngnd.core.units import format_duration

Row = Mapping[str, Any]  # of the history

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000

_REASONS = {
    "status": "the server refused",
    "throw": "raised an exception",
    "timeout": "timed out",
    "oom": "out of memory",
    "spawn": "could not start",
    "lost": "its outcome was lost",
}


def count(number: int, noun: str) -> str:
    """A number with its noun: 1 run, 2 runs."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(ms: float) -> str:
    """A length of time, to two units at most: 85ms, 1.2s, 4m12s."""
    if ms < SECOND:
        return f"{max(ms, 0):.0f}ms"
    if ms < 10 * SECOND:
        return f"{ms / SECOND:.1f}s"
    if ms < HOUR:
        step = SECOND
    elif ms < DAY:
        step = MINUTE
    else:
        step = HOUR
    return format_duration(int(ms - ms % step))


def roughly(ms: int) -> str:
    """A length of time in one unit: 40s, 90m, 36h, 12d."""
    for unit, letter in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m")):
        if ms >= 2 * unit:
            return f"{ms // unit}{letter}"
    return f"{max(ms, 0) // SECOND}s"


def relative(at: int | None, now: int) -> str:
    """A time as seen from now: in 5m, 2h ago."""
    if at is None:
        return "-"
    if abs(at - now) < SECOND:
        return "now"
    return f"in {roughly(at - now)}" if at > now else f"{roughly(now - at)} ago"


def schedule(label: str, timezone: str) -> str:
    """A trigger's stored label in words."""
    # Imported here, since most commands print no schedule and should start without the triggers.
    from ngnd.core.triggers.registry import trigger_from_label

    trigger = trigger_from_label(label, timezone)
    return trigger.describe() if trigger else label


def took(run: Row, now: int) -> str:
    """How long a run took, or has taken so far."""
    if run["started_at"] is None or run["status"] == "skipped":
        return "-"
    return span((run["ended_at"] or now) - run["started_at"])


def why(run: Row) -> str:
    """Why a run failed, was skipped or is waiting. Empty for any other."""
    detail = run["detail"] or ""
    if run["status"] == "skipped":
        fires = f" ({run['fires']:,} fires)" if run.get("fires", 1) > 1 else ""
        return ": ".join(filter(None, [f"{run['skip_reason'] or ''}{fires}", detail]))
    if run["status"] != "failure":
        return detail
    if run["reason"] == "exit" and not detail:
        return f"signal {run['signal']}" if run["signal"] else f"exit code {run['exit_code']}"
    return detail or _REASONS.get(run["reason"]) or run["reason"] or ""


def cause(reason: str | None, why: str) -> str:
    """A failure's reason before its detail, unless the detail starts with it: exit code 1."""
    return why if why.startswith(f"{reason} ") else f"{reason}: {why}"


def verdict(run: Row) -> str:
    """The status, and for a failure its reason: failure (oom)."""
    return f"{run['status']} ({run['reason']})" if run["reason"] else str(run["status"])


def place(task: Row) -> str:
    """Where a task is defined."""
    return f"{task['file']}:{task['line']}" if task["line"] else task["file"] or ""


def spell(value: object) -> str:
    """A field's value as it could be written in YAML, less the quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {spell(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    return value if isinstance(value, str) and value else json.dumps(value)
