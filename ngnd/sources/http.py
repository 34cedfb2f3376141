"""Definitions as a JSON list at a URL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from http.client import HTTPResponse, IncompleteRead
from itertools import islice
from typing import Any

from ngnd.core.problem import InvalidError
from ngnd.core.timing import Millis
from ngnd.sources.rows import json_items, read_json
from ngnd.sources.sqlite_query import MAX_BYTES, MAX_ROWS, TOO_LARGE
from ngnd.system import web

# In a Link header: rel=next, or a quoted list of relations that has it.
_NEXT_PAGE_LINK = r"""(?i);\s*rel\s*=\s*(?:["'](?:[^"']*\s)?)?next(?![\w.-])"""


class HttpSource:
    """A source that fetches a JSON list of definitions with a GET at each poll."""

    def __init__(
        self, url: str, headers: Mapping[str, str] | None = None, timeout: Millis = 10_000
    ) -> None:
        self._url = url
        self._timeout_s = timeout / 1000
        # Uncompressed, so that the limit on size is one on memory too.
        self._headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        self._headers |= headers or {}

    def read(self) -> list[Any]:
        return [read_json(entry) for entry in self.read_packed()]

    def read_packed(self) -> list[str]:
        """Each entry's JSON."""
        with web.request(self._url, self._headers, None, self._timeout_s) as response:
            body = _read_body(response)
        try:
            entries = list(islice(json_items(body.decode("utf-8-sig")), MAX_ROWS + 1))
        except UnicodeDecodeError:
            raise InvalidError("is not valid JSON in UTF-8") from None
        if len(entries) > MAX_ROWS:
            raise InvalidError(TOO_LARGE)
        return entries


def _read_body(response: HTTPResponse) -> bytes:
    if response.status != 200:
        moved = "; redirects are not followed" if 300 <= response.status < 400 else ""
        raise InvalidError(f"the server answered with status {response.status}{moved}")
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise InvalidError("the answer is compressed, though it was asked for plain")
    if any(re.search(_NEXT_PAGE_LINK, link) for link in response.headers.get_all("Link", ())):
        raise InvalidError(
            'the answer is one page of several (it has a Link with rel="next"); '
            "give a URL that lists every task"
        )
    body = bytearray()
    while piece := response.read1(1 << 16):  # read() keeps no limit if a chunk's size is negative
        body += piece
        if len(body) > MAX_BYTES:
            raise InvalidError(TOO_LARGE)
    if response.length:
        raise IncompleteRead(b"", response.length)
    return bytes(body)
