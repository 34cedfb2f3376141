"""Template filters. Times are in this machine's zone, as journalctl shows them."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from ngnd.core import words
from ngnd.core.units import format_size
from ngnd.store.queries import Row

NOTHING = "\N{EN DASH}"
EXCERPT = 600  # characters of a log row in a list

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def clock(at: int | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return NOTHING if at is None else time.strftime(form, time.localtime(at // 1000))


def duration(ms: float | None) -> str:
    return NOTHING if ms is None else words.span(ms)


def size(amount: float | None) -> str:
    return NOTHING if amount is None else format_size(int(amount))


def share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%" if whole else NOTHING


def plain(output: str) -> str:
    """Output less a terminal's colour codes, which a browser would show as litter."""
    return _COLOURS.sub("", output)


def excerpt(output: str, text: str) -> Markup:
    """The part of some output that holds `text`, marked; without one, its start."""
    output = plain(output)
    found = text and re.search(re.escape(text), output, re.IGNORECASE)
    at, to = found.span() if found else (0, 0)
    start = max(output.rfind("\n", 0, at) + 1, at - EXCERPT // 3)
    end = max(to, start + len("\n".join(output[start : start + EXCERPT].split("\n")[:4])))
    before = ("…" if start else "") + output[start:at]
    after = output[to:end] + ("…" if end < len(output) else "")
    mark = Markup("<mark>%s</mark>") % output[at:to] if found else Markup()
    return before + mark + after


def last_line(output: str) -> str:
    return plain(output).strip().rpartition("\n")[2]


def notes(run: Row) -> str:
    """What is worth saying about a run in a list."""
    attempt = f"attempt {run['attempt']}" if run["attempt"] > 1 else ""
    trigger = "" if run["trigger"] == "schedule" else run["trigger"]
    return " · ".join(filter(None, (trigger, attempt, words.why(run)[:300])))


def next_fire(task: Row, pause: Row | None) -> int | None:
    """The task's next fire, unless it will be passed over."""
    at: int | None = task["next_at"] if task["defined"] and task["enabled"] else None
    return None if at and pause and (pause["until"] is None or pause["until"] > at) else at


def cell(value: object) -> str:
    if value is None:
        return "NULL"
    return f"x'{value.hex()}'" if isinstance(value, bytes) else str(value)


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(clock, duration, size, share, plain, excerpt, last_line, notes, next_fire, cell),
        *(
            words.relative,
            words.schedule,
            words.took,
            words.why,
            words.verdict,
            words.place,
            words.spell,
        ),
    )
} | {"counted": words.count, "grouped": "{:,}".format}
