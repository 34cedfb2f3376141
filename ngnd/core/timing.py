"""Types for time: instants, lengths of time, and calendars of fixed times."""

from __future__ import annotations

from abc import ABC, abstractmethod

Instant = int  # Unix milliseconds
Millis = int


class Calendar(ABC):
    """A series of fire times that is fixed in advance, whatever the runs do."""

    __slots__ = ()

    @abstractmethod
    def first_after(self, instant: Instant) -> Instant:
        """The earliest fire later than `instant`."""

    @abstractmethod
    def last_until(self, instant: Instant) -> Instant:
        """The latest fire at or before `instant`."""

    @abstractmethod
    def count(self, after: Instant, until: Instant) -> int:
        """How many fires lie in (after, until]. Quick even for years of seconds."""
