"""The fields that name dates and times, and files of dates as people save them."""

import json
import os
import random
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from ngnd.core import words
from ngnd.core.cron import zones
from ngnd.core.triggers.registry import calendar_from_label
from tests.support import wait_for


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def upcoming(task, after="2030-12-20T00:00Z", count=20):
    blackout = task.blackout and task.blackout.to_json()
    rebuilt = calendar_from_label(task.timing.label, task.timezone, blackout)
    at, found = ms(after), []
    while len(found) < count and (fire := task.calendar.first_after(at)) is not None:
        assert rebuilt.first_after(at) == fire
        found.append(f"{datetime.fromtimestamp((at := fire) // 1000, UTC):%m-%d %H:%M}")
    return found


@pytest.mark.parametrize(
    ("fields", "fires"),
    [
        ("at: 2030-12-24 18:00\ntimezone: Asia/Tokyo", ["12-24 09:00"]),
        ("at: [2030-12-25, 2030-12-24t18:00+01:00]", ["12-24 17:00", "12-25 00:00"]),
        ("at: 2031-03-30 02:30\ntimezone: Europe/Berlin", ["03-30 01:00"]),
        ("at: 2031-10-26 02:30\ntimezone: Europe/Berlin", ["10-26 00:30"]),
        (
            "calendar: [2030-12-24 9:00 Asia/Tokyo, 2030-12-24, 2030-12~1]",
            ["12-24 00:00", "12-31 00:00"],
        ),
        (
            "schedule: ['@daily', 0 9 * * *]\nactive: {from: 2030-12-30, until: 2030-12-30}",
            ["12-30 00:00", "12-30 09:00"],
        ),
        (
            "every: 1d\nactive: {until: 2030-12-27 00:00}\n"
            "except: [2030-12-24..2030-12-25, Sat..Sun]",
            ["12-23 00:00", "12-26 00:00"],
        ),
        ("schedule: 0 3 * * SAT\nexcept: Sat 02:00-06:00", []),
    ],
)
def test_fires_are_where_the_fields_say(task, fields, fires):
    assert upcoming(task(f"command: x\n{fields}\n")) == fires


def test_at_runs_however_late_unless_the_task_itself_says_otherwise(task):
    at = "command: x\nat: 2030-01-01\n"
    assert task(at, settings="defaults: {catch_up: none, grace: 5s}").catch_up == "all"
    assert task(f"{at}grace: 1h\n").catch_up == "none"


def test_weekly_windows_follow_the_wall_clock(task):
    rng, zone = random.Random(5), ZoneInfo("Europe/Berlin")
    days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
    for _ in range(25):
        hours = [hour for hour in range(24) if hour != 2]  # the clock changes in that one
        windows = [(rng.randrange(7), *rng.sample(hours, 2)) for _ in range(3)]
        listed = ", ".join(f"{days[day]} {start}:00-{end}:00" for day, start, end in windows)
        loaded = task(f"command: x\nevery: 30m\ntimezone: {zone}\nexcept: [{listed}]\n")
        left_out = {
            (day * 24 + start + hour) % 168
            for day, start, end in windows
            for hour in range((end - start) % 24)
        }
        first = datetime.fromisoformat(rng.choice(["2030-03-25T00:00Z", "2030-10-21T00:00Z"]))
        times = [(first + timedelta(minutes=30 * step)).astimezone(zone) for step in range(1, 600)]
        expected = [
            int(t.timestamp()) * 1000 for t in times if t.weekday() * 24 + t.hour not in left_out
        ]
        at = after = int(first.timestamp()) * 1000
        assert [at := loaded.calendar.first_after(at) for _ in expected] == expected
        assert [loaded.calendar.last_until(fire - 1) for fire in expected[1:]] == expected[:-1]
        assert loaded.calendar.count(after, at) == len(expected)


WITH_FILE = "command: x\nschedule: '@daily'\nexcept: {file: days.txt}\n"


