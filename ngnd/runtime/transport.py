"""The way to an api target's server. Loading costs a run far more than its request does, so each
library is imported only if this URL needs it."""

from __future__ import annotations

import os
import sys
from urllib.parse import urlsplit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from http.client import HTTPResponse
    from ssl import SSLContext


class Transport:
    """Made ahead of the tick. It follows no redirect, and takes no status for an error."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._parts = urlsplit(url)
        self._tls: SSLContext | None = None
        self._proxied = any(name.lower() == f"{self._parts.scheme}_proxy" for name in os.environ)
        if self._parts.scheme == "https":
            import ssl

            # From the folder, OpenSSL reads just the root that it needs; from the bundle, all.
            self._tls = ssl.create_default_context(capath=ssl.get_default_verify_paths().capath)
        elif not self._proxied:
            sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]  # http.client does without
        from http import client

        from ngnd.system.answers import FinalResponse

        client.HTTPConnection.response_class = FinalResponse
        if self._proxied:
            __import__("urllib.request")

    def open(self, method: str, headers: dict[str, str], body: bytes | None) -> HTTPResponse:
        send = self._through_proxy if self._proxied else self._directly
        if self._tls is not None:
            from ssl import SSLCertVerificationError

            try:
                return send(method, headers, body)
            except SSLCertVerificationError:  # nothing was sent, and the bundle may have the root
                self._tls.load_default_certs()
        return send(method, headers, body)

    def _directly(self, method: str, headers: dict[str, str], body: bytes | None) -> HTTPResponse:
        from http import client

        _, host, path, query, _ = self._parts
        target = (path or "/") + (f"?{query}" if query else "")
        link = (
            client.HTTPConnection(host)
            if self._tls is None
            else client.HTTPSConnection(host, context=self._tls)
        )
        link.request(method, target, body, {**headers, "Connection": "close"})
        return link.getresponse()

    def _through_proxy(
        self, method: str, headers: dict[str, str], body: bytes | None
    ) -> HTTPResponse:
        from urllib import error, request

        opener = request.OpenerDirector()
        opener.add_handler(request.ProxyHandler())
        opener.add_handler(request.HTTPHandler())
        opener.add_handler(request.HTTPSHandler(context=self._tls))
        opener.add_handler(request.UnknownHandler())
        try:
            response: HTTPResponse = opener.open(
                request.Request(self._url, body, headers, method=method)
            )
        except error.URLError as failure:
            raise failure.reason if isinstance(failure.reason, OSError) else failure from None
        return response
