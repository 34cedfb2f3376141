"""Parameters' values and patterns, and the times that a run can be for."""

import random
import re
from datetime import datetime

import pytest

from ngnd.core import patterns
from ngnd.core.cron.expression import parse_cron
from ngnd.core.params import Param, bind_params
from ngnd.core.problem import InvalidError
from ngnd.core.run_times import iso_time, parse_for_time, parse_span

ATOMS = ["a", "b", "É", ".", "[ab]", "[^a]", r"\w", r"\d", r"\s", "^", "$", r"\b", r"\Z", ""]


def random_pattern(rng, depth=3):
    if depth == 0:
        return rng.choice(ATOMS)
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "*?", "{2}", "{0,2}", "{2,}"])
    forms = [
        left + right,
        f"({left}|{right})",
        f"(?:{left}){repeat}",
        f"(?i:{left})",
        f"(?s:{left})",
    ]
    return rng.choice(forms)


def test_a_pattern_matches_what_python_matches():
    rng, matched = random.Random(0), 0
    for _ in range(600):
        pattern = rng.choice(["", "", "(?i)", "(?a)"]) + random_pattern(rng)
        for _ in range(8):
            value = "".join(rng.choices("aaabAéÉ1 \n", k=rng.randrange(4)))
            expected = re.fullmatch(pattern, value) is not None
            assert patterns.matches(pattern, value) == expected, (pattern, value)
            matched += expected
    assert matched > 300


def test_a_flag_applies_to_its_own_group_alone():
    assert not patterns.matches(r"\w(?a:\w)", "aé")
    assert patterns.matches(r"(?a:\w)\w", "aé")


@pytest.mark.parametrize(
    "pattern", ["(a+)+b", "(a|aa)*b", "(a*)*b", "(.*a){20}b", "(a?){200}a{200}b"]
)
def test_a_pattern_that_would_backtrack_for_years_is_answered(pattern):
    assert not patterns.matches(pattern, "a" * 200)


def test_the_longest_value_can_be_checked_and_endless_work_is_refused():
    Param("NAME", pattern=r"[a-z_]+(\.[a-z]+)*").check("a" * 4096)
    with pytest.raises(InvalidError, match="takes too long"):
        patterns.matches("((.|a{300}){2})*c", "a" * 4096)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "DAY is required"),
        ({"DAY": "1", "db": "x"}, "no parameter db; did you mean DB?"),
        ({"DAY": "1", "PATH": "x"}, "it has DB, DAY"),
        ({"DAY": "1", "DB": "shop\n"}, "must match"),
        ({"DAY": "1", "DB": "shop; rm"}, "must match"),
        ({"DAY": "a\0b"}, "NUL"),
        ({"DAY": "\udcff"}, "UTF-8"),
        ({"DAY": "é" * 2049}, "over 4,096 bytes"),
    ],
)
def test_bad_values_are_refused(given, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        bind_params([Param("DB", "shop", pattern="[a-z]+"), Param("DAY")], given)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-01-31", "2026-01-31T02:30:00+01:00"),
        ("2026-03-29", "2026-03-29T03:00:00+02:00"),
        ("2026-10-25", "2026-10-25T02:30:00+02:00"),
        ("2026-10-25T02:30", "2026-10-25T02:30:00+02:00"),
        (" 2026-07-01 12:00 ", "2026-07-01T12:00:00+02:00"),
        ("2026-07-01t23:00z", "2026-07-02T01:00:00+02:00"),
    ],
)
def test_a_time_is_read_in_the_tasks_zone_and_a_date_means_its_fire(text, expected):
    zone = "Europe/Berlin"
    assert iso_time(parse_for_time(text, zone, parse_cron("30 2 * * *", zone)), zone) == expected


def test_a_date_without_a_fire_means_its_midnight_and_spans_its_whole_day():
    midnight = datetime.fromisoformat("2026-03-29T00:00+01:00").timestamp() * 1000
    assert parse_for_time("2026-03-29", "Europe/Berlin", None) == midnight
    assert parse_span("2026-03-29", "Europe/Berlin") == (midnight, midnight + 23 * 3_600_000 - 1)


@pytest.mark.parametrize("text", ["2026-03-29T02:30", "2026-02-30", "tuesday", "", "0001-01-01"])
def test_a_time_that_does_not_exist_is_refused(text):
    with pytest.raises(InvalidError):
        parse_span(text, "Europe/Berlin")
