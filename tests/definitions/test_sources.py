"""One contract for the five kinds of source, and then what is particular to each."""

import asyncio
import collections
import contextlib
import json
import os
import random
import socket
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.fields import build_task
from ngnd.core.problem import InvalidError
from ngnd.core.task import ApiTarget, HandlerTarget, Origin, Retry
from ngnd.sources import catalog, change_queue, http, sqlite_query
from ngnd.sources.check import check
from ngnd.sources.lines import LineParser, split_task_lines
from ngnd.sources.postgres import PostgresSource
from ngnd.sources.rows import RowParser, json_items
from ngnd.sources.sqlite import CREATE_TABLE, SqliteSource, create_database
from tests.support import postgres, wait_for

INSERT = "INSERT INTO task_definitions (key, expression, target, enabled) VALUES "


def row(key, program="/x", expression="@daily", enabled=True):
    target = {"type": "file", "path": program}
    return {"key": key, "expression": expression, "target": target, "enabled": enabled}


def values(one):
    return one["key"], one["expression"], json.dumps(one["target"]), int(one["enabled"])


class FolderBackend:
    """A folder source that a test can fill, break and repair. The other backends match it."""

    def __init__(self, watched):
        self.watched, self.path = watched, watched.root / "more"
        self.setting = {"type": "folder", "path": str(self.path)}

    def put(self, *rows):
        self.watched.write("more/all.yaml", json.dumps(rows))

    def fail(self):
        self.path.rename(f"{self.path}-away")

    def repair(self):
        os.rename(f"{self.path}-away", self.path)

    def close(self):
        pass


class LineFileBackend(FolderBackend):
    """A file with one task a line."""

    def __init__(self, watched):
        super().__init__(watched)
        self.setting["type"] = "file"

    def put(self, *rows):
        line = "{expression} file:{target[path]} name={key} enabled={enabled}\n"
        self.watched.write("more", "".join(line.format(**one) for one in rows))


class SqliteBackend(FolderBackend):
    """An SQLite source with a rollback journal."""

    mode = "delete"

    def __init__(self, watched):
        super().__init__(watched)
        self.setting["type"] = "sqlite"
        create_database(str(self.path))
        self.db = sqlite3.connect(self.path, timeout=30)
        self.db.execute(f"PRAGMA journal_mode = {self.mode}")

    def put(self, *rows):
        with self.db:
            self.db.execute("DELETE FROM task_definitions")
            self.db.executemany(INSERT + "(?, ?, ?, ?)", map(values, rows))

    def fail(self):
        self.db.execute("ALTER TABLE task_definitions RENAME TO away")

    def repair(self):
        self.db.execute("ALTER TABLE away RENAME TO task_definitions")

    def close(self):
        self.db.close()


class SqliteWalBackend(SqliteBackend):
    """An SQLite source in WAL mode."""

    mode = "wal"


class PostgresBackend(SqliteBackend):
    """A PostgreSQL source, in a database of its own."""

    def __init__(self, watched):
        import psycopg

        url = postgres.shared().database()
        self.setting = {"type": "postgres", "url": url, "sync": "100ms"}
        self.db = psycopg.connect(url, autocommit=True)
        self.db.execute(CREATE_TABLE.replace("target     TEXT", "target JSONB"))

    def put(self, *rows):
        with self.db.transaction():
            self.db.execute("DELETE FROM task_definitions")
            self.db.cursor().executemany(INSERT + "(%s, %s, %s, %s)", map(values, rows))


class HttpBackend:
    """An HTTP source on a local server. With `drip`, its headers never end."""

    def __init__(self, watched=None):
        self.status, self.body, self.requests = 200, b"[]", []
        self.closing = threading.Event()
        self.drip = False
        source = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                source.requests.append(self.headers)
                with contextlib.suppress(OSError):
                    self.wfile.write(f"HTTP/1.0 {source.status} x\r\nLocation: /b".encode())
                    while source.drip and not source.closing.wait(0.02):
                        self.wfile.write(b"b")
                    self.wfile.write(b"\r\n\r\n" + source.body)

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://app:{postgres.PASSWORD}@127.0.0.1:{self.server.server_port}/a?t=hunter2"
        self.setting = {"type": "http", "url": self.url, "sync": "100ms"}

    def put(self, *rows):
        self.body = json.dumps(rows).encode()

    def fail(self):
        self.status = 503

    def repair(self):
        self.status = 200

    def close(self):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()


