"""The SQL console."""

from __future__ import annotations

import time
from contextlib import closing

from flask import Blueprint, render_template, request

from ngnd.api import user_sql
from ngnd.api.database import DatabaseError
from ngnd.api.history import Row
from ngnd.dashboard.site import page_context

pages = Blueprint("console", __name__)

MAX_ROWS = 1000
MAX_BYTES = 2 << 20
TIMEOUT_S = 5.0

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
        **(_run_query(sql) if sql.strip() else {}),
        sql=sql,
        tables=user_sql.table_columns(page_context().history.db),
        examples=EXAMPLES,
        max_rows=MAX_ROWS,
        max_bytes=MAX_BYTES,
        timeout_s=TIMEOUT_S,
    )


def _run_query(sql: str) -> Row:
    start = time.monotonic()
    with closing(page_context().site.open_history()) as history:
        try:
            result = user_sql.limited_query(
                history.db, sql, max_rows=MAX_ROWS, max_bytes=MAX_BYTES, timeout_s=TIMEOUT_S
            )
        except (DatabaseError, ValueError) as error:
            return {"error": str(error)}
    return {"result": result, "took_ms": (time.monotonic() - start) * 1000}
