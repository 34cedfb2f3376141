"""Finding runs and lines, and placing runs on a timeline, against what a plain reading finds."""

import bisect
import contextlib
import itertools
import random

import pytest

from ngnd.api import history as history_module
from ngnd.api.database import empty_history, open_history
from ngnd.api.history import MAX_ID
from ngnd.api.log_search import LogFilter, count_lines, find_lines
from ngnd.api.output import left_out_bytes, whole_text
from ngnd.api.run_search import RunFilter, count_runs, find_runs, matching_keys
from ngnd.api.search import SearchBudget
from ngnd.api.timeline import TimelineCells, run_in
from tests.support import histories

MINUTE = 60_000
START = 1_800_000_000_000
UNLIMITED = SearchBudget(MAX_ID, 600)


@pytest.fixture
def history():
    with contextlib.closing(empty_history()) as empty:
        for key in ("db/Backup", "db/backup-check", "mail"):
            histories.insert(empty.db, "tasks", key=key, defined=1, schedule="* * * * *")
        yield empty


def add_run(history, at, task="mail", status="success", lines=(), **columns):
    columns = {"ended_at": at + 1000} | columns
    run = histories.insert(
        history.db, "task_runs", task=task, status=status, scheduled_for=at, **columns
    )
    for seq, value in enumerate(lines):
        add_row(history, run, seq, value, at)
    return run


def add_row(history, run, seq, value, at, stream="stdout"):
    """As release 0.1.0 wrote it."""
    row = {"status": "info", "stream": stream, "value": value, "created_at": at}
    histories.insert(history.db, "logs", task_run_id=run, seq=seq, **row)


def all_lines(history, wanted, size):
    found, cursor = [], (MAX_ID, MAX_ID)
    while True:
        page = find_lines(history, wanted, *cursor, size=size, budget=SearchBudget(7, 600))
        found += page.rows
        if page.last is None:
            return found
        cursor = page.last["cursor"], page.last["cursor_seq"]


def test_part_of_a_key_matches_in_any_case(history):
    assert matching_keys(history, " BACK ") == ["db/Backup", "db/backup-check"]
    assert matching_keys(history, "db/Backup") == ["db/Backup"]
    assert (matching_keys(history, ""), matching_keys(history, "%")) == (None, [])
    ids = [add_run(history, START, key) for key in ("db/Backup", "mail", "db/backup-check")]
    page = find_runs(history, RunFilter(matching_keys(history, "back")))
    assert [row["id"] for row in page.rows] == [ids[2], ids[0]]


@pytest.mark.parametrize("seed", range(3))
def test_a_range_has_exactly_the_runs_and_lines_of_its_times(history, seed, monkeypatch):
    monkeypatch.setattr(history_module, "_TIME_SAMPLE_ROWS", 20)
    rng = random.Random(seed)
    for minute in range(300):
        at = START + (minute - rng.choice([0, 0, 0, 5])) * MINUTE
        task, status = rng.choice(["mail", "db/Backup"]), rng.choice(["success", "failure"])
        add_run(history, at, task, status, [f"line {minute}"])
        if minute > 100 and minute % 30 == 0:  # a retry, long after its fire
            first = history.run(minute - 90)
            add_run(history, first["scheduled_for"], first["task"], retry_of=first["id"])
    runs = history.select("SELECT * FROM task_runs ORDER BY id DESC")
    lines = history.select("""SELECT logs.*, task FROM logs
        JOIN task_runs ON task_runs.id = task_run_id ORDER BY logs.id DESC""")
    for keys, _ in itertools.product([None, ["mail"], ["mail", "db/Backup"]], range(8)):
        since, until = sorted(START + rng.randint(-10, 310) * MINUTE for _ in range(2))
        status = rng.choice([None, "failure"])
        expected = [
            run["id"]
            for run in runs
            if since <= run["scheduled_for"] < until and status in (None, run["status"])
            if keys is None or run["task"] in keys
        ]
        wanted = RunFilter(keys, status, since, until)
        assert [
            row["id"] for row in find_runs(history, wanted, MAX_ID, 999, UNLIMITED).rows
        ] == expected
        assert count_runs(history, wanted, UNLIMITED) == (len(expected), True)
        expected = [
            line["value"]
            for line in lines
            if since <= line["created_at"] < until and (keys is None or line["task"] in keys)
        ]
        found = all_lines(history, LogFilter(keys, since=since, until=until), 9)
        assert [line["value"] for line in found] == expected


@pytest.mark.parametrize("keys", [None, ["mail"]])
def test_lines_of_a_long_run_are_found_by_their_own_times(history, keys):
    run = add_run(history, START, ended_at=START + 600 * MINUTE)
    for minute in range(600):
        add_row(history, run, minute, str(minute), START + minute * MINUTE)
    wanted = LogFilter(keys, since=START + 120 * MINUTE, until=START + 240 * MINUTE)
    assert count_lines(history, wanted, UNLIMITED) == (120, True)


