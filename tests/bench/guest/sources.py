"""Each kind of source, with 10 and 50,000 tasks. The peer is the same source with 10."""

import contextlib
import csv
import io
import json
import sqlite3
import time
from dataclasses import replace
from statistics import median

from .figures import Figure
from .machine import WORK, megabytes, rounds, save, sh, since, timed, wait_for, web_server
from .many import until_shown
from .schedulers import NGND, SETTINGS, count, sleepers

TABLE = """CREATE TABLE task_definitions (key TEXT PRIMARY KEY, expression TEXT, target TEXT,
    timezone TEXT, enabled INTEGER, retry INTEGER, timeout INTEGER, options TEXT)"""
COLUMNS = ("key", "expression", "target")


def _row(job):
    return (
        job.name,
        job.cron,
        json.dumps({"type": "file", "path": job.argv[0], "args": job.argv[1:]}),
    )


def _update(job):
    return f"UPDATE task_definitions SET expression = '{job.cron}' WHERE key = '{job.name}'"


# Each of these fills a source, and gives its settings and an editor. The editor does the slow
# part of an edit, and returns the step that makes it known.


@contextlib.contextmanager
def _folder(jobs):
    NGND.write(jobs)
    yield None, lambda job: lambda: save(*NGND.files(job).popitem())


@contextlib.contextmanager
def _file(jobs):
    path, lines = WORK / "tasks.txt", {}

    def editor(*changed):
        lines.update({j.name: f"{j.cron} file:/usr/bin/true name={j.name}\n" for j in changed})
        text = "".join(lines.values())
        return lambda: save(path, text)

    editor(*jobs)()
    yield {"type": "file", "path": str(path)}, editor


@contextlib.contextmanager
def _sqlite(jobs):
    path = WORK / "tasks.sqlite"
    path.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(path, 30)) as db:
        db.execute(TABLE)
        db.executemany(f"INSERT INTO task_definitions {COLUMNS} VALUES (?, ?, ?)", map(_row, jobs))
        db.commit()
        yield {"type": "sqlite", "path": str(path)}, lambda j: lambda: db.executescript(_update(j))


@contextlib.contextmanager
def _http(jobs):
    rows, bodies = {}, []

    def editor(*changed):
        for key, expression, target in map(_row, changed):
            rows[key] = {"key": key, "expression": expression, "target": json.loads(target)}
        bodies[:] = [json.dumps(list(rows.values())).encode()]
        return lambda: sh(NGND.reload)

    editor(*jobs)
    with web_server(lambda: bodies[0]) as url:
        yield {"type": "http", "url": url}, editor


@contextlib.contextmanager
def _postgres(jobs):
    def psql(*commands, stdin=None):
        flags = [f"--command={command}" for command in commands]
        sh(["runuser", "-u", "postgres", "--", "psql", "-vON_ERROR_STOP=1", *flags], stdin)

    def editor(job):
        psql(_update(job))
        return lambda: sh(NGND.reload)

    table = io.StringIO()
    csv.writer(table).writerows(map(_row, jobs))
    sh("systemctl start postgresql")
    try:
        psql(
            "DROP TABLE IF EXISTS task_definitions; DROP ROLE IF EXISTS bench",
            f"CREATE ROLE bench LOGIN PASSWORD 'bench'; {TABLE}",
            "GRANT SELECT ON task_definitions TO bench",
            f"COPY task_definitions ({', '.join(COLUMNS)}) FROM STDIN CSV",
            stdin=table.getvalue(),
        )
        yield {"type": "postgres", "url": "postgresql://bench:bench@127.0.0.1/postgres"}, editor
    finally:
        sh("systemctl stop postgresql 'postgresql@*'")


def _measure(source, number):
    jobs = sleepers(number)
    NGND.install([])
    with source(jobs) as (entry, editor):
        if entry:
            SETTINGS.write_text(json.dumps({"sources": [entry]}))
        sh("sync -f /var/lib")
        began, last = time.perf_counter(), "tasks WHERE key = ?"
        NGND.start()  # which does not wait for a remote source
        wait_for(lambda: count(last, jobs[-1].name), "the last task", pause=0.01)
        wait_for(lambda: count("tasks WHERE defined") == number, f"all {number} tasks")
        took = {"first start": since(began)}
        edits = []
        for job in jobs[: rounds(3)]:
            job = replace(job, minute=job.minute + 1)
            change = editor(job)
            time.sleep(1)
            edits.append(until_shown(job, change))
        took |= {"one edit": median(edits), "reload, no change": timed(*NGND.reload)}
        took["PSS"] = megabytes(NGND.processes())
        NGND.stop()
        took["restart"] = NGND.start()
        NGND.stop()
    return took


def _row_for(kind, source, what):
    def row():
        few, many = _measure(source, 10), _measure(source, 50_000)
        for name, value in many.items():
            unit = "MB" if name == "PSS" else "ms"
            yield Figure(f"{kind}, 50,000 tasks: {name}", unit, value, few[name], "10 tasks")

    row.__name__, row.__doc__ = kind, f"{what} with 10 and 50,000 tasks"
    return row


ROWS = (
    _row_for("folder", _folder, "a folder"),
    _row_for("file", _file, "a line file"),
    _row_for("sqlite", _sqlite, "an SQLite table"),
    _row_for("http", _http, "a JSON list over HTTP, edits timed from `ngn reload`,"),
    _row_for("postgres", _postgres, "a PostgreSQL table, edits timed from `ngn reload`,"),
)
