import pytest

from ngnd.core import words

WORDS = {
    "* * * * * *": "every second",
    "*/30 * * * * *": "every 30 seconds",
    "15 * * * * *": "at second 15 of every minute",
    "*/10 0-4 * * * *": "every 10 seconds, in minutes 0 to 4, every hour",
    "15 30 2 * * *": "every day at 02:30:15",
    "* * * * *": "every minute",
    "*/25 * * * *": "at minutes 0, 25 and 50 of each hour",
    "*/5 9-17 * * 1-5": "every 5 minutes, from 09:00 to 17:59, on Monday to Friday",
    "@hourly": "every hour",
    "17 */2 * * *": "every 2 hours at minute 17",
    "30 7-23 * * *": "every hour from 07:30 to 23:30",
    "0 */5 * * *": "every day at 00:00, 05:00, 10:00, 15:00 and 20:00",
    "0 9 * jan,feb SAT-SUN": "at 09:00, on Saturday and Sunday, in January and February",
    "@yearly": "at 00:00, on the 1st of January",
    "0 0 2,11-13,L * *": "at 00:00, on the 2nd, 11th to 13th and last day of the month",
    "0 0 13 * 5": "at 00:00, on the 13th of the month, and also on Friday",
    "0 0 */20 * 1,5": "at 00:00, on the 1st and 21st of the month if it is Monday or Friday",
    "0 0 1-31 * 5": "every day at 00:00",
    "0 0 * * FRI#2": "at 00:00, on the second Friday of the month",
    "0 0 * * 5L": "at 00:00, on the last Friday of the month",
    "@reboot": "once per boot",
}


@pytest.mark.parametrize("expression", WORDS)
def test_an_expression_is_described_in_words(expression):
    assert words.schedule(expression, "UTC") == WORDS[expression]
