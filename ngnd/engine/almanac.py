"""Coming fires, worked out once for all the tasks that share a calendar."""

from __future__ import annotations

from ngnd.core.timing import Calendar, Instant

# After a sleep, the first answer costs as much as ten more, so frequent fires are read in a row.
IN_A_ROW, FREQUENT = 32, 60_000
CALENDARS = 64  # past this many, the rest are asked each time


class Almanac:
    def __init__(self) -> None:
        self._pages: dict[Calendar, dict[Instant, Instant]] = {}

    def first_after(self, calendar: Calendar, instant: Instant) -> Instant:
        page = self._pages.get(calendar)
        if page and instant in page:
            return page[instant]
        found = calendar.first_after(instant)
        if page or len(self._pages) < CALENDARS:
            # Only one that is being walked fire by fire is read ahead.
            walked = page and instant in page.values() and found - instant <= FREQUENT
            page = self._pages[calendar] = {instant: (fire := found)}
            for _ in range(IN_A_ROW if walked else 0):
                fire = page.setdefault(fire, calendar.first_after(fire))
        return found
