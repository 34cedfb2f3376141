"""Definitions as a JSON list at a URL."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ngnd.core.problem import InvalidError
from ngnd.core.reconcile import require_list
from ngnd.core.timing import Millis
from ngnd.sources.rows import read_json
from ngnd.sources.sqlite_query import MAX_BYTES, MAX_ROWS, TOO_LARGE
from ngnd.system.deadline import deadline

if TYPE_CHECKING:
    import ssl

    import httpx


class HttpSource:
    def __init__(
        self, url: str, headers: Mapping[str, str] | None = None, timeout: Millis = 10_000
    ) -> None:
        self._url, self._seconds = url, timeout / 1000
        # Uncompressed, so that the limit on size is one on memory too.
        self._headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        self._headers |= headers or {}

    def read(self) -> list[Any]:
        import httpx

        try:
            with (
                httpx.Client(verify=self._trusted_roots, timeout=self._seconds) as client,
                deadline(self._seconds) as guard,
            ):

                def trace(event: str, info: dict[str, Any]) -> None:
                    if event == "connection.connect_tcp.complete":
                        guard(info["return_value"].get_extra_info("socket").fileno())

                with client.stream(
                    "GET", self._url, headers=self._headers, extensions={"trace": trace}
                ) as response:
                    body = _body(response)
        except httpx.ConnectError as error:
            raise InvalidError(f"cannot connect: {error}") from None
        except httpx.TimeoutException:
            raise InvalidError(f"no full answer within {self._seconds:g}s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # their text may quote a header
            raise InvalidError(f"the request failed ({type(error).__name__})") from None
        entries = require_list(read_json(body))
        if len(entries) > MAX_ROWS:
            raise InvalidError(TOO_LARGE)
        return entries

    @functools.cached_property
    def _trusted_roots(self) -> ssl.SSLContext:
        import ssl

        return ssl.create_default_context()


def _body(response: httpx.Response) -> bytes:
    if response.status_code != 200:
        moved = "; redirects are not followed" if response.is_redirect else ""
        raise InvalidError(f"the server answered with status {response.status_code}{moved}")
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise InvalidError("the answer is compressed, though it was asked for plain")
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > MAX_BYTES:
            raise InvalidError(TOO_LARGE)
    return bytes(body)
