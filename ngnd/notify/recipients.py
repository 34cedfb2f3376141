"""Who gets an alert for which nobody has been named."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ngnd.core.channels import MAILTO, SENDMAIL
from ngnd.core.settings import Settings
from ngnd.core.task import Notify
from ngnd.core.timing import Millis

MAIL_TO_ROOT = Notify((f"{MAILTO}root",))  # for a task that has no `notify` at all


def can_mail_root(settings: Settings) -> bool:
    """Checked when there is something to send, so that a mailer can be installed at any time."""
    return settings.locations.root is None and os.access(SENDMAIL, os.X_OK)


def default_channels(settings: Settings) -> Sequence[str]:
    """For an alert about no one task: `defaults.notify.to`, or else all channels, or else root."""
    default = settings.defaults.get("notify")
    named = default.value.get("to") if default and default.value else None
    if channels := named or settings.channels:
        return tuple(channels)
    is_turned_off = default is not None and default.value is None
    return MAIL_TO_ROOT.to if not is_turned_off and can_mail_root(settings) else ()


def default_repeat(settings: Settings) -> Millis | None:
    """The time between reminders of a fault that belongs to no task with `notify`."""
    default = settings.defaults.get("notify")
    given = default.value if default and default.value else {}
    repeat: Millis | None = given.get("repeat", MAIL_TO_ROOT.repeat)
    return repeat
