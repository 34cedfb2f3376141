"""Finding and counting runs by part of a key, status, a range of time and text."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ngnd.api.history import MAX_ID, History, Row
from ngnd.api.search import QUICK_SEARCH, RUN_SUMMARY_COLUMNS, ResultPage, SearchBudget, take_page

MAX_COUNT = 1000
# With more keys than this, reading all tasks' rows is quicker than merging those of each.
MAX_MERGED_KEYS = 50

_SEARCHED_COLUMNS = ("task", "reason", "detail", "skip_reason", "trigger", "result")
_SEARCHED_TEXT = " || char(10) || ".join(f"ifnull({name}, '')" for name in _SEARCHED_COLUMNS)


class RunFilter(NamedTuple):
    """Which runs are wanted: those scheduled from `since` on, and before `until`."""

    keys: Sequence[str] | None = None  # None for all tasks
    status: str | None = None
    since: int | None = None
    until: int | None = None
    text: str = ""


class Count(NamedTuple):
    """How many things match."""

    number: int
    is_exact: bool  # if not, there may be more


def matching_keys(history: History, text: str) -> list[str] | None:
    """The key that `text` is, or else all that contain it in any letter case. None for no text."""
    if not (text := text.strip()):
        return None
    if history.task(text):
        return [text]
    needle = text.casefold()
    keys = history.db.execute("SELECT key FROM tasks ORDER BY key")
    return [key for (key,) in keys if needle in key.casefold()]


def find_runs(
    history: History,
    wanted: RunFilter,
    before: int = MAX_ID,
    size: int = 50,
    budget: SearchBudget = QUICK_SEARCH,
) -> ResultPage:
    """A page of runs, newest first. Each has the `before` that continues after it as `cursor`."""
    columns = f"{RUN_SUMMARY_COLUMNS}, id AS cursor, scheduled_for AS at"
    return _page(history, wanted, before, size, budget, columns)


def count_runs(history: History, wanted: RunFilter, budget: SearchBudget = QUICK_SEARCH) -> Count:
    """It stops at `MAX_COUNT`, so that its cost does not grow with the history."""
    if wanted.text or len(wanted.keys or ()) > MAX_MERGED_KEYS:
        page = _page(history, wanted, MAX_ID, MAX_COUNT, budget, "id, task")
        return Count(len(page.rows), is_exact=page.last is None)
    span = history.run_span(wanted.since, wanted.until)
    number = 0
    for task in [None] if wanted.keys is None else wanted.keys:
        limit = MAX_COUNT + 1 - number
        number += history.count_runs(span, task=task, status=wanted.status, limit=limit)
    return Count(min(number, MAX_COUNT), is_exact=number <= MAX_COUNT)


def _page(
    history: History, wanted: RunFilter, before: int, size: int, budget: SearchBudget, columns: str
) -> ResultPage:
    needle = wanted.text.casefold()
    keys = None if wanted.keys is None else set(wanted.keys)

    def matches(row: Row) -> bool:
        is_of_task = keys is None or row["task"] in keys
        return is_of_task and (not needle or needle in row["text"].casefold())

    if needle:
        columns += f", {_SEARCHED_TEXT} AS text"
    return take_page(_candidates(history, wanted, before, columns), size, matches, budget)


def _candidates(history: History, wanted: RunFilter, before: int, columns: str) -> Iterator[Row]:
    tasks: Sequence[str | None] = [None]
    if wanted.keys is not None and len(wanted.keys) <= MAX_MERGED_KEYS:
        tasks = wanted.keys
    span = history.run_span(wanted.since, wanted.until)
    streams = [
        history.stream_runs(span, task=task, status=wanted.status, before=before, columns=columns)
        for task in tasks
    ]
    return iter(heapq.merge(*streams, key=lambda row: -row["id"]))
