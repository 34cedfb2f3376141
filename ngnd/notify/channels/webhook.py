"""The `webhook` channel."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from ngnd.core.problem import InvalidError
from ngnd.notify.alert import Alert
from ngnd.notify.channels.base import DEFAULT_TIMEOUT_MS, Channel, ChannelOptions, DeliveryContext
from ngnd.notify.channels.webhook_formats import FORMATS, default_format
from ngnd.notify.errors import ContentRefusedError, DeclinedError
from ngnd.notify.transports import http

_CONTENT_REFUSED_STATUSES = (400, 413, 422)
_MIN_SECRET_CHARS = 6  # a shorter part of a URL is taken for an ordinary word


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
        format_name = options.raw.get("format", default_format(host))
        if not isinstance(format_name, str) or format_name not in FORMATS:
            raise InvalidError(f"format must be one of {', '.join(FORMATS)}")
        headers = _parse_headers(options.raw.get("headers", {}))
        return cls(options.text("webhook"), format_name, headers, options.timeout_ms)

    def send(self, alert: Alert, context: DeliveryContext) -> None:
        format_headers, make_body = FORMATS[self.format]
        headers = {**format_headers, **dict(self.headers)}
        answer = http.post(self.url, make_body(alert), headers, self.timeout_ms)
        if 200 <= answer.status < 300:
            return
        message = f"the server answered {answer.status}"
        if 300 <= answer.status < 400:
            raise DeclinedError(f"{message}; redirects are not followed, so give the final URL")
        may_be_content = answer.status in _CONTENT_REFUSED_STATUSES
        error_class = ContentRefusedError if may_be_content else DeclinedError
        reply = self._without_secrets(answer.body)
        raise error_class(message, reply=reply, retry_after_ms=answer.retry_after_ms)

    def _without_secrets(self, reply: str) -> str:
        """Servers quote the request, as in "Cannot POST /hooks/TOKEN", and may escape it."""
        url = urlsplit(self.url)
        login = url.netloc.rpartition("@")[0]
        request = " ".join([login, url.path, url.query, *(value for _, value in self.headers)])
        secrets = re.findall(rf"[\w-]{{{_MIN_SECRET_CHARS},}}", f"{request} {unquote(request)}")
        if url.password:
            secrets += [url.password, unquote(url.password)]
        for secret in sorted(secrets, key=len, reverse=True):
            reply = reply.replace(secret, "***")
        return reply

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
