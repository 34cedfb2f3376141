"""When a task fires: the kinds of timing that a definition can have."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ngnd.core.units import format_duration

Instant = int  # Unix milliseconds
Millis = int


class Calendar(ABC):
    """Fires fixed in advance, whatever the runs do. Hashable, and equal if written alike."""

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


@dataclass(frozen=True, slots=True)
class Every(Calendar):
    """A fixed grid from the Unix epoch."""

    interval: Millis

    def first_after(self, instant: Instant) -> Instant:
        return self.last_until(instant) + self.interval

    def last_until(self, instant: Instant) -> Instant:
        return instant - instant % self.interval

    def count(self, after: Instant, until: Instant) -> int:
        return max(0, until // self.interval - after // self.interval)


@dataclass(frozen=True, slots=True)
class FromEnd:
    """An interval counted from the end of the last run."""

    interval: Millis


@dataclass(frozen=True, slots=True)
class After:
    """Once all of these tasks have succeeded since this one last ran."""

    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Reboot:
    """Once per boot."""


@dataclass(frozen=True, slots=True)
class Manual:
    """Only when triggered."""


Timing = Calendar | FromEnd | After | Reboot | Manual


def label(timing: Timing) -> str:
    """The timing in one line, as the history's `tasks.schedule` has it."""
    match timing:
        case Every(interval):
            return f"every {format_duration(interval)}"
        case FromEnd(interval):
            return f"every {format_duration(interval)} from end"
        case After(keys):
            return "after " + ", ".join(keys)
        case Reboot():
            return "@reboot"
        case Manual():
            return "@manual"
        case _:
            return str(timing)