def configure_source(watched, source, **more):
    watched.write("ngn.yaml", json.dumps({"sources": [source.setting | more]}))


@pytest.fixture(
    params=[
        FolderBackend,
        LineFileBackend,
        SqliteBackend,
        SqliteWalBackend,
        PostgresBackend,
        HttpBackend,
    ]
)
def source(request, watched):
    with contextlib.closing(request.param(watched)) as made:
        made.put(row("a"), row("b"))
        configure_source(watched, made)
        watched.start().wait_program("b", "/x")
        yield made
        watched.stop()
        visible_text = str(watched.ever_reported()) + "".join(
            t.redacted_fields for t in watched.tasks.values()
        )
        assert postgres.PASSWORD not in visible_text
        assert "hunter2" not in visible_text


@pytest.fixture
def server():
    with contextlib.closing(HttpBackend()) as made:
        yield made


def test_additions_edits_and_removals_apply_with_no_reload(watched, source):
    source.put(row("a", "/y"), row("c"))
    wait_for(lambda: sorted(watched.tasks) == ["a", "c"])
    assert (watched.program("a"), watched.ever_reported()) == ("/y", [])
    tasks, problems = check(watched.settings())
    assert ({task.key: task for task in tasks}, problems) == (watched.tasks, [])


def test_a_bad_entry_keeps_its_last_good_version_even_over_a_restart(watched, source):
    source.put(row("a", "/y", "61 * * * *", enabled=False), row("b", "/y"))
    watched.wait_program("b", "/y")
    for _ in range(2):
        assert watched.wait_problem("61").key == "a"
        assert (watched.program("a"), watched.tasks["a"].enabled) == ("/x", False)
        watched.start()


def test_a_failing_source_changes_nothing_even_over_a_restart(watched, source):
    tasks = watched.tasks
    source.fail()
    for _ in range(2):
        wait_for(lambda: [problem.key for problem in watched.problems] == ["@schedule"])
        assert watched.tasks == tasks
        watched.start()
    source.repair()
    source.put(row("a", "/y"))
    wait_for(lambda: watched.program("a") == "/y" and not watched.problems)


def test_removing_every_task_must_be_confirmed(watched, source):
    source.put()
    if type(source) is not FolderBackend:
        watched.wait_problem("--allow-empty")
        watched.reload()
        assert sorted(watched.tasks) == ["a", "b"]
    watched.reload(allow_empty=True)
    assert (watched.tasks, watched.problems) == ({}, [])


def test_a_source_removed_from_the_settings_removes_its_tasks(watched, source):
    watched.write("ngn.yaml", "")
    watched.define("a.yaml", "moved")
    watched.reload()
    assert (list(watched.tasks), watched.program("a"), watched.problems) == (["a"], "moved", [])


def test_a_reload_reuses_unchanged_task_objects(watched, source):
    held = watched.catalog._reconciler.tasks
    watched.reload()
    watched.write("ngn.yaml", json.dumps({"sources": [source.setting], "max_running": 5}))
    watched.reload()
    assert [held[key] is watched.tasks[key] for key in "ab"] == [True, True]


def test_a_large_change_comes_in_slices_and_a_reload_waits_for_the_last(watched, source):
    keys = [f"job-{number}" for number in range(3 * change_queue.TASKS_PER_BATCH + 1)]
    source.put(*map(row, keys))
    watched.reload()
    assert sorted(watched.tasks) == sorted(keys)
    assert max(len(change.updated) for change in watched.changes) == change_queue.TASKS_PER_BATCH


