"""`add` and `remove`, on a table that several instances share."""

import asyncio
import contextlib
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from ngnd import (
    InvalidError,
    PostgresSource,
    RefusedError,
    Registry,
    RowParser,
    Schedule,
    SqliteSource,
    TaskDefinition,
    TaskFields,
)
from ngnd.core.definitions.fields import FIELDS
from ngnd.embed import one_offs, table_poller
from ngnd.embed.loader import RowLoader
from ngnd.embed.table import DefinitionTable
from tests.support import postgres, wait_for
from tests.support.schedules import App, tasks


class Shop:
    """A database, and the instances of one schedule on it. `calls` has each call's `n`."""

    def __init__(self, kind, folder):
        self.path = folder / "jobs.db"
        self.url = postgres.shared().database() if kind == "postgres" else None
        self.calls, self.errors = [], []
        self.gate = threading.Event()
        self.stack = contextlib.ExitStack()
        self.chain = (
            Schedule()
            .source(PostgresSource(self.url) if self.url else SqliteSource(self.path))
            .task(RowParser)
            .registry(Registry("note", self.note).add(Registry("block", self.block)))
            .on_error(lambda event, task: self.errors.append(event))
        )

    def note(self, ctx):
        self.calls.append(ctx.args.get("n"))

    def block(self, ctx):
        self.note(ctx)
        self.gate.wait(30)

    def start(self, chain=None):
        return self.stack.enter_context((chain or self.chain).background())

    def sql(self, text):
        if self.url:
            return postgres.query(self.url, text)
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            return db.execute(text).fetchall()

    def wait_until_empty(self):
        wait_for(lambda: not self.sql("SELECT key FROM task_definitions"), "rows to be pruned")


@pytest.fixture(autouse=True)
def quick_rechecks(monkeypatch):
    monkeypatch.setattr(one_offs, "RECHECK_INTERVAL_S", 0.1)


def open_shop(kind, folder):
    shop = Shop(kind, folder)
    with shop.stack:
        yield shop
        shop.gate.set()


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path):
    yield from open_shop(request.param, tmp_path)


@pytest.fixture
def lite(tmp_path):
    yield from open_shop("sqlite", tmp_path)


def job(n, handler="note", after_s=0, **fields):
    when = {} if {"every", "schedule"} & set(fields) else {"at": from_now(after_s)}
    target = {"type": "handler", "key": handler, "args": {"n": n}}
    return {"key": f"job/{n}", **when, "target": target, **fields}


