"""Template filters. Times are in this machine's zone, as journalctl shows them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from ngnd.api.history import Row
from ngnd.core import words
from ngnd.core.health import describe_acknowledgement, describe_fault
from ngnd.core.units import format_size
from ngnd.system.local_time import format_local_time

NO_VALUE = "\N{EN DASH}"
EXCERPT_CHARS = 600  # of a log row in a list
EXCERPT_LINES = 4

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def clock(at: int | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return NO_VALUE if at is None else format_local_time(at, form)


def duration(ms: float | None) -> str:
    return NO_VALUE if ms is None else words.short_duration(ms)


def size(amount: float | None) -> str:
    return NO_VALUE if amount is None else format_size(int(amount))


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%" if whole else NO_VALUE


def strip_colours(output: str) -> str:
    """Output without a terminal's colour codes, which a browser would show as text."""
    return _COLOURS.sub("", output)


def excerpt(output: str, text: str) -> Markup:
    """The part of some output that holds `text`, marked; without one, its start."""
    output = strip_colours(output)
    found = text and re.search(re.escape(text), output, re.IGNORECASE)
    match_start, match_end = found.span() if found else (0, 0)
    start = max(output.rfind("\n", 0, match_start) + 1, match_start - EXCERPT_CHARS // 3)
    lines = output[start : start + EXCERPT_CHARS].split("\n")[:EXCERPT_LINES]
    end = max(match_end, start + len("\n".join(lines)))
    before = ("…" if start else "") + output[start:match_start]
    after = output[match_end:end] + ("…" if end < len(output) else "")
    mark = Markup("<mark>%s</mark>") % output[match_start:match_end] if found else Markup()
    return before + mark + after


def last_line(output: str) -> str:
    return strip_colours(output).strip().rpartition("\n")[2]


def notes(run: Row) -> str:
    """What is worth saying about a run in a list."""
    attempt = f"attempt {run['attempt']}" if run["attempt"] > 1 else ""
    trigger = "" if run["trigger"] == "schedule" else run["trigger"]
    return " · ".join(filter(None, (trigger, attempt, words.run_explanation(run)[:300])))


def next_fire(task: Row, pause: Row | None) -> int | None:
    """The task's next fire, unless a pause will skip it."""
    at: int | None = task["next_at"] if task["defined"] and task["enabled"] else None
    if at and pause and (pause["until"] is None or pause["until"] > at):
        return None
    return at


def cell(value: object) -> str:
    if value is None:
        return "NULL"
    return f"x'{value.hex()}'" if isinstance(value, bytes) else str(value)


FILTERS: dict[str, Callable[..., Any]] = {
    "cell": cell,
    "clock": clock,
    "duration": duration,
    "excerpt": excerpt,
    "describe_acknowledgement": describe_acknowledgement,
    "describe_fault": describe_fault,
    "last_line": last_line,
    "next_fire": next_fire,
    "notes": notes,
    "strip_colours": strip_colours,
    "percent": percent,
    "size": size,
    "counted": words.count,
    "grouped": "{:,}".format,
    "definition_location": words.definition_location,
    "relative": words.relative,
    "schedule": words.task_schedule,
    "field_value": words.field_value,
    "run_duration": words.run_duration,
    "run_status": words.run_status,
    "run_explanation": words.run_explanation,
}
