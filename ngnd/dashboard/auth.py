"""Who may use the dashboard: WSGI middleware in front of every page and asset.

A browser sends a host's cookies to all of its ports, so a plain cookie would reach any other
user's server on loopback. The start-up link therefore trades its token for a cookie that is tied
to a random path, and every page lives below that path. Another server cannot name the path, and
an address that is copied or seen is useless without the cookie.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from ngnd.core.loopback import cross_site_reason

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

COOKIE = "ngn_ui"

# The style sheet is behind the token too, so this page has its own.
_NO_TOKEN_STYLE = """:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 32em; margin: 18vh auto; padding: 0 20px; }
h1 { font-size: 20px; }"""
_NO_TOKEN_STYLE_HASH = base64.b64encode(hashlib.sha256(_NO_TOKEN_STYLE.encode()).digest()).decode()
_NO_TOKEN_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>This link does not work · ngnd</title>
<style>{_NO_TOKEN_STYLE}</style>
<h1>This link has expired, or has no token</h1>
<p>Each <code>ngn ui</code> prints a link of its own, which works until it stops. The address of
a page works only in a browser that has opened that link.</p>
<p>Open the link that the running <code>ngn ui</code> printed, or start it again for a new one.</p>
</html>
"""

SECURITY_HEADERS = [
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; img-src 'self'; "
        f"style-src 'self' 'sha256-{_NO_TOKEN_STYLE_HASH}'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    # Not no-referrer: under that, browsers send `Origin: null` with our own forms.
    ("Referrer-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cross-Origin-Opener-Policy", "same-origin"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
]


class AuthMiddleware:
    """Admits only the browser that followed the start-up link, and adds security headers."""

    def __init__(self, app: WSGIApplication) -> None:
        self.token = secrets.token_urlsafe(24)
        self._app = app
        self._prefix = "/" + secrets.token_hex(8)
        self._cookie = secrets.token_urlsafe(24)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            return start_response(status, headers + SECURITY_HEADERS, exc_info)

        if answer := self._intercept(Request(environ, populate_request=False)):
            answer.headers["Cache-Control"] = "no-store"
            return answer(environ, start)
        environ["SCRIPT_NAME"] = self._prefix
        environ["PATH_INFO"] = environ["PATH_INFO"].removeprefix(self._prefix)
        return self._app(environ, start)

    def _intercept(self, request: Request) -> Response | None:
        origin = request.headers.get("Origin")
        if why := cross_site_reason(request.headers.get("Host"), origin):
            return Response(f"Refused: {why}.\n", 403)
        if origin is None and request.method not in ("GET", "HEAD"):
            return Response("Refused: a change needs an Origin header.\n", 403)
        if request.path == "/favicon.ico":  # browsers ask for it beside plain text
            return Response(status=204)
        if request.path == "/" and _equals_secret(request.args.get("token", ""), self.token):
            response = redirect(self._prefix + "/", 303)
            response.set_cookie(
                COOKIE, self._cookie, path=self._prefix, httponly=True, samesite="Lax"
            )
            return response
        # A page on another port can add a cookie of the same name, but cannot replace ours.
        known = any(
            _equals_secret(cookie, self._cookie) for cookie in request.cookies.getlist(COOKIE)
        )
        if known and request.environ["PATH_INFO"].startswith(self._prefix + "/"):
            return None
        return Response(_NO_TOKEN_PAGE, 401, mimetype="text/html")


def _equals_secret(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
