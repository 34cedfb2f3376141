"""The SQL console."""

from __future__ import annotations

import sqlite3
import time
from contextlib import closing

from flask import Blueprint, render_template, request

from ngnd.dashboard.site import visit
from ngnd.store import console, insights
from ngnd.store.queries import Row

pages = Blueprint("console", __name__)

ROWS = 1000
COLUMNS = 100  # with SIZE, this bounds the memory that one row can take
SIZE = 2 << 20
SECONDS = 5.0

EXAMPLES = {
    "Latest failures": """\
SELECT id, task, reason, detail, datetime(ended_at / 1000, 'unixepoch') AS ended_utc
FROM task_runs WHERE status = 'failure' ORDER BY id DESC LIMIT 20""",
    "Slowest of the last day": """\
SELECT task, count(*) AS runs, max(ended_at - started_at) AS longest_ms
FROM task_runs WHERE scheduled_for > (strftime('%s') - 86400) * 1000
GROUP BY task ORDER BY longest_ms DESC LIMIT 20""",
    "Why fires were skipped": """\
SELECT task, skip_reason, sum(fires) AS fires
FROM task_runs WHERE status = 'skipped' GROUP BY 1, 2 ORDER BY fires DESC LIMIT 20""",
}


@pages.get("/sql")
def page() -> str:
    sql = request.args.get("sql", "")
    return render_template(
        "sql.html",
        **(_answer(sql) if sql.strip() else {}),
        sql=sql,
        tables=insights.tables(visit().db),
        examples=EXAMPLES,
        limits=(ROWS, SIZE, SECONDS),
    )


def _answer(sql: str) -> Row:
    start = time.monotonic()
    with closing(visit().site.open()) as db:
        db.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, COLUMNS)
        try:
            result = console.query(db, sql, rows=ROWS, size=SIZE, seconds=SECONDS)
        except (sqlite3.Error, ValueError) as error:
            return {"error": str(error)}
    return {"result": result, "took": (time.monotonic() - start) * 1000}
