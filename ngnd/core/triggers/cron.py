"""`schedule: "30 2 * * *"`: fires at the times of one or more cron expressions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ngnd.core.cron.description import describe
from ngnd.core.cron.expression import Cron, parse_cron
from ngnd.core.cron.fields import (
    MACROS,
    MAX_EXPRESSION_CHARS,
    split_expression,
    weekday_of_month_advice,
)
from ngnd.core.cron.union import MAX_EXPRESSIONS, union_of
from ngnd.core.definitions import values as v
from ngnd.core.definitions.located import FieldError
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar, Instant
from ngnd.core.triggers.base import Trigger, TriggerField

EXPRESSION_SEPARATOR = "; "  # in labels


def _read_expression(raw: object, handwritten: bool) -> str:
    return " ".join(v.text(raw, limit=MAX_EXPRESSION_CHARS).split())


_EXPRESSION = v.ValueType(_read_expression, v.LINE.schema)
EXPRESSIONS = v.one_or_many(_EXPRESSION, MAX_EXPRESSIONS).then(v.not_empty).cached()
SCHEDULE_FIELD = TriggerField(
    "schedule",
    EXPRESSIONS,
    "One or more cron expressions, or @reboot or @manual",
    aliases=("expression", "timing"),
)
_STARTS_AS_CRON = re.compile(r"[0-9*]")


def is_only(word: str, expressions: Sequence[str]) -> bool:
    """Whether a `schedule` is this word, such as `@reboot`, which cannot be part of a list."""
    if len(expressions) == 1:
        return expressions[0].lower() == word
    if word in map(str.lower, expressions):
        raise InvalidError(f"{word} cannot be in a list; give it a task of its own")
    return False


def parse_each(
    parse: Callable[[str, str], Cron], expressions: Sequence[str], timezone: str
) -> list[Cron]:
    """Parse a field's expressions. An error in a list says which item has it."""
    parsed: list[Cron] = []
    for expression in expressions:
        try:
            parsed.append(parse(expression, timezone))
        except InvalidError as error:
            if len(expressions) == 1:
                raise
            raise FieldError.below(len(parsed), error) from None
    return parsed


class CronTrigger(Trigger):
    """Fires at the times that cron expressions name, in a time zone.

    `expression` is one expression, or several with `EXPRESSION_SEPARATOR` between them.
    """

    __slots__ = ("_calendar", "expression", "timezone")
    field = SCHEDULE_FIELD

    def __init__(self, expression: str, timezone: str = "UTC") -> None:
        self.expression = expression
        self.timezone = timezone
        self._calendar: Calendar | None = None

    @classmethod
    def from_field(cls, value: tuple[str, ...], fields: Mapping[str, Any]) -> CronTrigger:
        return _validated(value, fields.get("timezone", "UTC"))

    @property
    def _expressions(self) -> list[str]:
        return self.expression.split(EXPRESSION_SEPARATOR)

    def warnings(self, now: Instant) -> Iterator[str]:
        return filter(None, map(weekday_of_month_advice, self._expressions))

    @property
    def label(self) -> str:
        return self.expression

    @classmethod
    def from_label(cls, label: str, timezone: str) -> CronTrigger | None:
        first = label.partition(EXPRESSION_SEPARATOR)[0]
        if _STARTS_AS_CRON.match(first) or first.lower() in MACROS:
            return cls(label, timezone)
        return None

    def describe(self) -> str:
        return _in_words(self.expression)

    @property
    def zone(self) -> str | None:
        # "Every 5 minutes" is the same for every reader, so the default zone goes unsaid.
        return None if self.timezone == "UTC" and _is_hourly(self.expression) else self.timezone

    @property
    def calendar(self) -> Calendar:
        # Parsed on first use: a list of thousands of tasks needs only their words.
        if self._calendar is None:
            self._calendar = union_of(parse_each(parse_cron, self._expressions, self.timezone))
        return self._calendar

    def _identity(self) -> object:
        return self.expression, self.timezone


# These two are cached because each start asks for the words of every task.


@lru_cache(maxsize=4096)
def _in_words(label: str) -> str:
    return "; and ".join(map(describe, label.split(EXPRESSION_SEPARATOR)))


@lru_cache(maxsize=4096)
def _is_hourly(label: str) -> bool:
    return all(split_expression(one)[2:] == ["*"] * 4 for one in label.split(EXPRESSION_SEPARATOR))


@lru_cache(maxsize=4096)
def _validated(expressions: tuple[str, ...], timezone: str) -> CronTrigger:
    """Cached, so that tasks with the same schedule share one trigger."""
    trigger = CronTrigger(EXPRESSION_SEPARATOR.join(expressions), timezone)
    trigger._calendar = union_of(parse_each(parse_cron, expressions, timezone))
    return trigger