@pytest.mark.parametrize("kind", [LineFileBackend, SqliteBackend])
def test_a_start_builds_no_last_good_version_of_a_source_that_has_answered(
    watched, monkeypatch, kind
):
    def slowly(task):
        built.append(task.key)
        assert waiting_on.wait(60)

    async def wait(readings, timeout):
        """The head start ends while the first row is being built."""
        if timeout < 1000:
            await asyncio.to_thread(wait_for, lambda: built)
        else:
            waiting_on.set()
            await real_wait(readings, timeout=timeout)

    with contextlib.closing(kind(watched)) as source:
        source.put(row("a"), row("b"))
        configure_source(watched, source)
        watched.start().wait_program("b", "/x")
        watched.stop()
        built, waiting_on, real_wait, watched.why_cannot_run = (
            [],
            threading.Event(),
            asyncio.wait,
            slowly,
        )
        monkeypatch.setattr(catalog, "_STARTUP_WAIT_PER_ROW_S", 1000)
        monkeypatch.setattr(asyncio, "wait", wait)
        assert sorted(watched.start().tasks) == built == ["a", "b"]


def test_only_the_rows_that_differ_are_loaded_again(watched):
    def update(nice):
        built.clear()
        with source.db:
            source.db.execute("UPDATE task_definitions SET retry = ? WHERE key = 'b'", [nice])
        wait_for(lambda: watched.tasks["b"].nice == nice)

    built = []
    watched.why_cannot_run = lambda task: built.append(task.key)
    with contextlib.closing(SqliteBackend(watched)) as source:
        source.put(row("a"), row("b", "/größe"), row("c"))
        query = "SELECT key, expression, target, retry AS nice FROM task_definitions"
        configure_source(watched, source, query=query)
        watched.start().wait_program("b", "/größe")
        for nice in (1, 2):
            update(nice)
            assert built == ["b"]


def test_a_hung_source_delays_nothing(watched, server):
    server.drip = True
    configure_source(watched, server, timeout="10m")
    watched.start()
    wait_for(lambda: server.requests)
    watched.catch_up()
    assert watched.problems == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"body": b'{"tasks": []}'}, "not answer with a list"),
        ({"body": b"<html>"}, "not valid JSON"),
        ({"body": b"[" * 100_000}, "nested too deeply"),
        ({"body": b" " * (2 << 20)}, "is over"),
        ({"status": 302}, "redirects are not followed"),
    ],
)
def test_an_http_answer_must_be_a_list_of_bounded_size(server, monkeypatch, change, message):
    monkeypatch.setattr(http, "MAX_BYTES", 1 << 20)
    vars(server).update(change)
    with pytest.raises(InvalidError, match=message):
        http.HttpSource(server.url, {"X-Token": "t"}).read()
    assert server.requests[0]["X-Token"] == "t"


@pytest.mark.parametrize(
    ("header", "body", "message"),
    [
        ("Transfer-Encoding: chunked", b"-1\r\n" + b" " * 2000, "is over"),
        ("Transfer-Encoding: chunked", b"2\r\n[]\r\n", "hung up"),
        ("Content-Length: 9", b"[]", "hung up"),
        ("Content-Length: 9", b"", "hung up"),
    ],
    ids=["negative chunk", "no last chunk", "short", "absent"],
)
def test_a_badly_framed_http_answer_is_refused(server, monkeypatch, header, body, message):
    monkeypatch.setattr(http, "MAX_BYTES", 1000)
    server.status, server.body = f"200 OK\r\n{header}\r\nX:", body
    with pytest.raises(InvalidError, match=message):
        http.HttpSource(server.url).read()


@pytest.mark.parametrize(
    ("link", "is_paged"),
    [
        ('</a?page=2>; rel="next"', True),
        ("</a?page=9>; rel=last, </a?page=2>;REL=Next", True),
        ('</s>; rel=help\r\nLink: </a?page=2>; rel="last next"', True),
        ('</next>; rel="self"', False),
        ('</a>; rel="next-of-kin"', False),
    ],
)
def test_one_page_of_an_http_answer_is_not_taken_for_all(server, link, is_paged):
    server.status = f"200 OK\r\nLink: {link}\r\nX:"
    server.put(row("a"))
    if is_paged:
        with pytest.raises(InvalidError, match="one page of several"):
            http.HttpSource(server.url).read()
    else:
        assert http.HttpSource(server.url).read() == [row("a")]


