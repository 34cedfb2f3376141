"""Types for time: instants, lengths of time, and calendars of fixed times."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable

Instant = int  # Unix milliseconds
Millis = int


class Calendar(ABC):
    """A series of fire times that is fixed in advance, whatever the runs do."""

    __slots__ = ()

    @abstractmethod
    def first_after(self, instant: Instant) -> Instant | None:
        """The earliest fire later than `instant`, or None if the series has ended."""

    @abstractmethod
    def last_until(self, instant: Instant) -> Instant | None:
        """The latest fire at or before `instant`, or None if the series has not begun."""

    @abstractmethod
    def count(self, after: Instant, until: Instant) -> int:
        """How many fires lie in (after, until]. Quick even for years of seconds."""

    def bounds(self, after: Instant, until: Instant) -> tuple[Instant, Instant]:
        """The first and the last fire in (after, until], where there must be at least one."""
        first, last = self.first_after(after), self.last_until(until)
        assert first is not None
        assert last is not None
        return first, last


class TimeList(Calendar):
    """Fire times that are listed one by one."""

    __slots__ = ("times",)

    def __init__(self, times: Iterable[Instant]) -> None:
        self.times = tuple(sorted(set(times)))

    def first_after(self, instant: Instant) -> Instant | None:
        index = bisect_right(self.times, instant)
        return self.times[index] if index < len(self.times) else None

    def last_until(self, instant: Instant) -> Instant | None:
        index = bisect_right(self.times, instant)
        return self.times[index - 1] if index else None

    def count(self, after: Instant, until: Instant) -> int:
        return max(0, bisect_right(self.times, until) - bisect_right(self.times, after))
