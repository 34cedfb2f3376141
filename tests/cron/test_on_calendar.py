"""systemd's calendar expressions, with `systemd-analyze calendar` as the oracle."""

import os
import random
import re
import shutil
import subprocess
from datetime import UTC, datetime

import pytest

from ngnd.core.cron.expression import parse_cron
from ngnd.core.cron.on_calendar import parse_on_calendar
from ngnd.core.problem import InvalidError
from ngnd.core.triggers.on_calendar import OnCalendarTrigger
from tests.support import need

DAYS = ["Mon", "tue", "Wednesday", "THU", "Fri", "Sat", "Sunday"]
WORDS = [
    "minutely",
    "hourly",
    "Daily",
    "weekly",
    "monthly",
    "yearly",
    "annually",
    "quarterly",
    "semiannually",
]
ZONES_WITHOUT_CHANGES = ["UTC", "utc", "Asia/Tokyo", "Asia/Kolkata", "America/Lima"]
FIRES = 6


def component(rng, low, high):
    def item():
        first, last = sorted(rng.sample(range(low, high + 1), 2))
        step = rng.randint(1, max(1, (high - low) // 3))
        forms = [f"{first}", f"{last:02}", f"{first}..{last}", f"{first}..{last}/{step}"]
        return rng.choice([*forms, f"{first}/{step}"])

    return "*" if rng.random() < 0.4 else ",".join(item() for _ in range(rng.choice([1, 1, 2, 3])))


def expression(rng):
    if rng.random() < 0.02:
        return rng.choice([*WORDS, f"@{rng.randrange(2 * 10**9, 3 * 10**9)}"])
    parts = []
    if rng.random() < 0.4:
        first, last = sorted(rng.sample(range(7), 2))
        parts.append(
            DAYS[first] + rng.choice(["..", ",", "-"]) + DAYS[last] + rng.choice(["", ",Sun"])
        )
    if rng.random() < 0.7:
        # systemd refuses a list that counts further back than this, with three days less per item.
        year = rng.choice(["", "*-", component(rng, 2028, 2040) + "-", f"{rng.randint(28, 40)}-"])
        day = "~" + component(rng, 1, 22) if rng.random() < 0.25 else "-" + component(rng, 1, 31)
        parts.append(year + component(rng, 1, 12) + day)
    if not parts or rng.random() < 0.8:
        time = [component(rng, 0, 23), component(rng, 0, 59), component(rng, 0, 59)]
        parts.append(":".join(time[: rng.choice([2, 3])]))
    if rng.random() < 0.1:
        parts.append(rng.choice(ZONES_WITHOUT_CHANGES))
    return " ".join(parts)


def systemd_fires(expressions, base_s):
    """The next fires of each expression that systemd accepts, in ms."""
    command = ["systemd-analyze", "calendar", f"--iterations={FIRES}", f"--base-time=@{base_s}"]
    env = os.environ | {"TZ": "UTC", "LC_ALL": "C"}
    # A marker after each, since systemd prints nothing on stdout for one that it refuses.
    marked = [each for one in expressions for each in (one, "1999-01-01")]
    output = subprocess.run([*command, *marked], env=env, capture_output=True, text=True).stdout
    blocks = re.split(r" *Original form: 1999-01-01\n.*\n.*never\n", output)[:-1]
    return {
        one: [
            int(datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp()) * 1000
            for time in re.findall(r"(?:Next elapse|#\d+): \w+ (\S+ \S+) UTC", block)
        ]
        for one, block in zip(expressions, blocks, strict=True)
        if "Normalized form" in block
    }


def fires(calendar, after, count=FIRES):
    found = []
    while len(found) < count and (after := calendar.first_after(after)) is not None:
        found.append(after)
    return found


def test_seeded_expressions_agree_with_systemd():
    need(shutil.which("systemd-analyze"), "systemd-analyze is the oracle")
    rng, compared, differences = random.Random(16), 0, []
    for _ in range(25):
        base_s = rng.randrange(1_800_000_000, 2_000_000_000)
        expressions = [expression(rng) for _ in range(100)]
        expected = systemd_fires(expressions, base_s)
        for one in expressions:
            try:
                ours = fires(parse_on_calendar(one), base_s * 1000)
            except InvalidError as error:
                ours = [] if "never comes" in str(error) else None
            compared += one in expected
            if ours != expected.get(one):
                differences.append((one, base_s, ours, expected.get(one)))
    assert differences == []
    assert compared >= 2000


@pytest.mark.parametrize(
    ("calendar", "cron"),
    [("02:30", "30 2 * * *"), ("*:0/30", "*/30 * * * *"), ("02:*", "* 2 * * *")],
)
@pytest.mark.parametrize("day", ["2030-03-30", "2030-10-26"])
def test_clock_changes_are_treated_as_for_cron(calendar, cron, day):
    start = int(datetime.fromisoformat(f"{day}T12:00Z").timestamp()) * 1000
    expected = fires(parse_cron(cron, "Europe/Berlin"), start, 130)
    assert fires(parse_on_calendar(calendar, "Europe/Berlin"), start, 130) == expected
    assert fires(parse_on_calendar(f"{calendar} Europe/Berlin"), start, 130) == expected


def test_an_expression_with_years_begins_and_ends():
    calendar = parse_on_calendar("2030,2190-01-01 Europe/Berlin")
    first, last = fires(calendar, 0)
    assert datetime.fromtimestamp(first // 1000, UTC) == datetime(2029, 12, 31, 23, tzinfo=UTC)
    assert calendar.last_until(first - 1) is None
    assert calendar.last_until(last - 1) == first
    assert calendar.last_until(1 << 46) == last


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("0 3 * * *", "goes in schedule"),
        ("*:*/15", "write 0/15"),
        ("*:0/90", "use every"),
        ("Sat..Mon", "runs backward"),
        ("Mon, Tue", "weekdays come first"),
        ("dayly", "neither a weekday"),
        ("25:00", "out of range"),
        ("*-02-30", "never comes"),
        ("*:*:0/0.5", "must be whole"),
        ("daily Europe/Berln", "did you mean Europe/Berlin"),
        ("1" * 1001, "over 1000 characters"),
    ],
)
def test_a_bad_expression_is_explained(text, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        parse_on_calendar(text)


def test_any_text_is_read_or_refused():
    rng = random.Random(1)
    pieces = [*"*-~:,/ @.", "..", "1", "07", "2030", "Mon", "UTC", "daily", "é", "²"]
    for _ in range(5000):
        try:
            trigger = OnCalendarTrigger(("".join(rng.choices(pieces, k=rng.randint(1, 7))),))
        except InvalidError:
            continue
        assert trigger.describe()


@pytest.mark.parametrize(
    ("text", "in_words"),
    [
        ("Mon..Fri 09:00", "at 09:00, on Monday to Friday"),
        ("*-*~1 23:00", "at 23:00, on the last day of the month"),
        ("2030-02~03", "at 00:00, on the 3rd day from the end of February, in 2030"),
    ],
)
def test_an_expression_is_put_in_words(text, in_words):
    assert OnCalendarTrigger((text,)).describe() == in_words
