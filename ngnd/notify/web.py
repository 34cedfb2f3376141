"""Alerts and pings over HTTP. Redirects are not followed: they would take the secret elsewhere."""

from __future__ import annotations

import base64
import html
import json
import ssl
import string
import urllib.request
from collections.abc import Mapping
from functools import cache
from http.client import HTTPException
from urllib.error import URLError
from urllib.parse import quote, unquote, urlsplit

from ngnd import __version__
from ngnd.core.channels import Webhook
from ngnd.notify.alert import Alert
from ngnd.notify.senders import ContentError, DeclinedError, FinalError, UndeliveredError, reason

_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
_JSON = {"Content-Type": "application/json"}
_PING_TIMEOUT = 10_000


def call_hook(channel: Webhook, alert: Alert) -> None:
    if channel.format == "text":
        kind, body = _TEXT, alert.text(4000)  # ntfy turns a longer message into a file
    else:
        kind, body = _JSON, json.dumps(_payload(channel.format, alert))
    status = _post(channel.url, body, {**kind, **dict(channel.headers)}, channel.timeout)
    if not 200 <= status < 300:
        error = ContentError if status in (400, 413, 422) else DeclinedError
        raise error(f"the server answered {status}")


def _payload(style: str, alert: Alert) -> dict[str, object]:
    if style == "json":
        return {"text": alert.text(16_000), "subject": alert.subject, **alert._asdict()}
    # In a code block that it cannot close, a job's output is neither markup nor a mention.
    text = alert.text(1900 if style == "discord" else 3500).replace("```", "'''")
    if style == "discord":
        return {"content": f"```\n{text}```", "allowed_mentions": {"parse": []}}
    return {"text": f"```\n{html.escape(text, quote=False)}```"}


def ping(url: str, signal: str, run: str, body: str) -> None:
    """`signal` is `start`, `fail`, or empty for a success."""
    parts = urlsplit(url)
    path = f"{parts.path.rstrip('/')}/{signal}" if signal else parts.path
    query = "&".join(filter(None, [parts.query, f"rid={run}"]))
    status = _post(parts._replace(path=path, query=query).geturl(), body, _TEXT, _PING_TIMEOUT)
    if status >= 500 or status in (408, 429):
        raise UndeliveredError(f"the server answered {status}")
    if status >= 300 and signal != "start":  # some monitors know only of outcomes
        raise FinalError(f"the server answered {status}")


def _post(url: str, body: str, headers: Mapping[str, str], timeout: int) -> int:
    try:
        parts = urlsplit(url)
        headers = {"User-Agent": f"ngnd/{__version__}", **headers}
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        parts = parts._replace(
            netloc=parts.netloc.rpartition("@")[2],
            path=quote(parts.path, string.punctuation),
            query=quote(parts.query, string.punctuation),
        )
        request = urllib.request.Request(parts.geturl(), body.encode(), dict(headers))
        with _opener(parts.scheme).open(request, timeout=timeout / 1000) as response:
            return int(response.status)
    except URLError as error:
        raise UndeliveredError(reason(error.reason)) from None
    except (OSError, HTTPException, ValueError) as error:
        raise UndeliveredError(reason(error)) from None


@cache
def _opener(scheme: str) -> urllib.request.OpenerDirector:
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    if scheme == "https":
        opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
    return opener