def from_now(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


@pytest.mark.parametrize("with_url", [False, True])
def test_each_one_off_job_runs_once_among_three_instances_and_is_pruned(shop, tmp_path, with_url):
    chain = shop.chain.sync("1m", allow_empty=True)
    if with_url:
        chain = chain.coordinator(shop.url or f"sqlite:{tmp_path}/fleet.db")
    workers = [shop.start(chain) for _ in range(3)]
    chance = random.Random(17)
    kept = []
    for n in range(60):
        if chance.random() < 0.2:
            chance.choice(workers).add(job(n, after_s=3600))
            assert chance.choice(workers).remove(f"job/{n}")
        else:
            chance.choice(workers).add(job(n, after_s=chance.choice([-86400, 0, 0.2, 0.7])))
            kept.append(n)
    shop.wait_until_empty()
    wait_for(lambda: not any(each.status().tasks for each in workers))
    assert sorted(shop.calls) == kept
    assert not shop.errors and all(each.status().ok for each in workers)
    if with_url:
        assert len(workers[0].runs(status="success", limit=100)) == len(kept)


def test_removing_the_last_task_stops_it_in_every_instance(shop):
    shop.chain.background().add(job(1, every="100ms"))
    workers = [shop.start(shop.chain.sync(False)) for _ in range(3)]
    assert workers[0].remove("job/1") and not workers[0].status().tasks
    wait_for(lambda: not any(each.status().tasks for each in workers))
    for each in workers:
        each.sync()
        assert each.status().problems == []
    assert not workers[1].remove("job/1")


@pytest.mark.parametrize("allow_empty", [False, True])
def test_a_table_that_was_emptied_by_hand_needs_allow_empty(lite, allow_empty):
    lite.chain.background().add(job(1, every="1h"))
    workers = [lite.start(lite.chain.sync("50ms", allow_empty=allow_empty)) for _ in range(3)]
    lite.sql("DELETE FROM task_definitions")
    for each in workers:
        each.sync()
        assert bool(each.status().tasks) == bool(each.status().problems) == (not allow_empty)


def test_any_source_may_be_allowed_to_be_empty():
    app = App(job=lambda: None)
    with app.chain.sync("20ms", allow_empty=True).background() as schedule:
        app.rows = []
        wait_for(lambda: not schedule.status().tasks)
    assert not app.errors


def test_the_first_add_makes_the_table_and_clears_the_problem_everywhere(shop):
    one, other = shop.start(), shop.start()
    assert other.status().problems
    one.add(job(1, after_s=3600))
    assert "job/1" in tasks(one)
    wait_for(lambda: "job/1" in tasks(other) and one.status().ok and other.status().ok)


def test_a_job_outlives_its_program_and_a_repeated_add_does_not_repeat_it(shop):
    definition = job(1, after_s=-3600)
    producer = shop.chain.background()
    producer.add(definition)
    shop.start()
    shop.wait_until_empty()
    producer.add(definition)
    shop.wait_until_empty()
    assert shop.calls == [1]
    producer.add(job(1, after_s=-7200))
    shop.wait_until_empty()
    assert shop.calls == [1, 1]


def test_a_job_with_several_times_is_pruned_after_the_last(shop):
    times = [from_now(-60), from_now(-30), from_now(0.5)]
    shop.chain.background().add(job(1, at=times))
    shop.start(), shop.start()
    shop.wait_until_empty()
    assert shop.calls == [1, 1, 1]


def test_a_job_that_is_later_than_its_grace_is_skipped_and_pruned(lite):
    schedule = lite.start()
    schedule.add(job(1, at=[from_now(-7200), from_now(-3600)], grace="1m"))
    lite.wait_until_empty()
    assert lite.calls == [] and schedule.runs("job/1")[0].skip_reason == "missed"


def test_a_trigger_by_hand_leaves_a_one_off_job_waiting_and_its_follower_runs(lite):
    schedule = lite.start()
    schedule.add(job(1, after_s=3600))
    schedule.add(job(2, at=None, after="job/1"))
    schedule.trigger("job/1")
    wait_for(lambda: lite.calls == [1, 2])
    schedule.sync()
    assert tasks(schedule)["job/1"].next_at


def test_many_threads_may_add_at_once_while_the_table_is_read_again(lite):
    workers = [lite.start(lite.chain.sync("10ms", allow_empty=True)) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: workers[n % 2].add(job(n, after_s=3600 * (n < 20))), range(120)))
    waiting = {f"job/{n}" for n in range(20)}
    wait_for(lambda: all(set(tasks(each)) == waiting for each in workers))
    assert sorted(lite.calls) == list(range(20, 120)) and not lite.errors


def test_a_handler_may_give_its_own_key_a_new_time(lite):
    def again(ctx):
        lite.note(ctx)
        if (n := ctx.args["n"]) < 5:
            schedule.add(job(n + 1, "again", key="loop"))

    schedule = lite.start(lite.chain.registry(Registry("again", again)))
    schedule.add(job(1, "again", key="loop"))
    wait_for(lambda: len(lite.calls) == 5)
    lite.wait_until_empty()
    assert lite.calls == [1, 2, 3, 4, 5]


def test_a_claim_sees_a_removal_that_its_instance_has_not_read_yet(lite):
    schedule = lite.start()
    schedule.add(job(1, after_s=3600))
    schedule.add(job(2, after_s=3600))
    schedule.pause("*")
    schedule.add(job(3))
    wait_for(lambda: schedule.runs("job/3"))
    lite.sql("DELETE FROM task_definitions WHERE key = 'job/3'")
    schedule.resume("*")
    wait_for(lambda: "job/3" not in tasks(schedule))
    assert lite.calls == []