def test_an_interim_http_answer_is_ignored(server):
    server.status = "103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.0 200"
    server.put(row("a"))
    assert http.HttpSource(server.url).read() == [row("a")]


def test_a_list_is_split_as_json_would_read_it_however_it_is_damaged():
    chance = random.Random(1)
    items = [row("a"), "], [", [1, [2]], None, {}, -1.5]
    for _ in range(2000):
        text = json.dumps(
            chance.sample(items, chance.randrange(4)), indent=chance.choice([None, 1])
        )
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(["", *" \n,[]1\f"]) + text[at + chance.randrange(2) :]
        try:
            expected = json.loads(text)
        except ValueError:
            expected = None
        if isinstance(expected, list):
            assert [*map(json.loads, json_items(text))] == expected
        else:
            with pytest.raises(InvalidError):
                list(json_items(text))


def test_a_server_that_is_slow_or_silent_times_out(server):
    server.drip = True
    with pytest.raises(InvalidError, match=r"within 0\.3s"):
        http.HttpSource(server.url, timeout=300).read()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InvalidError):
        PostgresSource(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/x", timeout=300).read()


def test_a_postgres_query_is_read_only_bounded_and_may_use_native_types():
    url = postgres.shared().database()
    for query, message in {
        "CREATE TABLE t (a int)": "read-only",
        "SELECT 'a' AS key, 'b' AS key": "one name",
        "SET a.b = 1": "not a SELECT",
        "SELECT pg_sleep(600)": "timeout|within",
        "SELECT generate_series(1, 60000)": "is over",
    }.items():
        with pytest.raises(InvalidError, match=message):
            PostgresSource(url, query, timeout=300 if "sleep" in query else 60_000).read()
    query = """SELECT gen_random_uuid() AS "Key", interval '90 min' AS every,
        ARRAY['a', '%'] AS command, true AS enabled, 1500::numeric AS timeout;"""
    task = built(RowParser().parse(PostgresSource(url, query).read()[0]))
    assert (task.timing.interval, task.target.argv, task.timeout) == (5_400_000, ("a", "%"), 1500)


def test_any_sqlite_query_is_accepted_within_limits(tmp_path):
    path = tmp_path / "app?#%.db"
    create_database(str(path))
    assert SqliteSource(path, "SELECT 'k' AS Key, x'ff' AS cwd").read() == [
        {"key": "k", "cwd": "\udcff"}
    ]
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n"
    for query, timeout, message in [
        ("DELETE FROM task_definitions", 60_000, "readonly"),
        (endless, 60_000, f"{sqlite_query.MAX_ROWS:,} rows"),
        (f"{endless} WHERE i = 0", 100, "took over"),
    ]:
        with pytest.raises(InvalidError, match=message):
            SqliteSource(path, query, timeout).read()


def test_a_database_that_is_replaced_or_written_briefly_is_noticed(watched):
    source = SqliteWalBackend(watched)
    source.put(row("a"))
    source.close()
    configure_source(watched, source)
    watched.start()
    with contextlib.closing(SqliteWalBackend(watched)) as brief:
        brief.put(row("a", "/y"))
    watched.wait_program("a", "/y")
    fresh = watched.root / "fresh"
    create_database(str(fresh))
    with contextlib.closing(sqlite3.connect(fresh)) as db, db:
        db.execute(INSERT + "(?, ?, ?, ?)", values(row("a", "/z")))
    watched.stop()
    for suffix in ("-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{source.path}{suffix}")
    source.path.unlink()
    watched.start().wait_problem("No such file")
    fresh.rename(source.path)
    watched.wait_program("a", "/z")


def test_a_locked_database_does_not_hold_up_a_start(watched, monkeypatch):
    monkeypatch.setitem(catalog._STARTUP_WAIT_S, "sqlite", 0.05)
    with contextlib.closing(SqliteBackend(watched)) as source:
        source.put(row("a"))
        configure_source(watched, source, timeout="10m")
        watched.start().wait_program("a", "/x")
        watched.stop()
        source.put(row("a", "/y"))
        source.db.execute("BEGIN EXCLUSIVE")
        assert watched.start().program("a") == "/x"
        source.db.rollback()
        watched.wait_program("a", "/y")


def test_a_line_file_is_never_read_half_written(watched):
    source = LineFileBackend(watched)
    source.put(row("a"), row("b"))
    configure_source(watched, source)
    watched.start()
    with source.path.open("w") as file:
        file.write("@daily file:/y name=a\n")
        file.flush()
        watched.reload()
        file.write("@daily file:/y name=b\n")
    watched.wait_program("b", "/y")
    assert watched.ever_removed() == []


def built(definition):
    fields, file, line, key, handwritten, *_ = definition
    return build_task(fields, Origin("", file, line), key=key, handwritten=handwritten)


def test_the_key_of_a_row_cannot_move_its_origin_to_another_folder():
    origin = built(RowParser("/etc/ngn.d/app.db").parse(row("x/../../../root/y"))).origin
    assert os.path.dirname(origin.file) == "/etc/ngn.d"


@pytest.mark.parametrize("named", [False, True], ids=["sqlite3.Row", "namedtuple"])
def test_row_objects_of_database_drivers_are_accepted(named):
    with contextlib.closing(sqlite3.connect(":memory:")) as link:
        link.row_factory = sqlite3.Row
        found = link.execute("SELECT 'k' AS key, 1000 AS every, 'x' AS command").fetchone()
    entry = collections.namedtuple("Row", found.keys())(*found) if named else found
    task = built(RowParser().parse(entry))
    assert (task.key, task.timing.interval) == ("k", 1000)


def test_a_row_has_json_in_its_columns():
    columns = row("k") | {"target": '{"type": "handler", "key": "h"}', "timezone": ""}
    more = {"retry": '{"attempts": 2}', "timeout": 1500, "options": '{"overlap": "allow"}'}
    task = built(RowParser().parse(columns | more))
    assert (task.target, task.retry, task.timeout) == (HandlerTarget("h"), Retry(2), 1500)
    assert task.overlap == "allow"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"options": "{oops"}, "db#k: options: is not valid JSON"),
        ({"options": "[]"}, "must be a JSON object"),
        ({"options": '{"nice": 1, "nice": 2}'}, "nice: is given twice"),
        ({"timeout": 5, "options": '{"timeout": 6}'}, "timeout: is given twice"),
        ({"options": '{"killAfter": 5}'}, "did you mean kill_after"),
        ({"description": "\udcff"}, "Unicode"),
        ({"key": None}, "key: is missing"),
    ],
)
def test_a_bad_row_says_why(columns, message):
    with pytest.raises(DefinitionError, match=message):
        built(RowParser("db").parse(row("k") | columns))


