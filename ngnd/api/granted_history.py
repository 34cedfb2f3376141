"""The history as one delegate may see it.

A temporary view hides each table, so no query can reach another task's rows. A table that
`_views` does not list appears to be empty.
"""

from __future__ import annotations

import functools
import heapq
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ngnd.api.delegate_texts import DelegateTexts, shown_definition, shown_problem
from ngnd.api.history import History, Row, RunSpan
from ngnd.api.older_history import ConnectionWithoutHints
from ngnd.core.problem import RefusedError
from ngnd.system.sqlite import open_readonly

# With more tasks than this, reading all tasks' runs is quicker than merging those of each.
_MAX_MERGED_TASKS = 2000


class _View(NamedTuple):
    """What a delegate sees of one table, which its SQL calls `t`."""

    condition: str
    replaced_columns: Mapping[str, str] = {}
    tables: str = "main.{table} AS t"


class GrantedHistory(History):
    """Has only the tasks that some principals may view, and no mention of any other.

    `own_folders` are the sources that belong to the delegate, who is shown all their mistakes.
    """

    def __init__(
        self, path: str, principals: Collection[str], own_folders: Collection[str] = ()
    ) -> None:
        super().__init__(open_readonly(path, factory=ConnectionWithoutHints))
        # SQLite takes no index hint for a view, so ids are found here and their rows read there.
        self._whole = History(open_readonly(path))
        texts = DelegateTexts(self._is_visible, self._problems_of)
        self._own_folders = tuple(f"{folder}/" for folder in own_folders)
        db = self.db
        db.execute("PRAGMA temp_store = MEMORY")
        db.create_function("shown_explanation", 1, texts.explanation)
        db.create_function("shown_detail", 2, texts.detail)
        db.create_function("shown_schedule", 1, texts.schedule)
        db.create_function("shown_faults", 3, texts.faults)
        db.create_function("shown_definition", 1, shown_definition)
        db.create_function("shown_problem", 2, shown_problem)
        db.create_function("is_in_own_folder", 1, self._is_in_own_folder)
        _create_views(db, principals)

    def close(self) -> None:
        self._whole.close()
        super().close()

    def check_columns(self, columns: Sequence[str]) -> None:
        if not all(column == "*" or str(column).isidentifier() for column in columns):
            raise RefusedError("only root and the group adm may read that")

    def connections(self) -> tuple[sqlite3.Connection, ...]:
        return self.db, self._whole.db

    def run_span(self, since: int | None, until: int | None) -> RunSpan:
        return self._whole.run_span(since, until)

    def stream_runs(
        self,
        span: RunSpan,
        *,
        task: str | None,
        status: str | None,
        before: int | None,
        columns: str,
        limit: int = -1,
    ) -> Iterator[Row]:
        self.check_columns([columns])
        sql = "SELECT key FROM _granted LIMIT ?"
        if task is None:
            keys = [key for (key,) in self.db.execute(sql, [_MAX_MERGED_TASKS + 1])]
        else:
            keys = [task] if self._is_visible(task) else []
        find = functools.partial(self._whole.stream_runs, span, status=status, before=before)
        tasks: list[str | None] = [*keys] if len(keys) <= _MAX_MERGED_TASKS else [None]
        streams = [find(task=each, columns="id") for each in tasks]
        for found in heapq.merge(*streams, key=lambda row: -row["id"]):
            if limit == 0:
                return
            sql = f"SELECT {columns} FROM task_runs WHERE id = ?"
            if row := self.select_one(sql, [found["id"]]):
                limit -= 1
                yield row

    def _is_visible(self, key: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM _granted WHERE key = ?", [key]).fetchall())

    def _is_in_own_folder(self, file: str) -> bool:
        return f"{file}/".startswith(self._own_folders)

    def _problems_of(self, key: str, file: str) -> list[Row]:
        sql = "SELECT * FROM problems WHERE key = ? OR (key IS NULL AND file = ?)"
        return self.select(sql, [key, file])


def _create_views(db: sqlite3.Connection, principals: Collection[str]) -> None:
    is_granted = " OR ".join(f"instr(viewers, ' {each} ')" for each in principals)
    db.execute(f"""CREATE TEMP VIEW _granted AS
        SELECT task AS key, last_hidden_run, last_hidden_version, file, version_id
        FROM main._grants CROSS JOIN main.tasks ON tasks.key = task
        WHERE ({is_granted}) AND defined""")
    views = _views()
    tables = "SELECT name FROM main.sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite*'"
    for (table,) in db.execute(tables).fetchall():
        view = views.get(table, _View("false"))
        names = db.execute("SELECT name FROM pragma_table_info(?, 'main')", [table]).fetchall()
        columns = ", ".join(
            f"{view.replaced_columns.get(name, f't.{name}')} AS {name}"
            for (name,) in names
            if not name.startswith("_")
        )
        source = view.tables.format(table=table)
        db.execute(
            f"CREATE TEMP VIEW {table} AS SELECT {columns} FROM {source} WHERE {view.condition}"
        )


def _run_is_visible(run_id: str) -> str:
    return f"""EXISTS (SELECT 1 FROM main.task_runs AS r CROSS JOIN _granted AS g ON g.key = r.task
        WHERE r.id = {run_id} AND r.id > g.last_hidden_run)"""


def _views() -> dict[str, _View]:
    of_visible_run = _View(_run_is_visible("t.task_run_id"))
    return {
        "tasks": _tasks_view(),
        "task_runs": _runs_view(),
        "logs": of_visible_run,
        "steps": of_visible_run,
        "timings": of_visible_run,
        "run_followers": _View(
            f"{_run_is_visible('t.task_run_id')} AND {_run_is_visible('t.upstream_run_id')}"
        ),
        "task_versions": _View(
            """EXISTS (SELECT 1 FROM _granted AS g WHERE g.key = t.task
                AND (t.id > g.last_hidden_version OR t.id = g.version_id))""",
            {"definition": "shown_definition(t.definition)", "code": "NULL", "digest": "''"},
        ),
        "pauses": _View("t.task = '*' OR EXISTS (SELECT 1 FROM _granted WHERE key = t.task)"),
        "problems": _problems_view(),
        "daemon": _View("true"),
    }


def _tasks_view() -> _View:
    is_follower = "t.schedule GLOB 'after *'"
    columns = {
        "key": "g.key",
        "schedule": f"iif({is_follower}, shown_schedule(t.schedule), t.schedule)",
        "schedule_words": f"iif({is_follower}, shown_schedule(t.schedule), t.schedule_words)",
        "faults": "iif(t.faults IS NULL, NULL, shown_faults(t.faults, t.key, t.file))",
    }
    for name in ("last_run_id", "last_status", "last_ended_at", "last_duration_ms"):
        columns[name] = f"iif(t.last_run_id > g.last_hidden_run, t.{name}, NULL)"
    for name in ("successes", "failures", "skips"):  # they include the last owner's runs
        columns[name] = f"iif(g.last_hidden_run = 0, t.{name}, NULL)"
    return _View("t.key = g.key", columns, "_granted AS g CROSS JOIN main.tasks AS t")


def _runs_view() -> _View:
    upstream = f"""nullif((SELECT json_group_array(value) FROM json_each(t.upstream_runs)
        WHERE {_run_is_visible("value")}), '[]')"""
    # Once a run has started, these texts are about its own job.
    columns = {
        "skip_reason": "iif(t.started_at, t.skip_reason, shown_explanation(t.skip_reason))",
        "detail": "iif(t.started_at, t.detail, shown_detail(t.skip_reason, t.detail))",
        "upstream_runs": f"iif(t.upstream_runs IS NULL, NULL, {upstream})",
    }
    condition = "EXISTS (SELECT 1 FROM _granted WHERE key = t.task AND t.id > last_hidden_run)"
    return _View(condition, columns)


def _problems_view() -> _View:
    """A mistake with no key may be in any task of its file, and may quote that task."""
    is_own = """(is_in_own_folder(t.file)
        OR EXISTS (SELECT 1 FROM _granted AS g WHERE g.key = t.key AND g.file = t.file))"""
    shares_file = "t.key IS NULL AND t.file IN (SELECT file FROM _granted)"
    columns = {
        "field": f"iif({is_own}, t.field, NULL)",
        "message": f"iif({is_own}, shown_problem(t.field, t.message), 'has a mistake; ask root')",
    }
    return _View(f"{is_own} OR ({shares_file})", columns)
