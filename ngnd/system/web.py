"""One HTTP request, bounded in time. Redirects are not followed: they would take secrets along."""

from __future__ import annotations

import base64
import contextlib
import functools
import re
import socket
import ssl
import string
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from http import client
from typing import Any, cast
from urllib.error import URLError
from urllib.parse import quote, unquote, urlsplit

from ngnd import __version__
from ngnd.core.problem import InvalidError
from ngnd.system.answers import FinalResponse
from ngnd.system.deadline import deadline
from ngnd.system.reasons import reason

_trusted_roots = functools.cache(ssl.create_default_context)
_NO_TLS_TO_PROXY = (
    "https_proxy starts with https://, but its password would go unencrypted; "
    "if that is acceptable, write http://"
)


@contextlib.contextmanager
def request(
    url: str, headers: Mapping[str, str], body: bytes | None, seconds: float
) -> Iterator[client.HTTPResponse]:
    """A POST, or with no body a GET. Raises InvalidError, whose message is safe to show."""
    with deadline(seconds) as guard:
        opener = urllib.request.OpenerDirector()
        for each in urllib.request.ProxyHandler(), urllib.request.UnknownHandler(), _Handler(guard):
            opener.add_handler(each)
        try:
            with opener.open(_build(url, headers, body), timeout=seconds) as response:
                yield response
        except InvalidError:
            raise
        except URLError as error:
            if isinstance(error.reason, str):
                raise InvalidError("the URL must start with http:// or https://") from None
            raise InvalidError(f"cannot connect: {_unreached(error.reason)}") from None
        except (ConnectionError, client.IncompleteRead):
            raise InvalidError("the server hung up before it had answered in full") from None
        except client.BadStatusLine:
            raise InvalidError("the answer is not HTTP; check the port, and https://") from None
        except (OSError, client.HTTPException, ValueError) as error:
            raise InvalidError(f"the request failed: {reason(error)}") from None


def _build(url: str, headers: Mapping[str, str], body: bytes | None) -> urllib.request.Request:
    parts = urlsplit(url)
    headers = {"User-Agent": f"ngnd/{__version__}", **headers}
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    parts = parts._replace(
        netloc=parts.netloc.rpartition("@")[2].encode("idna").decode(),
        path=quote(parts.path, string.punctuation),
        query=quote(parts.query, string.punctuation),
    )
    return urllib.request.Request(parts.geturl(), body, headers)


def _unreached(error: BaseException) -> str:
    if refusal := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return f"the proxy answered {refusal[1]}"
    return reason(error)


class _Handler(urllib.request.HTTPHandler):
    """Hands each socket to `guard` once it is connected: before a proxy's tunnel, and TLS."""

    def __init__(self, guard: Callable[[int], None]) -> None:
        super().__init__()
        self._guard = guard

    def http_open(self, req: urllib.request.Request) -> client.HTTPResponse:
        return self._send(client.HTTPConnection, req)

    def https_open(self, req: urllib.request.Request) -> client.HTTPResponse:
        # urllib asks for a tunnel in the clear, whatever the proxy's scheme.
        proxy = urllib.request.getproxies().get("https", "").lower()
        tunnel_login = req.full_url.startswith("https:") and req.has_header("Proxy-authorization")
        if tunnel_login and proxy.startswith("https:"):
            raise InvalidError(_NO_TLS_TO_PROXY)
        return self._send(client.HTTPSConnection, req, context=_trusted_roots())

    https_request = urllib.request.HTTPHandler.http_request

    def _send(self, kind: Any, req: urllib.request.Request, **options: Any) -> client.HTTPResponse:
        def connection(host: str, **how: Any) -> Any:
            link = kind(host, **how, **options)
            link._create_connection, link.response_class = self._connect, FinalResponse
            return link

        return self.do_open(cast("Any", connection), req)

    def _connect(self, *where: Any) -> socket.socket:
        link = socket.create_connection(*where)
        self._guard(link.fileno())
        return link
