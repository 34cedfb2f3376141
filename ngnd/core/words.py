"""Times, counts, schedules and outcomes, as a person would say them."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any

from ngnd.core.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_duration

Row = Mapping[str, Any]  # of the history

STOPPING = "stopping: "  # how the `detail` of a running run begins once it has been killed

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


def short_duration(ms: float) -> str:
    """A length of time, to two units at most: 85ms, 1.2s, 4m12s."""
    if ms < SECOND_MS:
        return f"{max(ms, 0):.0f}ms"
    if ms < 10 * SECOND_MS:
        return f"{ms / SECOND_MS:.1f}s"
    if ms < HOUR_MS:
        step = SECOND_MS
    elif ms < DAY_MS:
        step = MINUTE_MS
    else:
        step = HOUR_MS
    return format_duration(int(ms - ms % step))


def rough_duration(ms: int) -> str:
    """A length of time in one unit: 40s, 90m, 36h, 12d."""
    for unit, letter in ((DAY_MS, "d"), (HOUR_MS, "h"), (MINUTE_MS, "m")):
        if ms >= 2 * unit:
            return f"{ms // unit}{letter}"
    return f"{max(ms, 0) // SECOND_MS}s"


def relative(at: int | None, now: int) -> str:
    """A time as seen from now: in 5m, 2h ago."""
    if at is None:
        return "-"
    if abs(at - now) < SECOND_MS:
        return "now"
    return f"in {rough_duration(at - now)}" if at > now else f"{rough_duration(now - at)} ago"


def schedule(label: str, timezone: str) -> str:
    """A trigger's stored label in words."""
    # Imported here, since most commands print no schedule and should start without the triggers.
    from ngnd.core.triggers.registry import trigger_from_label

    trigger = trigger_from_label(label, timezone)
    if trigger is None:
        return label
    return for_reader(
        f"{trigger.describe()} ({trigger.zone})" if trigger.zone else trigger.describe()
    )


def task_schedule(task: Row) -> str:
    """When a row of `tasks` fires. A history that release 0.1 wrote last has only the label."""
    stored = task["schedule_words"]
    return for_reader(stored) if stored else schedule(task["schedule"], task["timezone"])


def for_reader(schedule_words: str) -> str:
    """A schedule's words, less the name of UTC if that is the reader's zone all year."""
    reader_is_in_utc = time.timezone == 0 and time.altzone == 0
    return schedule_words.removesuffix(" (UTC)") if reader_is_in_utc else schedule_words


def run_duration(run: Row, now: int) -> str:
    """How long a run took, or has taken so far."""
    if run["started_at"] is None or run["status"] == "skipped":
        return "-"
    return short_duration((run["ended_at"] or now) - run["started_at"])


def run_explanation(run: Row) -> str:
    """Why a run failed, was skipped or is waiting or stopping. Empty for any other."""
    detail = run["detail"] or ""
    if run["status"] == "skipped":
        fires = f" ({run['fires']:,} fires)" if run.get("fires", 1) > 1 else ""
        return skip_explanation(f"{run['skip_reason'] or ''}{fires}", detail)
    if run["status"] != "failure":
        return detail
    if run["reason"] == "exit" and not detail:
        return f"signal {run['signal']}" if run["signal"] else f"exit code {run['exit_code']}"
    if run["reason"] == "timeout":  # release 0.1 wrote words that read as if the job were alive
        detail = detail.replace("still running after", "timed out after", 1)
    return detail or _REASONS.get(run["reason"]) or run["reason"] or ""


def skip_explanation(reason: str | None, detail: str | None) -> str:
    continues_reason = detail and detail.startswith("by ")  # lock "db" is held by backup
    return (" " if continues_reason else ": ").join(filter(None, [reason, detail]))


def failure_cause(reason: str | None, why: str) -> str:
    """A failure's reason before its detail, unless the detail starts with it: exit code 1."""
    is_said = why.startswith(f"{reason} ") or (reason == "timeout" and why.startswith("timed out"))
    return why if is_said else f"{reason}: {why}"


def is_stopping(run: Row) -> bool:
    return bool(run["status"] == "running" and (run["detail"] or "").startswith(STOPPING))


def run_status(run: Row) -> str:
    """The status, and for a failure its reason: failure (oom)."""
    return f"{run['status']} ({run['reason']})" if run["reason"] else str(run["status"])


def definition_location(task: Row) -> str:
    """Where a task is defined."""
    return f"{task['file']}:{task['line']}" if task["line"] else task["file"] or ""


def field_value(value: object) -> str:
    """A field's value as it could be written in YAML, less the quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {field_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(field_value, value))}]"
    return value if isinstance(value, str) and value else json.dumps(value)
