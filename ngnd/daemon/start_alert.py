"""The alert of a scheduler whose settings keep it from starting."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time

from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.locations import Locations
from ngnd.core.settings import Settings
from ngnd.notify.alert import AlertFactory
from ngnd.notify.channels import find_channel
from ngnd.notify.channels.base import DeliveryContext
from ngnd.notify.errors import DeliveryError
from ngnd.notify.recipients import default_channels
from ngnd.sources.last_good_settings import has_run_before
from ngnd.sources.settings_file import SettingsError, parse_settings, read_settings

_REPEAT_S = 24 * 3600
_RETRY_S = 300


def alert_cannot_start(locations: Locations, error: SettingsError) -> None:
    """Tell the channels that can still be read, and block until they have answered.

    The outbox is left alone, since it would drop the alerts of channels that it cannot find.
    systemd starts the scheduler again every second, so a file's mtime says when to alert next.
    """
    if not has_run_before(locations):  # a person is setting it up, and sees the error
        return
    marker = os.path.join(locations.state, "next-start-alert")
    with contextlib.suppress(FileNotFoundError):
        next_alert_at = os.stat(marker).st_mtime
        if time.time() < next_alert_at <= time.time() + _REPEAT_S:
            return
    settings = _with_channels_only(locations)
    alert = AlertFactory(socket.gethostname(), locations.root).create(
        "rejected", "the scheduler cannot start, so no task runs", str(error)
    )
    delivered = False
    for name in default_channels(settings):
        try:
            channel = find_channel(name, settings.channels)
            channel.deliver(alert, DeliveryContext(is_service=locations.root is None))
            delivered = True
        except DeliveryError as failure:
            print(f"ngnd: cannot deliver to {name}: {failure}", file=sys.stderr)
    next_alert_at = time.time() + (_REPEAT_S if delivered else _RETRY_S)
    with contextlib.suppress(OSError), open(marker, "w"):
        os.utime(marker, (next_alert_at, next_alert_at))


def _with_channels_only(locations: Locations) -> Settings:
    try:
        text = read_settings(locations, locations.settings)
        return parse_settings(text, locations, locations.settings, only="channels")
    except DefinitionError:
        return parse_settings(b"", locations, locations.settings)
