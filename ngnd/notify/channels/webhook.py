"""The `webhook` channel."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from ngnd.core.problem import InvalidError
from ngnd.notify.alert import Alert
from ngnd.notify.channels.base import DEFAULT_TIMEOUT_MS, Channel, ChannelOptions, DeliveryContext
from ngnd.notify.errors import ContentRefusedError, DeclinedError
from ngnd.notify.transports import http

_MAX_JSON_TEXT_BYTES = 16_000
_MAX_SLACK_BYTES = 3500
_MAX_DISCORD_BYTES = 1900
_MAX_TEXT_BYTES = 4000  # ntfy turns a longer message into a file
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_CONTENT_REFUSED_STATUSES = (400, 413, 422)


def _code_block(text: str) -> str:
    """In a code block that it cannot close, a job's output is neither markup nor a mention."""
    return "```\n" + text.replace("```", "'''") + "```"


def _json_body(alert: Alert) -> str:
    text = alert.text(_MAX_JSON_TEXT_BYTES)
    return json.dumps({"text": text, "subject": alert.subject, **alert.to_json()})


def _slack_body(alert: Alert) -> str:
    text = alert.text(_MAX_SLACK_BYTES).translate(_SLACK_ESCAPES)
    return json.dumps({"text": _code_block(text)})


def _discord_body(alert: Alert) -> str:
    content = _code_block(alert.text(_MAX_DISCORD_BYTES))
    return json.dumps({"content": content, "allowed_mentions": {"parse": []}})


def _text_body(alert: Alert) -> str:
    return alert.text(_MAX_TEXT_BYTES)


# For each value of `format`: the request's headers, and the function that makes its body.
FORMATS: dict[str, tuple[Mapping[str, str], Callable[[Alert], str]]] = {
    "json": (http.JSON_HEADERS, _json_body),
    "slack": (http.JSON_HEADERS, _slack_body),
    "discord": (http.JSON_HEADERS, _discord_body),
    "text": (http.TEXT_HEADERS, _text_body),
}
_DEFAULT_FORMAT_BY_HOST = {"hooks.slack.com": "slack", "discord.com": "discord", "ntfy.sh": "text"}


@dataclass(frozen=True)
class WebhookChannel(Channel):
    """Posts each alert to a URL, in one of `FORMATS`."""

    kind = "webhook"
    label = "webhook: URL"
    option_names = ("format", "headers")

    url: str = field(repr=False)
    format: str = "json"
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    timeout_ms: int = DEFAULT_TIMEOUT_MS

    @classmethod
    def parse(cls, options: ChannelOptions) -> Self:
        host = options.url("webhook", ("https", "http")).hostname or ""
        format_name = options.raw.get("format", _DEFAULT_FORMAT_BY_HOST.get(host, "json"))
        if not isinstance(format_name, str) or format_name not in FORMATS:
            raise InvalidError(f"format must be one of {', '.join(FORMATS)}")
        headers = _parse_headers(options.raw.get("headers", {}))
        return cls(options.text("webhook"), format_name, headers, options.timeout_ms)

    def send(self, alert: Alert, context: DeliveryContext) -> None:
        format_headers, make_body = FORMATS[self.format]
        headers = {**format_headers, **dict(self.headers)}
        status = http.post(self.url, make_body(alert), headers, self.timeout_ms)
        if 200 <= status < 300:
            return
        message = f"the server answered {status}"
        if status in _CONTENT_REFUSED_STATUSES:
            raise ContentRefusedError(message)
        if 300 <= status < 400:
            message += "; redirects are not followed, so give the final URL"
        raise DeclinedError(message)

    def has_secret(self) -> bool:
        return True  # whoever knows the URL can post to it


def _parse_headers(raw: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(raw, Mapping):
        raise InvalidError("headers must be a mapping, such as {Authorization: Bearer abc}")
    headers = tuple((str(name), str(value).strip()) for name, value in raw.items())
    for name, value in headers:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not re.fullmatch(r"[ -~]*", value):
            raise InvalidError("a header is a plain name and one line of ASCII text")
    return headers
