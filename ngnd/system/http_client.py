"""The HTTP client of api targets, webhooks, pings and HTTP sources.

- A login in the URL is sent as Basic authorization, unless a header gives another.
- `http_proxy`, `https_proxy` and `no_proxy` choose the proxy.
- Redirects are not followed, as they would take secrets to another server.
- No status is an error: that is for the caller to judge.

Every api run imports this module, so it loads certificates and urllib only when they are needed.
"""

from __future__ import annotations

import base64
import functools
import os
import socket
import string
from http import client
from urllib.parse import quote, unquote, urlsplit

from ngnd import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from ssl import SSLContext
    from typing import Any

_PROXY_LOGIN = "Proxy-Authorization"
_PROXY_LOGIN_UNENCRYPTED = (
    "https_proxy starts with https://, but its password would go unencrypted; "
    "if that is acceptable, write http://"
)


class RequestRefusedError(ValueError):
    """The client will not send this request. The message quotes no URL, header or password."""


class HttpRequest:
    """One request. Making it does the slow local work, so that a job can do that before its tick.

    Call `connect`, then `send`, then `close`. They raise what `http.client` does, and those
    messages may quote the URL or a header.
    """

    def __init__(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> None:
        parts = urlsplit(url)
        login, has_login, host = parts.netloc.rpartition("@")
        if parts.scheme not in ("http", "https") or not host:
            raise RequestRefusedError("the URL must start with http:// or https://")
        self._method = method
        self._body = body
        self._address = _ascii_address(host)  # where to connect: the server, or a proxy
        self._uses_tls = parts.scheme == "https"
        self._target = quote(parts.path or "/", string.punctuation)
        if parts.query:
            self._target += "?" + quote(parts.query, string.punctuation)

        self._headers = {"User-Agent": f"ngnd/{__version__}"}
        if has_login:
            self._headers["Authorization"] = _basic_authorization(login)
        self._headers.update((name.title(), value) for name, value in headers.items())
        self._headers["Connection"] = "close"

        self._tunnel_host: str | None = None
        self._tunnel_headers: dict[str, str] = {}
        self._connection: client.HTTPConnection | None = None
        if proxy := _find_proxy(parts.scheme, self._address):
            self._route_through(proxy)
        if self._uses_tls:
            _tls_context(with_bundle=False)

    def connect(
        self, timeout_s: float | None = None, on_socket: Callable[[int], None] | None = None
    ) -> None:
        """`on_socket` gets each new socket's descriptor, before any tunnel or TLS handshake."""
        if not self._uses_tls:
            self._open(client.HTTPConnection(self._address, timeout=timeout_s), on_socket)
            return
        from ssl import SSLCertVerificationError

        https = functools.partial(client.HTTPSConnection, self._address, timeout=timeout_s)
        try:
            self._open(https(context=_tls_context(with_bundle=False)), on_socket)
        except SSLCertVerificationError:  # nothing was sent, and the bundle may have the root
            self.close()
            self._open(https(context=_tls_context(with_bundle=True)), on_socket)

    def send(self) -> client.HTTPResponse:
        """Send the request, and read the response's status and headers."""
        assert self._connection is not None, "connect first"
        self._connection.request(self._method, self._target, self._body, self._headers)
        return self._connection.getresponse()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _route_through(self, proxy: str) -> None:
        scheme, _, rest = (proxy if "://" in proxy else f"http://{proxy}").partition("://")
        scheme = scheme.lower()
        if scheme not in ("http", "https"):
            raise RequestRefusedError("the proxy's URL must start with http:// or https://")
        # Not urlsplit, as people leave a / or # in a proxy's password unescaped.
        login, has_login, location = rest.rpartition("@")
        if has_login:
            self._headers[_PROXY_LOGIN] = _basic_authorization(login)

        if self._uses_tls:
            self._tunnel_host = self._address
            if _PROXY_LOGIN in self._headers:
                # http.client asks for a tunnel without TLS, whatever the proxy's scheme.
                if scheme == "https":
                    raise RequestRefusedError(_PROXY_LOGIN_UNENCRYPTED)
                self._tunnel_headers[_PROXY_LOGIN] = self._headers.pop(_PROXY_LOGIN)
        else:
            self._target = f"http://{self._address}{self._target}"
            self._uses_tls = scheme == "https"
        self._address = _ascii_address(unquote(location.partition("/")[0]))

    def _open(
        self, connection: client.HTTPConnection, on_socket: Callable[[int], None] | None
    ) -> None:
        def create_connection(*arguments: Any) -> socket.socket:
            created = socket.create_connection(*arguments)
            if on_socket is not None:
                on_socket(created.fileno())
            return created

        self._connection = connection
        connection._create_connection = create_connection  # type: ignore[attr-defined]
        connection.response_class = _FinalResponse
        if self._tunnel_host is not None:
            connection.set_tunnel(self._tunnel_host, headers=self._tunnel_headers)
        connection.connect()


class _FinalResponse(client.HTTPResponse):
    """Skips every interim (1xx) response. The base class skips only 100 Continue."""

    def _read_status(self) -> tuple[str, int, str]:
        version, status, phrase = super()._read_status()  # type: ignore[misc]
        if client.SWITCHING_PROTOCOLS < status < client.OK:
            status = client.CONTINUE
        return version, status, phrase


def _ascii_address(address: str) -> str:
    """`host` or `host:port`, with an international name in the form that DNS has."""
    if address.isascii():
        return address
    host, colon, port = address.partition(":")
    return host.encode("idna").decode() + colon + port


def _basic_authorization(login: str) -> str:
    """The header's value, for `user:password` as it is written in a URL."""
    user, _, password = login.partition(":")
    return "Basic " + base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()


def _find_proxy(scheme: str, host: str) -> str | None:
    if not any(name.lower() == f"{scheme}_proxy" for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    return None if proxy_bypass(host) else getproxies().get(scheme)


@functools.cache
def _tls_context(*, with_bundle: bool) -> SSLContext:
    from ngnd.system.tls import client_context

    return client_context(with_bundle=with_bundle)
