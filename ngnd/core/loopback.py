"""Which HTTP requests a server on loopback may answer."""

from __future__ import annotations

import re

ADDRESS = "127.0.0.1"

# Any port, because an ssh tunnel may map ours to another.
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)


def cross_site_reason(host: str | None, origin: str | None) -> str | None:
    """Why a request with these headers may come from another site's page, if it may."""
    if not _HOST.fullmatch(host or ""):
        return "the Host header must name 127.0.0.1 or localhost"  # stops DNS rebinding
    if origin is not None and origin.lower() != f"http://{host}".lower():
        return "requests from other sites are refused"
    return None
