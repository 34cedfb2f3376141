import random

from ngnd.core.cron.expression import parse_cron
from ngnd.core.timing import Every
from ngnd.engine.almanac import Almanac

CLOCKS_GO_BACK = 1_792_890_000_000  # in Berlin, 2026


def test_it_answers_as_the_calendars_do():
    dice, almanac = random.Random(1), Almanac()
    crons = ("* * * * * *", "*/20 * 2 * * *", "30 2 * * *")
    calendars = [parse_cron(text, zone) for text in crons for zone in ("UTC", "Europe/Berlin")]
    calendars += [Every(100 * n) for n in range(1, 80)]
    cursors = dict.fromkeys(calendars, CLOCKS_GO_BACK - 20_000)
    for _ in range(8000):
        calendar = dice.choice(calendars)
        instant = cursors[calendar] + (dice.randint(-5000, 5000) if dice.random() < 0.05 else 0)
        cursors[calendar] = almanac.first_after(calendar, instant)
        assert cursors[calendar] == calendar.first_after(instant)