def test_a_line_file_gives_schedules_targets_and_options():
    text = (
        "\ufeff# jobs\r\n\r\n"
        "0 0 3 * * *\thandler:clean  tz=Asia/Tokyo retry=2 timeout=5m enabled=no # nightly\r\n"
        "*/5 * * * * api:https://u:hunter2@example.com/a?b=c#d\r\n"
        '@daily file:"/my jobs/x" name="Büro 1"'
    )
    clean, api, file = (
        built(LineParser().parse(line)) for line in split_task_lines(text.encode(), "f")
    )
    assert (clean.key, clean.origin.line, clean.timezone) == ("clean", 3, "Asia/Tokyo")
    assert (clean.retry, clean.timeout, clean.enabled) == (Retry(3), 300_000, False)
    assert api.key == "https://example.com/a"
    assert api.target == ApiTarget("https://u:hunter2@example.com/a?b=c#d")
    assert (file.key, file.target.argv) == ("Büro 1", ("/my jobs/x",))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("@daily backup", "no target"),
        ("@daily file:/x nmae=a", "did you mean name"),
        ("@daily file:/x timeout=30", "has no unit"),
        ("@daily file:/x tz=UTC tz=UTC", "twice"),
        ("@daily file:'/x", "not closed"),
    ],
)
def test_a_bad_line_says_why(line, message):
    with pytest.raises(DefinitionError, match=message):
        built(LineParser().parse(line))
