"""Each kind of trigger: its stored label, its words, and how a new kind is added."""

import subprocess
import sys
from pathlib import Path

import pytest

from ngnd.core import words
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.cron import CronTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.triggers.reboot import RebootTrigger
from ngnd.core.triggers.registry import calendar_from_label, trigger_from_label

ZONE = "Asia/Tokyo"
# The labels are those that release 0.1.0 stored.
WITH_FIXED_TIMES = [
    ("every: 90m", IntervalTrigger(5_400_000), "every 1h30m", "every 1h30m"),
    ("every: 1500ms", IntervalTrigger(1500), "every 1.5s", "every 1.5s"),
    (
        'schedule: " 0  3 * * MON"',
        CronTrigger("0 3 * * MON", ZONE),
        "0 3 * * MON",
        "at 03:00, on Monday (Asia/Tokyo)",
    ),
    ('schedule: "@Daily"', CronTrigger("@Daily", ZONE), "@Daily", f"every day at 00:00 ({ZONE})"),
]
WITHOUT_FIXED_TIMES = [
    (
        "every: {interval: 5m, from: end}",
        IntervalFromEndTrigger(300_000),
        "every 5m from end",
        "every 5m from end",
    ),
    ("after: [a, b, c]", AfterTrigger(("a", "b", "c")), "after a, b, c", "after a, b, c"),
    ('schedule: "@Reboot"', RebootTrigger(), "@reboot", "once per boot"),
    ('schedule: "@manual"', ManualTrigger(), "@manual", "only when triggered"),
]


@pytest.mark.parametrize(
    ("field", "trigger", "label", "in_words"), WITH_FIXED_TIMES + WITHOUT_FIXED_TIMES
)
def test_a_trigger_has_a_label_that_gives_it_back(load, field, trigger, label, in_words):
    upstream = "".join(f"---\n{{key: {key}, every: 1h, command: x}}\n" for key in "abc")
    tasks, problems = load(f"key: job\n{field}\ntimezone: {ZONE}\ncommand: x\n{upstream}")
    assert problems == []
    assert [task.timing for task in tasks if task.key == "job"] == [trigger]
    assert trigger.label == label
    assert trigger_from_label(label, ZONE) == trigger
    assert words.schedule(label, ZONE) == in_words


def test_only_fixed_times_make_a_calendar():
    for _, trigger, label, _ in WITH_FIXED_TIMES:
        assert calendar_from_label(label, ZONE).first_after(0) == trigger.calendar.first_after(0)
    for _, trigger, label, _ in WITHOUT_FIXED_TIMES:
        assert trigger.calendar is None
        assert calendar_from_label(label, ZONE) is None


def test_triggers_that_fire_differently_are_not_equal():
    assert CronTrigger("0 3 * * *", ZONE) != CronTrigger("0 3 * * *")
    assert AfterTrigger(("a, b",)) != AfterTrigger(("a", "b"))
    assert IntervalTrigger(1000) != IntervalFromEndTrigger(1000)


def test_a_label_that_this_host_cannot_use_has_no_calendar():
    assert words.schedule("at full moon", "UTC") == "at full moon"
    assert calendar_from_label("at full moon") is None
    assert calendar_from_label("0 3 * * *", "Mars/Olympus") is None


NEW_KIND = """
from ngnd.core.triggers.registry import register
from tests.support.toy_trigger import UntilSuccessTrigger

register(UntilSuccessTrigger)

from ngnd.core import locations, words
from ngnd.core.definitions.json_schema import json_schema
from ngnd.sources.check import check
from ngnd.sources.settings_file import load_settings
from tests.support.simulation import START, Simulation

(task,), (problem,) = check(load_settings(locations.project({project!r})))
assert (problem.field, problem.message) == ("until_success", "cannot go with every; keep one")
assert "until_success" in json_schema()["definitions"]["task"]["properties"]
assert words.schedule(task.timing.label, "UTC") == "every 5000 ms until it succeeds"

sim = Simulation()
outcomes = iter([False, False, True])
sim.behave = lambda start: (1000, next(outcomes))
sim.define(task)
sim.start().advance(60_000)
rows = sim.rows()
assert [row.status for row in rows] == ["failure", "failure", "success"], rows
waits_from = [START, rows[0].ended_at, rows[1].ended_at]
assert [row.scheduled_for for row in rows] == [since + 5000 for since in waits_from]
"""


def test_a_new_kind_takes_one_module_and_one_line(tmp_path):
    """In a process of its own, since a kind is registered before `FIELDS` is imported."""
    (tmp_path / "ngn.yaml").touch()
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/good.yaml").write_text("until_success: 5s\ncommand: x\n")
    (tmp_path / "tasks/bad.yaml").write_text("every: 1h\nuntil_success: 5s\ncommand: x\n")
    program = NEW_KIND.format(project=str(tmp_path))
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_describing_a_label_imports_nothing_slow():
    """`ngn list` does it for every task."""
    program = (
        "import sys; before = set(sys.modules); from ngnd.core import words;"
        "words.schedule('0 3 L * *', 'Asia/Tokyo'); print(*set(sys.modules) - before)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "ngnd.core.triggers.cron" in imported
    assert not {"croniter", "dataclasses", "urllib.parse", "zoneinfo"}.intersection(imported)
