import calendar
import random
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from ngnd.core.cron.expression import check_zone, parse_cron
from ngnd.core.problem import InvalidError

LINES = Path(__file__).with_name("schedules.tsv").read_text().splitlines()[1:]


def instant(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def assert_fires(cron, after, fires):
    for index, (before, fire) in enumerate(zip([after, *fires], fires, strict=False)):
        assert cron.first_after(before) == cron.first_after(fire - 1) == fire
        assert cron.last_until(fire) == cron.last_until(fire + 999) == fire
        assert cron.count(after, fire - 1) == index
        assert cron.count(after, fire) == index + 1
        assert cron.count(before, fire) == cron.count(fire - 1, fire) == 1
        assert cron.last_until(fire - 1) == before if index else cron.last_until(fire - 1) <= after


@pytest.mark.parametrize("line", LINES, ids=lambda line: " ".join(line.split("\t")[:2]))
def test_the_fires_in_the_table_of_schedules(line):
    expression, zone, after, fires = line.split("\t")
    assert_fires(parse_cron(expression, zone), instant(after), list(map(instant, fires.split())))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 0 30 2 *", "never comes"),
        ("0 0 */31 * 5#2", "never comes"),
        ("* * * *", "4 fields; write five"),
        ("", "0 fields"),
        ("Daily", 'write "@daily"'),
        ("02:30", "use the field calendar"),
        ("Mon 9:00", "use the field calendar"),
        ("0 0 0 * * * 2027", "no field for the year"),
        ("60 * * * *", "minute 60 is out of range; use 0 to 59"),
        ("0 24 * * *", "hour 24 is out of range"),
        ("0 0 0 * *", "day of month 0 is out of range"),
        ("0 0 * * 8", "use 0 to 7"),
        ("*/0 * * * *", "step '0'"),
        ("*/90 * * * *", "every: 90m"),
        ("0 22-2 * * *", "22-23,0-2"),
        ("0 0 * * FUNDAY", "Sun to Sat"),
        ("0 0 * * 5#6", "#1 to #5"),
        ("0 0 ? * 1", r"write \*"),
        ("1, * * * *", "stray"),
        ("\N{SUPERSCRIPT TWO} * * * *", "not a valid minute"),
        ("@fortnightly", "@weekly"),
        ("@every 5m", "every: 5m"),
        ("5m", "every: 5m"),
        ("1," * 600 + "1 * * * *", "over 1000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_expression_is_refused(expression, message):
    with pytest.raises(InvalidError, match=message):
        parse_cron(expression)


@pytest.mark.parametrize("name", ["Europe/Berln", "europe/berlin", "Berlin"])
def test_nearest_zone_is_suggested(name):
    with pytest.raises(InvalidError, match="did you mean Europe/Berlin"):
        parse_cron("0 0 * * *", name)


@pytest.mark.parametrize(
    "name",
    ["", "localtime", "Europe", "/etc/passwd", "../x", "zone.tab", "a\0", "UTC+2", "x" * 999],
)
def test_a_name_that_is_no_zone_is_refused(name):
    with pytest.raises(InvalidError, match="IANA name"):
        check_zone(name)


@pytest.mark.parametrize("name", ["CEST", "AEST", "EEST"])
def test_an_abbreviation_is_not_taken_for_a_misspelling_of_another(name):
    with pytest.raises(InvalidError, match="IANA name"):
        check_zone(name)


def test_times_that_always_fall_in_the_gap_are_refused():
    with pytest.raises(InvalidError, match="skips"):
        parse_cron("*/30 2 * 3 SUN#2", "America/New_York")


def test_ten_years_of_seconds_are_counted():
    start, end = instant("2027-01-01T00:00Z"), instant("2037-01-01T00:00Z")
    assert parse_cron("* * * * * *", "Europe/Berlin").count(start, end) == (end - start) // 1000
    assert parse_cron("30 2 * * *", "Europe/Berlin").count(start, end) == 3653
    assert parse_cron("* * * * * *").count(end, start) == 0


def test_the_end_of_the_calendar_has_no_fire():
    assert parse_cron("@daily", "Asia/Tokyo").first_after(instant("9999-12-31T00:00Z")) is None


def random_field(rng, low, high):
    """A field's text, and the values that it means."""
    first, last = sorted(rng.choices(range(low, high + 1), k=2))
    step = rng.randint(1, high // 2)
    some = rng.sample(range(low, high + 1), 3)
    text, values = rng.choice(
        [
            ("*", range(low, high + 1)),
            (f"*/{step}", range(low, high + 1, step)),
            (f"{first}", [first]),
            (f"{first}-{last}", range(first, last + 1)),
            (f"{first}-{last}/{step}", range(first, last + 1, step)),
            (",".join(map(str, some)), some),
        ]
    )
    return text, set(values)


CHANGES = [
    ("Europe/Berlin", "2027-03-28T01:00Z"),
    ("Europe/Berlin", "2027-10-31T01:00Z"),
    ("America/Santiago", "2027-09-05T04:00Z"),
    ("America/Santiago", "2027-04-04T03:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),
    ("Antarctica/Troll", "2027-10-31T01:00Z"),
    ("Pacific/Apia", "2011-12-30T10:00Z"),
    ("Asia/Kathmandu", "2027-01-01T00:00Z"),
]


@pytest.mark.parametrize(("zone", "change"), CHANGES)
def test_agrees_with_a_cron_that_wakes_each_minute(zone, change):
    rng = random.Random(zone + change)
    ticks = [instant(change) + minute * 60_000 for minute in range(-300, 1500)]
    walls = [datetime.fromtimestamp(t / 1000, ZoneInfo(zone)).replace(tzinfo=None) for t in ticks]
    for _ in range(30):
        minute, minutes = random_field(rng, 0, 59)
        hour, hours = random_field(rng, 0, rng.choice([3, 23]))
        if hour.startswith("*"):
            hours = set(range(0, 24, int(hour[2:] or 1)))
        fires, reached = [], walls[0]
        for tick, wall in zip(ticks[1:], walls[1:], strict=True):
            due = [wall] if "*" in minute + hour else []
            while reached < wall and "*" not in minute + hour:
                reached += timedelta(minutes=1)
                due.append(reached)
            if any(at.minute in minutes and at.hour in hours for at in due):
                fires.append(tick)
        cron = parse_cron(f"{minute} {hour} * * *", zone)
        assert_fires(cron, ticks[0], fires[:400])
        for _ in range(20):
            low, high = sorted(rng.sample(ticks, 2))
            assert cron.count(low, high) == sum(low < fire <= high for fire in fires)


@pytest.mark.parametrize("seed", range(60))
def test_agrees_with_trying_every_day(seed):
    rng = random.Random(seed)
    (day, days), (month, months), (weekday, weekdays) = (
        random_field(rng, *bounds) for bounds in ((1, 31), (1, 12), (0, 6))
    )
    last_day, named, week = (
        rng.random() < 0.3,
        rng.randrange(7),
        rng.choice([*"12345L", "", "", ""]),
    )
    day += ",L" * last_day
    weekday += f",{named}#{week}" if week else ""
    fires = []
    for offset in range(1, 1500):
        at = date(2027, 1, 1) + timedelta(offset)
        left = calendar.monthrange(at.year, at.month)[1] - at.day
        nth = week == str((at.day + 6) // 7) or (week == "L" and left < 7)
        by_date = at.day in days or (last_day and left == 0)
        by_weekday = at.isoweekday() % 7 in weekdays or (nth and at.isoweekday() % 7 == named)
        combine = all if "*" in day + weekday else any
        if at.month in months and combine([by_date, by_weekday]):
            fires.append(int(datetime(at.year, at.month, at.day, tzinfo=UTC).timestamp() * 1000))
    cron, start = parse_cron(f"0 0 {day} {month} {weekday}"), instant("2027-01-01T00:00Z")
    assert_fires(cron, start, fires[:100])
    assert cron.count(start, start + 1499 * 86_400_000) == len(fires)


def test_any_text_is_a_schedule_or_a_clear_error():
    rng = random.Random(1)
    pieces = [*"**,-/#L017", "31", "mon", "feb", "99"]
    accepted = 0
    for _ in range(5000):
        fields = ["*"] * 6
        fields[rng.randrange(6)] = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        try:
            cron = parse_cron(" ".join(fields))
        except InvalidError:
            continue
        accepted += 1
        assert cron.last_until(0) <= 0 < cron.first_after(0)
    assert accepted > 100
