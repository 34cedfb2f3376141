"""Template filters. Times are in this machine's zone, as journalctl shows them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from ngnd.api.history import OPEN_STATUSES, Row
from ngnd.core import words
from ngnd.core.audit import describe_actor
from ngnd.core.cron.zones import load_zone
from ngnd.core.dates import as_datetime
from ngnd.core.health import describe_acknowledgement, describe_fault
from ngnd.core.units import format_size
from ngnd.dashboard.output import find_text
from ngnd.system.local_time import format_local_time

NO_VALUE = "\N{EN DASH}"
EXCERPT_CHARS = 600  # of a line of output in a list
SHORT_KEY_CHARS = 30
MAX_EXPLANATION_CHARS = 300  # in a list


def clock(at: int | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return NO_VALUE if at is None else format_local_time(at, form)


def in_task_zone(at: int | None, task: Row | None) -> str:
    """The time of day on the task's clock, if that differs from the reader's: 03:30 Europe/Oslo."""
    if at is None or not task:
        return ""
    with contextlib.suppress(KeyError, ValueError):  # a zone that this host lacks
        there = as_datetime(at, load_zone(task["timezone"]))
        if there.strftime("%z") != clock(at, "%z"):
            day = "" if there.strftime("%d") == clock(at, "%d") else f"{there:%b %d} "
            return f"{day}{there:%H:%M} {task['timezone']}"
    return ""


def duration(ms: float | None) -> str:
    return NO_VALUE if ms is None else words.short_duration(ms)


def run_duration(run: Row, now: int) -> str:
    return words.run_duration(run, now).replace("-", NO_VALUE)


def short_key(key: str, max_chars: int = SHORT_KEY_CHARS) -> str:
    """A long key loses its middle, since related keys differ at the start or, mostly, the end."""
    if len(key) <= max_chars:
        return key
    head_chars = max_chars // 3
    tail_chars = max_chars - head_chars - 1
    return f"{key[:head_chars]}…{key[-tail_chars:]}"


def wrappable_key(key: str) -> Markup:
    """Lets a long key wrap after a slash. Browsers would otherwise cut it within a word."""
    separator = Markup("/<wbr>") if len(key) > SHORT_KEY_CHARS else Markup("/")
    return separator.join(key.split("/"))


def size(amount: float | None) -> str:
    return NO_VALUE if amount is None else format_size(int(amount))


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%" if whole else NO_VALUE


def excerpt(line: str, text: str) -> Markup:
    """The part of a line that holds `text`, marked; without one, its start."""
    match_start, match_end = next(find_text(line, text), (0, 0))
    start = max(0, match_start - EXCERPT_CHARS // 3)
    end = max(match_end, start + EXCERPT_CHARS)
    before = ("…" if start else "") + line[start:match_start]
    after = line[match_end:end] + ("…" if end < len(line) else "")
    mark = Markup("<mark>%s</mark>") % line[match_start:match_end] if match_end else Markup()
    return before + mark + after


def is_open(run: Row) -> bool:
    return run["status"] in OPEN_STATUSES


def state_word(run: Row) -> str:
    return "stopping" if words.is_stopping(run) else str(run["status"])


def parameters(run: Row) -> str:
    return "\n".join(f"{name}={value}" for name, value in json.loads(run["params"] or "{}").items())


def actor(event: Row) -> str:
    return describe_actor(event["account"], event["login"], event["via"])


def notes(run: Row) -> str:
    """What is worth saying about a run in a list."""
    attempt = f"attempt {run['attempt']}" if run["attempt"] > 1 else ""
    trigger = "" if run["trigger"] == "schedule" else run["trigger"]
    explanation = words.run_explanation(run)[:MAX_EXPLANATION_CHARS]
    return " · ".join(filter(None, (trigger, attempt, explanation)))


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
    "actor": actor,
    "cell": cell,
    "clock": clock,
    "duration": duration,
    "excerpt": excerpt,
    "describe_acknowledgement": describe_acknowledgement,
    "describe_fault": describe_fault,
    "in_task_zone": in_task_zone,
    "next_fire": next_fire,
    "notes": notes,
    "parameters": parameters,
    "state_word": state_word,
    "percent": percent,
    "short_key": short_key,
    "size": size,
    "wrappable_key": wrappable_key,
    "counted": words.count,
    "grouped": "{:,}".format,
    "definition_location": words.definition_location,
    "relative": words.relative,
    "schedule": words.task_schedule,
    "field_value": words.field_value,
    "run_duration": run_duration,
    "run_status": words.run_status,
    "run_explanation": words.run_explanation,
}
