"""A run's output as a whole: its text, its last lines, and how much of it is missing."""

from __future__ import annotations

from collections.abc import Iterator

from ngnd.api.history import History, Row
from ngnd.api.log_rows import in_current_form, whole_lines
from ngnd.core.words import run_explanation

_QUOTED_LINES = 2  # pg_dump, rsync and sudo give the cause in the last line but one
_EXAMINED_LINES = 5
_TEXT_PAGE_ROWS = 100


def whole_text(history: History, run_id: int) -> Iterator[str]:
    """All that was kept, as plain text."""
    for row in whole_lines(history.iter_logs(run_id, page_rows=_TEXT_PAGE_ROWS)):
        yield row["value"] + "\n"


def left_out_bytes(history: History, run_id: int) -> int:
    """How much of the output was over `limits.output`."""
    rows = history.stream("SELECT * FROM logs WHERE task_run_id = ? AND stream = 'ngn'", [run_id])
    return sum(in_current_form(row)["left_out"] or 0 for row in rows)


def last_lines(history: History, run: Row) -> list[str]:
    """What to quote beside a failure's explanation: nothing, if that already has the last line."""
    if "output" in run:  # it is from a fleet's coordinator
        text = run["output"] or ""
    else:
        rows = whole_lines(history.log_tail(run["id"], _EXAMINED_LINES))
        text = "\n".join(row["value"] for row in rows if row["stream"] != "ngn")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    why = run_explanation(run).partition("\n")[0]
    if not lines or lines[-1] in why or lines[-1].endswith(why):
        return []
    return lines[-_QUOTED_LINES:]
