"""Finding and counting the lines of output that hold a text, newest first."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ngnd.api.history import MAX_ID, History, Row
from ngnd.api.log_rows import in_current_form
from ngnd.api.run_search import MAX_COUNT, MAX_MERGED_KEYS, Count
from ngnd.api.search import QUICK_SEARCH, ResultPage, SearchBudget, take_page

_PROBE_ROWS = 20  # so that one row that was stored late does not mislead the binary search
_NEARBY_RUNS = 200  # of those scheduled before a time, how many may be running at it
_NEARBY_RUNS_OF_TASK = 20

# A cursor's `seq` has a row's own in its upper bits, and the index of a line in that row below.
_LINE_BITS = 16
_LAST_LINE = (1 << _LINE_BITS) - 1


class LogFilter(NamedTuple):
    """Which lines are wanted: those written from `since` on, and before `until`."""

    keys: Sequence[str] | None = None  # None for all tasks
    status: str | None = None
    stream: str | None = None
    since: int | None = None
    until: int | None = None
    text: str = ""


def find_lines(
    history: History,
    wanted: LogFilter,
    before: int = MAX_ID,
    seq: int = MAX_ID,
    size: int = 50,
    budget: SearchBudget = QUICK_SEARCH,
) -> ResultPage:
    """A page of lines. Each is its row of `logs` with that `value`, its `task`, and these:

    `line`, its index in the row; and `cursor` and `cursor_seq`, which are the `before` and `seq`
    that continue after it.
    """
    lines = _lines(history, wanted, before, seq)
    return take_page(lines, size, lambda line: line["value"] is not None, budget)


def count_lines(history: History, wanted: LogFilter, budget: SearchBudget = QUICK_SEARCH) -> Count:
    page = find_lines(history, wanted, size=MAX_COUNT, budget=budget)
    return Count(len(page.rows), is_exact=page.last is None)


def _lines(history: History, wanted: LogFilter, before: int, seq: int) -> Iterator[Row]:
    """The lines that match. A row with none gives one with no value, to count against a budget."""
    row_seq, line_limit = divmod(seq, 1 << _LINE_BITS)
    keys = None if wanted.keys is None else set(wanted.keys)
    rows: Iterator[Row]
    if keys is not None and len(keys) <= MAX_MERGED_KEYS:
        streams = [_rows_of_task(history, key, wanted, before, row_seq) for key in keys]
        rows = iter(heapq.merge(*streams, key=lambda row: -row["cursor"]))
    else:
        rows = _rows_of_all_tasks(history, wanted, before)
    needle = wanted.text.casefold()
    for row in rows:
        found = []
        if _passes(row, wanted) and (keys is None or row["task"] in keys):
            row = in_current_form(row)
            found = _matching_lines(history, row, needle)
        is_resumed = (row["cursor"], row["seq"]) == (before, row_seq)
        position = (row["seq"] or 0) << _LINE_BITS
        for index, text in reversed(found):
            if not is_resumed or index < line_limit:
                place = {"line": index, "cursor_seq": position + min(index, _LAST_LINE)}
                yield row | place | {"value": text, "styled": None}
        if not found:
            yield row | {"value": None, "cursor_seq": position}


def _passes(row: Row, wanted: LogFilter) -> bool:
    return (
        row["value"] is not None
        and wanted.status in (None, row["status"])
        and wanted.stream in (None, row["stream"])
        and (wanted.since is None or row["at"] >= wanted.since)
        and (wanted.until is None or row["at"] < wanted.until)
    )


def _matching_lines(history: History, row: Row, needle: str) -> list[tuple[int, str]]:
    text = row["value"]
    if row["continued"] and needle:
        text += _start_of_next_piece(history, row)[: len(needle) - 1]
    if needle not in text.casefold():
        return []
    return [pair for pair in enumerate(text.split("\n")) if needle in pair[1].casefold()]


def _start_of_next_piece(history: History, row: Row) -> str:
    sql = """SELECT * FROM logs WHERE task_run_id = :task_run_id AND seq > :seq
        AND (stream = :stream OR left_out) ORDER BY seq LIMIT 1"""
    piece = history.select_one(sql, row)
    if piece is None or piece["left_out"]:
        return ""
    text: str = in_current_form(piece)["value"]
    return text.partition("\n")[0]


def _rows_of_task(
    history: History, task: str, wanted: LogFilter, before: int, seq: int
) -> Iterator[Row]:
    """By run. A run without output gives a row of nulls."""
    span = history.run_span(wanted.since, wanted.until)
    first_id = span.first_id
    if wanted.since is not None:
        for status in ("running", "success", "failure"):
            earlier = history.runs(
                task=task,
                status=status,
                before=span.first_id,
                limit=_NEARBY_RUNS_OF_TASK,
                columns="id, ended_at",
            )
            open_ids = [run["id"] for run in earlier if (run["ended_at"] or MAX_ID) >= wanted.since]
            first_id = min([first_id, *open_ids])
    sql = """SELECT logs.*, run.id AS cursor, task, ifnull(created_at, scheduled_for) AS at
        FROM task_runs AS run INDEXED BY runs_by_task
        LEFT JOIN logs ON task_run_id = run.id
            AND seq <= CASE run.id WHEN :before THEN :seq ELSE :any END
        WHERE task = :task AND run.id BETWEEN :first AND :last
        ORDER BY run.id DESC, logs.seq DESC"""
    ids = {"first": first_id, "last": min(before, span.last_id), "before": before}
    return history.stream(sql, ids | {"task": task, "seq": seq, "any": MAX_ID})


def _rows_of_all_tasks(history: History, wanted: LogFilter, before: int) -> Iterator[Row]:
    """In the order in which they were stored."""
    first_id, last_id = 0, before
    if wanted.since is not None:
        stored_late = _nearest_ids(history, wanted.since, "created_at >= :at ORDER BY seq")
        first_id = min([_first_id_stored_since(history, wanted.since), *stored_late])
    if wanted.until is not None:
        stored_late = _nearest_ids(history, wanted.until, "created_at < :at ORDER BY seq DESC")
        last_id = min(before, max([_first_id_stored_since(history, wanted.until), *stored_late]))
    sql = """SELECT logs.*, logs.id AS cursor, created_at AS at, task FROM logs
        LEFT JOIN task_runs ON task_runs.id = task_run_id
        WHERE logs.id BETWEEN ? AND ? ORDER BY logs.id DESC"""
    return history.stream(sql, [first_id, last_id])


def _first_id_stored_since(history: History, at: int) -> int:
    """By binary search: `logs` has no index of times, which every line would have to pay for."""
    probe = """SELECT max(created_at) FROM (
        SELECT created_at FROM logs WHERE id <= ? ORDER BY id DESC LIMIT ?)"""
    newest = history.select_one("SELECT id FROM logs ORDER BY id DESC LIMIT 1")
    low, high = 0, newest["id"] + 1 if newest else 0
    while low < high:
        middle = (low + high) // 2
        if (history.db.execute(probe, [middle, _PROBE_ROWS]).fetchone()[0] or 0) >= at:
            high = middle
        else:
            low = middle + 1
    return low


def _nearest_ids(history: History, at: int, side: str) -> list[int]:
    """The row on one side of a time, for each of the runs just before it.

    What they wrote while no scheduler ran was stored later, one run after another.
    """
    sql = f"""SELECT (SELECT id FROM logs WHERE task_run_id = run.id AND {side} LIMIT 1) FROM (
        SELECT id FROM task_runs WHERE scheduled_for < :at ORDER BY scheduled_for DESC LIMIT :runs
    ) AS run"""
    rows = history.db.execute(sql, {"at": at, "runs": _NEARBY_RUNS})
    return [row_id for (row_id,) in rows if row_id is not None]
