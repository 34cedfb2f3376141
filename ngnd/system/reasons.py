"""Why a call failed, in words that cannot quote a URL, a header or a password."""

from __future__ import annotations

import ssl


def reason(error: object) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed: certificate verify failed ({error.verify_message})"
    if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
        return "TLS failed: that port does not start with TLS; check it, and the URL's scheme"
    if isinstance(error, ssl.SSLError):
        return "TLS failed: " + (error.reason or "no reason given").lower().replace("_", " ")
    if isinstance(error, TimeoutError):
        return "timed out"
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
