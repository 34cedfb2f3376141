"""Reading the source: edits, deletions, and what is not a deletion."""

import asyncio
import contextvars
import json
import sqlite3
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import ngnd
from ngnd import TaskDefinition
from ngnd.embed import running, source
from tests.support import postgres
from tests.support.fleet import on_a_loop, until
from tests.support.schedules import App, row, tasks


def nothing():
    pass


@on_a_loop
async def test_entries_are_added_updated_and_removed_by_key():
    app = App(row("a"), row("b"), a=nothing, b=nothing, c=nothing)
    async with app.chain() as schedule:
        await app.wait_for_event("a")
        app.rows = [row("a", expression="@daily"), row("c")]
        assert list(tasks(schedule)) == ["a", "b"]
        await schedule.sync()
        assert list(tasks(schedule)) == ["a", "c"]
        assert tasks(schedule)["a"].expression == "@daily" and tasks(schedule)["a"].runs
        await app.wait_for_event("c")
    assert not app.errors


@on_a_loop
async def test_a_disabled_task_is_known_but_does_not_fire():
    app = App(job=nothing, clock=nothing)
    async with app.chain() as schedule:
        await app.wait_for_event()
        app.rows[0]["enabled"] = False
        await schedule.sync()
        await app.wait_for_more_fires()
        runs = tasks(schedule)["job"].runs
        await app.wait_for_more_fires()
        assert tasks(schedule)["job"].runs == runs > 0


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (ConnectionError("the database blinked"), "ConnectionError: the database blinked"),
        ({"rows": []}, "list"),
        (None, "list"),
        ("[]", "list"),
        ([], "allow_empty=True"),
    ],
)
@on_a_loop
async def test_a_failed_or_empty_read_removes_no_task(answer, says):
    app = App(job=nothing)
    async with app.chain() as schedule:
        good, app.rows = app.rows, answer
        await schedule.sync()
        [error] = await until(lambda: app.errors)
        assert error.key == "@schedule" and not error.ok and says in error.detail
        status = schedule.status()
        assert status.last_sync_ok is False and says in status.problems[0]
        await app.wait_for_more_fires("job")
        app.rows = good
        await schedule.sync()
        assert schedule.status().last_sync_ok and not schedule.status().problems


@on_a_loop
async def test_an_emptying_can_be_confirmed():
    app = App(job=nothing)
    async with app.chain() as schedule:
        app.rows = []
        await schedule.sync(allow_empty=True)
        await schedule.sync()
        assert not tasks(schedule) and schedule.status().last_sync_ok


@on_a_loop
async def test_a_source_that_is_not_there_yet_loads_one_sync_later():
    app = App(job=nothing)
    good, app.rows = app.rows, ConnectionRefusedError()
    async with app.chain.sync("50ms")() as schedule:
        assert schedule.status().running and not tasks(schedule)
        app.rows = good
        await app.wait_for_event()


@pytest.mark.parametrize("kind", ["sync", "async"])
@on_a_loop
async def test_a_hung_source_stalls_neither_start_nor_ticks_nor_stop(kind, monkeypatch):
    monkeypatch.setattr(running, "FIRST_READ_WAIT_S", 0.05)
    monkeypatch.setattr(source, "READ_TIMEOUT_S", 0.5)
    app, never, answers = App(job=nothing), threading.Event(), [False, True]

    def read():
        return app.rows if answers and answers.pop(0) else never.wait()

    async def read_async():
        return app.rows if answers and answers.pop(0) else await asyncio.Event().wait()

    async with app.chain.source(read if kind == "sync" else read_async).sync("10ms")():
        await until(lambda: len(app.errors) >= 2)
        await app.wait_for_more_fires("job")
    assert "no answer" in app.errors[0].detail
    never.set()


@on_a_loop
async def test_a_bad_entry_is_reported_once_and_the_rest_go_on():
    async def parse(entry):
        return entry if entry != "junk" else int(entry)

    app = App(row(), "junk", row("late", expression="61 * * * *"), row(), None, job=nothing)
    async with app.chain.task(parse)() as schedule:
        await schedule.sync()
        await app.wait_for_event()
        assert list(tasks(schedule)) == ["job"] and schedule.status().last_sync_ok
    junk, late, none, twice = app.errors
    assert "entry 2" in junk.detail and "ValueError" in junk.detail
    assert late.key == "late" and "expression" in late.detail
    assert "entry 5" in none.detail and "already defined" in twice.detail


@pytest.mark.parametrize("edit", [row(timeout="soon"), "unparsable"])
@on_a_loop
async def test_a_bad_edit_keeps_the_last_good_version(edit):
    app = App(job=nothing, other=nothing)
    async with app.chain() as schedule:
        app.rows[0] = edit
        await schedule.sync()
        await app.wait_for_more_fires("job")
    assert len(app.errors) == 1