@pytest.mark.parametrize("with_url", [False, True])
def test_a_pause_puts_a_one_off_job_off_and_does_not_lose_it(lite, tmp_path, with_url):
    chain = lite.chain.coordinator(f"sqlite:{tmp_path}/fleet.db") if with_url else lite.chain
    workers = [lite.start(chain) for _ in range(1 + with_url)]
    workers[0].pause("*")
    workers[-1].add(job(1))
    wait_for(lambda: all(tasks(each).get("job/1", None) for each in workers))
    wait_for(lambda: all(tasks(each)["job/1"].skips for each in workers))
    assert lite.calls == []
    workers[-1].resume("*")
    lite.wait_until_empty()
    assert lite.calls == [1]


def test_a_failed_job_is_retried_reported_and_pruned(lite):
    def fail(ctx):
        lite.calls.append(ctx.meta.attempt)
        raise ValueError("no")

    schedule = lite.start(lite.chain.registry(Registry("fail", fail)).sync("1m", allow_empty=True))
    schedule.add(job(1, "fail", retry={"attempts": 2, "delay": "10ms"}))
    lite.wait_until_empty()
    assert lite.calls == [1, 2]
    wait_for(lambda: [event.reason for event in lite.errors] == ["throw", "throw"])
    assert [run.attempt for run in schedule.runs("job/1", status="failure")] == [2, 1]


def test_a_job_whose_instance_died_is_reported_once_and_not_repeated(shop):
    at = from_now(-100).replace(microsecond=0)
    shop.chain.background().add(job(1, at=at))
    at_ms = round(at.timestamp() * 1000)
    shop.sql(f"INSERT INTO ngn_task_claims VALUES ('job/1', {at_ms}, 'gone', {at_ms}, 0)")
    shop.start(), shop.start()
    shop.wait_until_empty()
    shop.stack.close()
    assert [(event.key, event.reason) for event in shop.errors] == [("job/1", "lost")]
    assert shop.calls == []


def test_a_backlog_is_limited_and_what_is_left_at_a_stop_runs_elsewhere(lite, monkeypatch):
    monkeypatch.setattr(one_offs, "MAX_RUNNING", 3)
    first = lite.start()
    for n in range(10):
        first.add(job(n, "block"))
    wait_for(lambda: len(lite.calls) == 3)
    threading.Timer(0.3, lite.gate.set).start()
    first.stop()
    lite.start()
    lite.wait_until_empty()
    assert sorted(lite.calls) == list(range(10))


def test_a_one_off_job_works_with_a_history_across_a_restart(lite, tmp_path):
    chain = lite.chain.executor("process").history(tmp_path / "history.db")
    with chain.background() as schedule:
        schedule.pause("*")
        schedule.add(job(1))
        wait_for(lambda: schedule.runs("job/1"))
    schedule = lite.start(chain)
    schedule.resume("*")
    lite.wait_until_empty()
    assert lite.calls == [1] and schedule.runs("job/1")[0].status == "success"


def test_a_programs_own_postgres_table_may_have_other_types_and_more_columns(tmp_path):
    shop = Shop("postgres", tmp_path)
    shop.sql("""CREATE TABLE task_definitions (id serial, key varchar(100), expression text,
        target jsonb, timezone text, enabled boolean, retry int, timeout int, options jsonb)""")
    with shop.stack:
        shop.start().add(job("é\\'", key="job", retry=1, timeout="1m"))
        shop.wait_until_empty()
    assert shop.calls == ["é\\'"]


def test_a_programs_own_sqlite_file_keeps_its_journal_mode(lite):
    lite.sql("CREATE TABLE orders (id)")
    lite.start().add(job(1))
    lite.wait_until_empty()
    assert lite.sql("PRAGMA journal_mode") == [("delete",)]


def test_old_changes_and_claims_are_pruned_and_an_instance_that_missed_some_recovers(lite):
    schedule = lite.start()
    schedule.add(job(1))
    lite.wait_until_empty()
    schedule.add(job(2, after_s=3600))
    schedule.sync()
    lite.sql("DELETE FROM task_definitions")
    lite.sql("INSERT INTO ngn_task_changes VALUES (1000, 'other', 0)")
    wait_for(lambda: not schedule.status().tasks)
    lite.sql("UPDATE ngn_task_changes SET changed_at = 0")
    lite.sql("UPDATE ngn_task_claims SET seen_at = 0")
    lite.chain.background().add(job(3, after_s=3600))
    assert lite.sql("SELECT key FROM ngn_task_changes") == [("job/3",)]
    assert lite.sql("SELECT key FROM ngn_task_claims") == []


