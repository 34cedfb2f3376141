"""The fires of several expressions together."""

from __future__ import annotations

from collections.abc import Sequence

from ngnd.core.cron.expression import Cron
from ngnd.core.cron.wall_clock import DAY_S
from ngnd.core.timing import Calendar, Instant

MAX_EXPRESSIONS = 50  # in one task's list


class CronUnion(Calendar):
    """The times that any of several expressions names. A time that two name is one fire."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Cron]) -> None:
        self.parts = parts

    def first_after(self, instant: Instant) -> Instant | None:
        fires = (part.first_after(instant) for part in self.parts)
        return min((fire for fire in fires if fire is not None), default=None)

    def last_until(self, instant: Instant) -> Instant | None:
        fires = (part.last_until(instant) for part in self.parts)
        return max((fire for fire in fires if fire is not None), default=None)

    def count(self, after: Instant, until: Instant) -> int:
        """Counted a day at a time, as the set bits of a number with a bit for each second."""
        total = 0
        while (fire := self.first_after(after)) is not None and fire <= until:
            start = fire // 1000
            end = min(start + DAY_S, until // 1000 + 1)
            seconds = 0
            for part in self.parts:
                seconds |= part.second_mask(start, end)
            total += seconds.bit_count()
            after = end * 1000 - 1
        return total


def union_of(parts: Sequence[Cron]) -> Calendar:
    return parts[0] if len(parts) == 1 else CronUnion(parts)