@pytest.mark.parametrize("keys", [None, ["mail"]])
@pytest.mark.parametrize("size", [1, 4, 50])
def test_each_line_with_a_phrase_is_found_whatever_its_colours_or_row(history, keys, size):
    hit = "\x1b[31mERROR\x1b[0m: database is locked #{}"
    blocks = [[hit.format(n) for n in block] for block in ([0], [1, 2, 3], [4], [5, 6, 7, 8])]
    add_run(history, START, lines=["\nfine\n".join(block) for block in blocks])
    wanted = LogFilter(keys, text="error: database is locked")
    found = all_lines(history, wanted, size)
    assert [line["value"][-1] for line in found] == list("876543210")
    assert [(line["seq"], line["line"]) for line in found[:2]] == [(3, 6), (3, 4)]
    assert count_lines(history, wanted) == (9, True)


def test_the_rows_of_release_0_1_0_read_as_whole_clean_lines(history):
    line = "x" * 16_380 + "needle" + "y" * 20_000
    run = add_run(
        history, START, lines=["1%\r2%", line[:16_384], line[16_384:32_768], line[32_768:]]
    )
    add_row(history, run, 9, "77 bytes of output left out here (limits.output)", START, "ngn")
    assert list(whole_text(history, run))[:2] == ["2%\n", f"{line}\n"]
    assert count_lines(history, LogFilter(text="needle")) == (1, True)
    assert left_out_bytes(history, run) == 77


def test_fires_around_an_outage_are_each_drawn_at_their_time(history):
    for minute in (0, 1):
        add_run(history, START + minute * MINUTE)
    add_run(history, START + 6 * MINUTE, "db/Backup", "failure")  # written before the missed ones
    restart = START + 5 * MINUTE + 50_000
    missed = add_run(history, START + 2 * MINUTE, "mail", "skipped", fires=4, ended_at=restart)
    for minute in (6, 7):
        add_run(history, START + minute * MINUTE)
    times = [START + minute * MINUTE for minute in range(10)]
    cells = TimelineCells(history, times)
    assert (cells.letters("mail"), cells.letters("db/Backup")) == ("sskkkkss-", "------f--")
    assert TimelineCells(history, times[4:]).letters("mail") == "kkss-"
    assert run_in(history, "mail", "skipped", times[4], times[5]) == missed
    halves = [START + 2 * MINUTE + half * 30_000 for half in range(5)]
    assert TimelineCells(history, halves).letters("mail") == "k-k-"


def test_a_busy_task_is_drawn_as_its_runs_say(history):
    rng = random.Random(0)
    times = [START + minute * MINUTE for minute in range(61)]
    statuses = [set() for _ in range(60)]
    for second in range(0, 3600, 5):
        if not 1000 < second < 1500:
            at, status = START + second * 1000, rng.choices(["success", "failure"], [7, 1])[0]
            add_run(history, at, status=status)
            statuses[bisect.bisect(times, at) - 1].add(status[0])
    expected = "".join("b" if len(cell) == 2 else min(cell, default="-") for cell in statuses)
    assert TimelineCells(history, times).letters("mail") == expected


def test_the_work_of_a_search_does_not_grow_with_the_history(tmp_path, monkeypatch):
    monkeypatch.setattr(histories, "UNIQUE_RUNS", 2000)
    monkeypatch.setattr(history_module, "_TIME_SAMPLE_ROWS", 20)
    since, until = START - 240 * MINUTE, START - 120 * MINUTE
    times = range(since, START, 5 * MINUTE)
    reads = [
        lambda history: count_runs(history, RunFilter(None, "failure", since, until), UNLIMITED),
        lambda history: find_runs(history, RunFilter(["backup"], until=until), size=1),
        lambda history: count_lines(history, LogFilter(since=since, until=until), UNLIMITED),
        lambda history: count_lines(history, LogFilter(["backup"], since=since), UNLIMITED),
        lambda history: [
            TimelineCells(history, list(times)).letters(key) for key in history.task_keys()
        ],
    ]
    work = []
    for size in (2000, 20_000):
        histories.build(tmp_path / str(size), size, now=START)
        with contextlib.closing(open_history(str(tmp_path / str(size)))) as opened:
            work.append([instructions(opened, read) for read in reads])
    for small, large in zip(*work, strict=True):
        assert large <= small * 1.5, work


def instructions(history, read):
    ticks = []
    history.db.set_progress_handler(lambda: ticks.append(None), 10)
    read(history)
    return len(ticks)


def test_ngn_runs_takes_a_range_and_counts_it(project):
    with contextlib.closing(histories.create(project.locations.history)) as db:
        for hour in (1, 3, 5, 2, 4):
            at = hour * 60 * MINUTE
            histories.insert(db, "task_runs", task="job", status="failure", scheduled_for=at)
    ends = ["--since", "1970-01-01T02:00Z", "--until", "1970-01-01T04:00Z"]
    done = project.ngn("runs", *ends, "--limit", 1)
    assert done.stdout.splitlines()[1].split()[0] == "4"
    assert "the newest 1 of 2" in done.stderr
    assert "is not after --since" in project.ngn("runs", "--since", "1h", "--until", "2h").stderr