def test_an_unexpected_error_while_claiming_is_shown_and_loses_no_job(lite, monkeypatch):
    schedule = lite.start(lite.chain.sync(False, allow_empty=True))
    with monkeypatch.context() as patch:
        patch.setattr(RowLoader, "mean_the_same", lambda *_: 1 / 0)
        schedule.add(job(1))
        wait_for(lambda: "ZeroDivisionError" in str(schedule.status().problems), seconds=5)
        assert not schedule.status().ok
    lite.wait_until_empty()
    assert (lite.calls, schedule.status().problems) == ([1], [])


def test_an_instance_that_cannot_read_the_changes_reads_the_whole_table(lite, monkeypatch):
    def refuse(*_):
        raise RefusedError("permission denied for table ngn_task_changes")

    monkeypatch.setattr(table_poller, "FALLBACK_READ_INTERVAL_S", 0.1)
    monkeypatch.setattr(DefinitionTable, "changes_after", refuse)
    schedule = lite.start(lite.chain.sync(False, allow_empty=True))
    lite.chain.background().add(job(1, every="1h"))
    wait_for(lambda: "job/1" in tasks(schedule), seconds=5)


def test_jobs_wait_for_a_database_that_is_down(tmp_path):
    with postgres.Postgres() as server:
        shop = Shop("sqlite", tmp_path)
        shop.url = server.database()
        with shop.stack:
            schedule = shop.start(shop.chain.source(PostgresSource(shop.url)))
            schedule.pause("*")
            schedule.add(job(1))
            wait_for(lambda: schedule.runs("job/1"))
            server.stop()
            schedule.resume("*")
            wait_for(lambda: "jobs are waiting" in str(schedule.status().problems))
            with pytest.raises(RefusedError, match="cannot be written") as refusal:
                schedule.add(job(2))
            assert postgres.PASSWORD not in str(refusal.value)
            server.start()
            shop.wait_until_empty()
    assert shop.calls == [1]


def cycle():
    found = {}
    found["self"] = found
    return found


def with_args(args):
    return job(1, target={"type": "handler", "key": "note", "args": args})


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (job(1, timout="1s"), "did you mean timeout"),
        (job(1, timeout=30), "30 has no unit"),
        (job(1, at="soon"), "is not a time"),
        (job(1, at=time.time()), "at"),
        (job(1, at=datetime(2030, 1, 1)), "has no zone"),
        (job(1, key=None), "key: is missing"),
        (job(1, key="42"), "run's number"),
        (job(1, enabled="perhaps"), "true or false"),
        (job(1, user="root"), "cannot be enforced"),
        (job(1, each_host=True), "runs once"),
        (job(1, schedule="61 * * * *"), "schedule|expression"),
        (with_args({"when": object()}), "fit in JSON"),
        (with_args({"n": float("nan")}), "fit in JSON"),
        (with_args(cycle()), "fit in JSON"),
        (with_args([1]), "needs a mapping"),
        (with_args({"n": "x" * 200_000}), "pass an id"),
    ],
)
def test_add_raises_on_an_invalid_definition_and_writes_nothing(lite, definition, message):
    with pytest.raises(InvalidError, match=message):
        lite.chain.background().add(definition)
    assert not lite.path.exists()


def test_add_says_which_sources_it_can_write_to(lite):
    for chain in (
        App().chain,
        lite.chain.source(SqliteSource(lite.path, "SELECT * FROM crons")),
        lite.chain.task(dict),
    ):
        with pytest.raises(RefusedError, match="with no query"):
            chain.background().add(job(1))


def test_the_async_methods_see_their_own_writes(lite):
    async def main():
        async with lite.chain() as schedule:
            target = {"type": "handler", "key": "note"}
            await schedule.add(TaskDefinition("daily", "@daily", target, enabled=False))
            assert not tasks(schedule)["daily"].enabled
            assert await schedule.remove("daily") and not schedule.status().tasks

    asyncio.run(main())


def test_a_type_checker_knows_every_field_that_a_program_may_use():
    for_the_daemon = {"notify", "ping", "access"}
    assert set(FIELDS) - for_the_daemon == set(TaskFields.__annotations__) - {"expression"}
