"""Alerts and pings over HTTP."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from urllib.parse import urlsplit

from ngnd.core.channels import Webhook
from ngnd.core.problem import InvalidError
from ngnd.notify.alert import Alert
from ngnd.notify.senders import ContentError, DeclinedError, FinalError, UndeliveredError
from ngnd.system import web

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
        advice = "; redirects are not followed, so give the final URL" * (300 <= status < 400)
        raise error(f"the server answered {status}{advice}")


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
        with web.request(url, headers, body.encode(), timeout / 1000) as response:
            return response.status
    except InvalidError as error:
        raise UndeliveredError(str(error)) from None