@pytest.mark.parametrize(
    "field",
    [
        {"limits": {"memory": "100M"}},
        {"user": "root"},
        {"sandbox": "strict"},
        {"env": {"A": "b"}},
        {"cwd": "/"},
        {"condition": "true"},
        {"secrets": {"A": "/a"}},
        {"notify": {"to": "ops"}},
        {"ping": "http://127.0.0.1/"},
        {"schedule": "@reboot"},
    ],
    ids=lambda field: next(iter(field)),
)
@on_a_loop
async def test_what_cannot_be_honoured_in_the_program_is_refused(field):
    app = App(row(**field), job=nothing)
    async with app.chain() as schedule:
        assert not tasks(schedule)
    [error] = app.errors
    assert error.key == "job" and f" {next(iter(field))}: " in error.detail


@pytest.mark.parametrize("policy", ["drain", "stop", "keep"])
@on_a_loop
async def test_cascade(policy):
    go_on = asyncio.Event()
    app = App(job=go_on.wait, clock=nothing)
    async with app.chain.cascade(policy)() as schedule:
        await until(lambda: tasks(schedule)["job"].running)
        del app.rows[0]
        await schedule.sync()
        assert ("job" in tasks(schedule)) == (policy == "keep")
        await app.wait_for_more_fires()
        go_on.set()
        assert (await app.wait_for_event()).reason == ("killed" if policy == "stop" else None)
        await (app.wait_for_event(count=3) if policy == "keep" else app.wait_for_more_fires())
    assert (len(app.events_of("job")) > 1) == (policy == "keep")


@on_a_loop
async def test_a_definition_takes_any_field_and_timedeltas():
    target = {"type": "handler", "key": "job"}
    options = {"every": timedelta(milliseconds=100)}
    app = App(
        TaskDefinition("job", target=target, timeout=timedelta(milliseconds=20), options=options),
        job=lambda: asyncio.sleep(600),
    )
    async with app.chain.task(lambda entry: entry)():
        assert (await app.wait_for_event()).detail == "timed out after 20ms"


@pytest.fixture(params=["file", "folder", "sqlite", "postgres", "http"])
def shipped(request, tmp_path):
    """A source that holds one task, and its parser."""
    entry = row(expression="* * * * * *")
    target = json.dumps(entry["target"])
    query = f"SELECT 'job' AS key, '* * * * * *' AS expression, '{target}' AS target"
    if request.param == "file":
        (tmp_path / "crons").write_text("# ours\n* * * * * * handler:job\n")
        yield ngnd.FileSource(tmp_path / "crons"), ngnd.LineParser
    elif request.param == "folder":
        (tmp_path / "job.yaml").write_text(json.dumps(entry))
        yield ngnd.FolderSource(tmp_path), ngnd.FolderParser
    elif request.param == "sqlite":
        sqlite3.connect(tmp_path / "app.db").executescript(f"CREATE TABLE t AS {query}").close()
        yield ngnd.SqliteSource(tmp_path / "app.db", "SELECT * FROM t"), ngnd.RowParser
    elif request.param == "postgres":
        yield ngnd.PostgresSource(postgres.shared().database(), query), ngnd.RowParser
    else:

        class Endpoint(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps([entry]).encode())

        with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            yield ngnd.HttpSource(f"http://127.0.0.1:{server.server_port}/"), ngnd.RowParser


@on_a_loop
async def test_the_shipped_sources(shipped):
    app = App(job=nothing)
    async with app.chain.source(shipped[0]).task(shipped[1])() as schedule:
        assert not schedule.status().problems
        assert (await app.wait_for_event()).ok


@on_a_loop
async def test_a_source_is_read_once_for_each_request_when_there_is_no_interval():
    reads = []
    app = App(job=nothing)
    async with app.chain.source(lambda: reads.append(1) or app.rows)() as schedule:
        await schedule.sync()
        await app.wait_for_more_fires("job")
    assert len(reads) == 2


@on_a_loop
async def test_a_stop_ends_a_sync_that_is_under_way_and_leaves_no_poller():
    def pollers():
        return {thread for thread in threading.enumerate() if thread.name == "source"}

    async def read():
        reads.append(1)
        return app.rows if len(reads) == 1 else await asyncio.Event().wait()

    app, reads, before = App(job=nothing), [], pollers()
    async with app.chain.source(read)() as schedule:
        syncs = asyncio.gather(schedule.sync(), schedule.sync())
        await until(lambda: len(reads) == 2)
    await asyncio.wait_for(syncs, 30)
    await until(lambda: pollers() <= before)
    assert len(reads) == 2 and not app.errors


@on_a_loop
async def test_an_async_source_and_on_error_see_the_programs_context_variables():
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    async def read():
        seen.append(("read", tenant.get()))
        raise ConnectionError

    async def on_error(event, definition):
        seen.append(("error", tenant.get()))

    tenant.set("shop")
    async with App().chain.source(read).on_error(on_error).sync("10ms")():
        await until(lambda: len(seen) >= 6)
    assert set(seen) == {("read", "shop"), ("error", "shop")}


@on_a_loop
async def test_a_source_that_awaits_something_cancelled_has_failed():
    async def read():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        return await future

    app = App(job=nothing)
    async with app.chain.source(read)() as schedule:
        status = schedule.status()
    assert (status.ok, status.last_sync_ok) == (False, False)
    assert "CancelledError" in app.errors[0].detail
