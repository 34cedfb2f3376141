import random

import pytest

from ngnd.core.problem import InvalidError
from ngnd.core.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "millis", "shown"),
    [
        ("500ms", 500, "500ms"),
        ("30S", 30_000, "30s"),
        ("1h30m", 5_400_000, "1h30m"),
        ("1.5 hours", 5_400_000, "1h30m"),
        (" 2 min ", 120_000, "2m"),
        ("1w 1d", 691_200_000, "8d"),
        ("61.5s", 61_500, "1m1.5s"),
        ("0", 0, "0s"),
    ],
)
def test_durations(text, millis, shown):
    assert parse_duration(text) == millis
    assert format_duration(millis) == shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("30", "30 has no unit; write 30s or 30m"),
        ("1h30", "not a duration"),
        ("-5s", "not a duration"),
        ("", "not a duration"),
        ("1M", "months or minutes"),
        ("2 months", "not a unit"),
        ("0.5ms", "finer"),
        ("99999d", "100 years"),
    ],
)
def test_bad_durations(text, message):
    with pytest.raises(InvalidError, match=message):
        parse_duration(text)


def test_a_formatted_duration_parses_to_the_same_value():
    rng = random.Random(0)
    for _ in range(2000):
        millis = rng.randrange(10 ** rng.randint(1, 12))
        assert parse_duration(format_duration(millis)) == millis


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [
        ("512M", 512 << 20, "512M"),
        ("1.5 GiB", 3 << 29, "1.5G"),
        ("64kb", 65_536, "64K"),
        ("1023", 1023, "1023B"),
        ("1048575B", 1_048_575, "1M"),
    ],
)
def test_sizes(text, size, shown):
    assert parse_size(text) == size
    assert format_size(size) == shown


@pytest.mark.parametrize("text", ["", "M", "-1M", "5 bananas", "50%", "9999P"])
def test_bad_sizes(text):
    with pytest.raises(InvalidError):
        parse_size(text)
