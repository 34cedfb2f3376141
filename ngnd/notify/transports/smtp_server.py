"""An SMTP server's address. It is apart from the client, so that settings load without TLS."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class SmtpServer:
    """Where to connect, how to encrypt, and how to log in."""

    host: str
    port: int
    security: Literal["tls", "starttls", "none"]
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: str | None = None
