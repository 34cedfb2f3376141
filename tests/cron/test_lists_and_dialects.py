"""Lists of expressions, the nearest weekday, and expressions that do not mean what they seem to."""

import calendar
import random
from datetime import UTC, date, datetime

import pytest

from ngnd.core.cron.description import describe
from ngnd.core.cron.expression import parse_cron
from ngnd.core.cron.union import CronUnion
from ngnd.core.problem import InvalidError
from ngnd.core.triggers.cron import CronTrigger

DAY = 86_400_000


def ms(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) * 1000


def fires_in(fires, after, until):
    found = []
    while (after := fires.first_after(after)) is not None and after <= until:
        found.append(after)
    return found


@pytest.mark.parametrize("term", ["LW", "1W", "15w", "30W", "31W"])
def test_w_is_the_nearest_weekday_within_the_month(term):
    expected = []
    for year, month in ((year, month) for year in range(2028, 2036) for month in range(1, 13)):
        length = calendar.monthrange(year, month)[1]
        wanted = length if term == "LW" else int(term[:-1])
        weekdays = [day for day in range(1, length + 1) if date(year, month, day).weekday() < 5]
        if wanted <= length:
            nearest = min(weekdays, key=lambda day: abs(day - wanted))
            expected.append(ms(f"{year}-{month:02}-{nearest:02}"))
    cron = parse_cron(f"0 0 {term} * *")
    assert fires_in(cron, ms("2028-01-01") - 1, ms("2036-01-01") - 1) == expected


def test_w_is_put_in_words():
    assert describe("0 0 LW * *") == "at 00:00, on the last weekday of the month"
    assert describe("0 0 15W * *") == "at 00:00, on the weekday nearest the 15th of the month"


def test_a_list_has_each_fire_of_its_expressions_once():
    rng = random.Random(3)
    pool = [
        "*/20 * * * *",
        "30 2 * * *",
        "0,30 1-3 * * *",
        "15 */7 2 * * *",
        "0 3 * * SUN",
        "@hourly",
    ]
    for _ in range(60):
        zones = ["UTC", "Europe/Berlin", "Australia/Lord_Howe"]
        parts = [parse_cron(one, rng.choice(zones)) for one in rng.sample(pool, 3)]
        after = ms(rng.choice(["2030-03-29", "2030-10-25", "2030-04-05"])) + rng.randrange(2 * DAY)
        until = after + rng.randrange(DAY // 20, 4 * DAY)
        expected = sorted({fire for part in parts for fire in fires_in(part, after, until)})
        union = CronUnion(parts)
        assert fires_in(union, after, until) == expected
        assert union.count(after, until) == len(expected)
        assert not expected or union.last_until(until) == expected[-1]


def test_years_of_overlapping_seconds_are_counted():
    union = CronUnion([parse_cron("*/2 * * * * *"), parse_cron("*/3 * * * * *")])
    assert union.count(0, 1000 * DAY) == 1000 * 86_400 * 2 // 3


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("0 2 * * ? *", ['AWS\'s dialect, write "0 2 * * *"']),
        ("cron(0 2 ? * 2-6 *)", ['AWS\'s dialect, write "0 2 * * MON-FRI"']),
        ("0 2 ? * 6#3 2030", ['write "0 2 * * FRI#3", and give the years (2030) in active']),
        (
            "0 0 15 ? * 1",
            ['Quartz\'s dialect, write "0 0 15 * * SUN"', 'Monday, write "0 0 15 * * 1"'],
        ),
        ("0 0 15 ? * 6L *", ['Quartz\'s dialect, write "0 0 15 * * FRIL"']),
        ("0 0 1 ? ? *", ["AWS's", "Quartz's"]),
    ],
)
def test_another_dialect_is_named_and_translated(expression, advice):
    with pytest.raises(InvalidError) as refusal:
        parse_cron(expression)
    for part in advice:
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("expression", "offer"),
    [
        ("0 0 9 1-7 * MON", "MON#1"),
        ("0 9 15-21 * 5", "FRI#3"),
        ("0 9 25-31 * 0", "SUN#L"),
        ("0 9 1-7 * *", None),
        ("0 9 1,15 * 5", None),
    ],
)
def test_a_week_of_dates_with_a_weekday_gets_a_warning(expression, offer):
    warnings = list(CronTrigger(expression).warnings(0))
    assert [offer in text and "also on every" in text for text in warnings] == [True] * bool(offer)
