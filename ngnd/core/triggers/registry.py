"""The kinds of trigger, and how to find the right one for a field or a stored label."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from ngnd.core.blackout import Blackout, without_blackout
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.at import AtTrigger
from ngnd.core.triggers.base import Trigger, TriggerField
from ngnd.core.triggers.cron import CronTrigger
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.triggers.on_calendar import OnCalendarTrigger
from ngnd.core.triggers.reboot import RebootTrigger
from ngnd.core.triggers.watch import WatchTrigger

_KINDS: list[type[Trigger]] = []
TRIGGER_FIELDS: dict[str, TriggerField] = {}  # by name; a definition has exactly one of them


def register(kind: type[Trigger]) -> None:
    """Add a kind. `FIELDS` takes its rows from here when it is imported, so call this first."""
    _KINDS.append(kind)
    TRIGGER_FIELDS[kind.field.name] = kind.field


# Kinds that share a field are asked in this order. Cron takes any schedule that is left.
register(RebootTrigger)
register(ManualTrigger)
register(CronTrigger)
register(OnCalendarTrigger)
register(AtTrigger)
register(IntervalTrigger)
register(IntervalFromEndTrigger)
register(AfterTrigger)
register(WatchTrigger)


def trigger_field_names() -> set[str]:
    """Every name under which a definition may give its trigger, aliases included."""
    return {name for field in TRIGGER_FIELDS.values() for name in (field.name, *field.aliases)}


def trigger_from_field(name: str, fields: Mapping[str, Any]) -> Trigger:
    """The trigger that a definition gives in its field `name`."""
    value = fields[name]
    for kind in _KINDS:
        if kind.field.name == name and (trigger := kind.from_field(value, fields)):
            return trigger
    raise AssertionError(f"no kind of trigger takes this value of {name}")


def trigger_from_label(label: str, timezone: str = "UTC") -> Trigger | None:
    """The trigger that has a stored label, or None if only a later release knows its kind."""
    with contextlib.suppress(InvalidError):  # such as a zone that this host lacks
        for kind in _KINDS:
            if trigger := kind.from_label(label, timezone):
                return trigger
    return None


def calendar_from_label(
    label: str, timezone: str = "UTC", blackout: str | None = None
) -> Calendar | None:
    """The fixed times of the trigger with this label, if it has any that this host can work out.

    `blackout` is the JSON of the task's `Blackout`, whose fires are then left out.
    """
    trigger = trigger_from_label(label, timezone)
    try:
        calendar = trigger.calendar if trigger else None
    except InvalidError:  # such as a zone that this host lacks
        return None
    return without_blackout(calendar, Blackout.from_json(blackout) if blackout else None)
