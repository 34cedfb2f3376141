"""sd_notify(3): reporting the service's state to systemd. Without systemd it does nothing."""

from __future__ import annotations

import contextlib
import os
import socket


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # an abstract socket
            address = "\0" + address[1:]
        text = "\n".join(f"{name}={_one_line(value)}" for name, value in fields.items())
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.settimeout(1)
            sender.sendto(text.encode(errors="replace"), address)


def _one_line(value: object) -> str:
    return " ".join(str(value).split())


def watchdog_period() -> float | None:
    """Seconds between keep-alive messages, which is half of any watchdog timeout."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 2e6 if microseconds and ours else None
