"""sd_notify(3): reporting the service's state to systemd. Without systemd it does nothing."""

from __future__ import annotations

import contextlib
import os
import socket

from ngnd.core.text import escape_controls

# systemd ignores a whole message that is over 4,096 bytes, even if it has READY or WATCHDOG.
_MAX_VALUE_BYTES = 3000


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # an abstract socket
            address = "\0" + address[1:]
        text = "\n".join(f"{name}={_as_value(value)}" for name, value in fields.items())
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.settimeout(1)
            sender.sendto(text.encode(), address)


def _as_value(value: object) -> str:
    """One line without controls: systemd refuses a NUL, and `systemctl` prints the others."""
    line = escape_controls(" ".join(str(value).split()))
    return line.encode()[:_MAX_VALUE_BYTES].decode(errors="ignore")


def watchdog_period() -> float | None:
    """Seconds between keep-alive messages, which is half of any watchdog timeout."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 2e6 if microseconds and ours else None