@pytest.mark.parametrize(
    "content",
    [
        b"2030-12-24\n2030-12-25\n",
        b"\xef\xbb\xbf2030-12-24\r\n\r\n 2030-12-25 ",
        b"2030-12-25\r2030-12-24\r2030-12-24\r",
        b"# holidays\n2030-12-24 # Heiligabend\n2030-12-25 # No\xebl\n",
        b'Date;Name\n"2030-12-24";Eve\n2030-12-25;"Day, first"\n;\n',
        b"2030/12/24\tEve\n2030.12.25 00:00:00,Day\n",
        "2030\u201312\u201324\xa0.. 2030-12-25\n".encode(),
        b"2030-12-24 - 2030-12-25\n",
    ],
)
def test_a_file_of_dates_loads_the_same_however_it_was_saved(task, tmp_path, content):
    (tmp_path / "days.txt").write_bytes(content)
    assert upcoming(task(WITH_FILE), "2030-12-22T12:00Z", 2) == ["12-23 00:00", "12-26 00:00"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"2030-12-24\n01/02/2031\n", "line 2: '01/02/2031': day and month could be either way"),
        (b"2030-02-30\n", "no such date"),
        (b"2030-12-24,2030-12-25\n", "has a second date"),
        (b"2030-12-24 Eve\n", "a # before any note"),
        (b"2030-12-26..2030-12-24\n", "ends before it starts"),
        (b"Dec 24\n2030-12-25\n", "line 1"),
        (b"Name,Date\nEve,2030-12-24\n", "must be in the first column"),
        (b"47841\n", "is not a date"),
        ("2030-12-24\n".encode("utf-16"), "UTF-16"),
        (b"", "is empty"),
        (b"2030-12-24\n" * 10_001, "over 10,000 dates"),
        (None, "No such file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_read_names_the_cause(problem, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "days.txt").write_bytes(content)
    found = problem(WITH_FILE)
    assert (found.field, found.line) == ("except", 3)
    assert cause in found.message


def test_a_changed_file_applies_and_a_broken_one_keeps_its_last_good_dates(project):
    def next_day():
        return project.ngn("next", "job", "--after", "2030-12-23T12:00", "--count", "1").stdout

    project.write("days.txt", "2030-12-24\n")
    project.write("tasks/job.yaml", WITH_FILE)
    project.start()
    assert "2030-12-25" in next_day()
    project.write("days.txt", "2030-12-24..2030-12-26\n")
    before = project.rows("SELECT blackout FROM tasks")
    wait_for(lambda: project.rows("SELECT blackout FROM tasks") != before)
    project.stop()
    project.write("days.txt", "soon\n")
    project.start()
    assert "2030-12-27" in next_day()
    assert "days.txt: line 1" in project.ngn("status").stdout


def test_local_is_the_hosts_zone(task, monkeypatch):
    monkeypatch.setattr(zones, "host_zone", lambda: "Asia/Tokyo")
    assert task("command: x\nschedule: '@daily'\ntimezone: Local\n").timezone == "Asia/Tokyo"


@pytest.mark.parametrize(("reader", "suffix"), [("UTC", ""), ("Europe/London", " (UTC)")])
def test_utc_is_named_to_a_reader_in_another_zone(task, monkeypatch, reader, suffix):
    stored = task("command: x\nschedule: '@daily'\n").schedule_words
    with monkeypatch.context() as patch:
        patch.setenv("TZ", reader)
        time.tzset()
        shown = words.for_reader(stored), words.schedule("*/5 * * * *", "UTC")
    time.tzset()
    assert shown == (f"every day at 00:00{suffix}", "every 5 minutes")


def test_listing_tasks_imports_no_trigger(project):
    project.write("tasks/job.yaml", "command: x\ncalendar: Mon 09:00\n")
    project.start()
    wait_for(lambda: project.rows("SELECT key FROM tasks"))
    result = project.ngn("list", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "at 09:00, on Monday" in result.stdout
    assert "ngnd.core.words" in result.stderr
    assert "ngnd.core.triggers" not in result.stderr


def test_next_tries_a_calendar_expression_that_ends(project):
    when = [
        "--calendar",
        "2030-12-24,25 09:00",
        "--timezone",
        "Asia/Tokyo",
        "--after",
        "2030-01-01",
    ]
    fires = json.loads(project.ngn("next", *when, "--json", check=True).stdout)
    assert fires == ["2030-12-24T09:00:00+09:00", "2030-12-25T09:00:00+09:00"]


def test_check_warns_of_schedules_that_mislead(project):
    project.write("tasks/monday.yaml", "command: 'true'\nschedule: 0 0 9 1-7 * MON\n")
    project.write("tasks/past.yaml", "command: 'true'\nat: 2020-01-01 09:00\n")
    warnings = project.ngn("check", check=True).stderr
    assert "also on every Monday" in warnings
    assert "MON#1" in warnings
    assert "past.yaml:2: at: 2020-01-01 09:00 (UTC) is past" in warnings


def test_check_warns_of_a_task_whose_every_fire_is_left_out(project):
    cases = {
        "window": "schedule: 0 3 * * SAT\nexcept: Sat 02:00-06:00",
        "ended": "after: fine\nactive: {until: 2020-01-01}",
        "fine": "schedule: 0 3 * * *\nexcept: Sat 02:00-06:00",
    }
    for key, fields in cases.items():
        project.write(f"tasks/{key}.yaml", f"command: 'true'\n{fields}\n")
    warnings = project.ngn("check", check=True).stderr
    assert "window.yaml:2: schedule: will not fire again" in warnings
    assert "ended.yaml:2: after: will not fire again" in warnings
    assert "fine.yaml" not in warnings
