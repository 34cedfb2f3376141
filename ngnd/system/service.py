"""Telling systemd how the service is. Without systemd, nobody is told."""

from __future__ import annotations

import contextlib
import os
import socket


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        text = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.settimeout(1)
            sender.sendto(
                text.encode(errors="replace"), address.replace("@", "\0", address[0] == "@")
            )


def watchdog_period() -> float | None:
    """Seconds between signs of life, if systemd wants them."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 2e6 if microseconds and ours else None
