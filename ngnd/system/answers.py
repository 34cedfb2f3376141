"""Reading past an HTTP server's interim answers, of which the library knows only 100."""

from __future__ import annotations

from http import client


class FinalResponse(client.HTTPResponse):
    def _read_status(self) -> tuple[str, int, str]:
        version, status, words = super()._read_status()  # type: ignore[misc]
        return version, client.CONTINUE if 101 < status < 200 else status, words
