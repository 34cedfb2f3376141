"""The api target: one HTTP request. The supervisor enforces the timeout."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import re
from urllib.parse import quote, unquote, urlsplit

from ngnd import __version__
from ngnd.runtime.results import describe, storable
from ngnd.runtime.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from http.client import HTTPResponse

    from ngnd.core.messages import JobContext, Message
    from ngnd.runtime.channel import Channel

MAX_BODY = 64 << 10  # bytes of the response that are kept
VARIABLE = r"\$\{(\w+)\}"
URL_SYNTAX = "%/:@!$&'()*+,;=?[]"
# The library's own messages quote the URL or the header, which the history must not hold.
UNSENDABLE = "the request cannot be sent: look for a line break or a stray sign in url and headers"


class ApiCall:
    def __init__(self, brief: JobContext, channel: Channel) -> None:
        self._channel = channel
        self._secrets = channel.secrets
        self._unknown: set[str] = set()
        self._open: Callable[[], HTTPResponse] | None = None
        with contextlib.suppress(ValueError):
            self._open = self._build(brief["target"])
        "".encode("idna")  # loads the codec ahead of the tick

    def run(self) -> int:
        outcome = self._send()
        for name in sorted(self._unknown):
            self._channel.log("warning", f"${{{name}}} was sent as written: it is not in secrets")
        self._channel.send({"op": "outcome", **outcome})
        return int(outcome["status"] != "success")

    def _send(self) -> Message:
        from http.client import HTTPException, InvalidURL

        try:
            if self._open is None:
                raise ValueError
            with self._open() as response:
                result = self._read(response)
        except OSError as error:  # first, as a refused certificate is a ValueError too
            return {"status": "failure", "reason": "throw", "detail": describe(error)}
        except (ValueError, InvalidURL):
            return {"status": "failure", "reason": "spawn", "detail": UNSENDABLE, "retry": False}
        except HTTPException as error:
            return {"status": "failure", "reason": "throw", "detail": describe(error)}
        if 200 <= response.status < 300:
            return {"status": "success", "result": result}
        detail = f"HTTP {response.status} {response.reason[:200]}".strip()
        if 300 <= response.status < 400:
            detail += "; redirects are not followed, so give the final URL"
        return {"status": "failure", "reason": "status", "detail": detail, "result": result}

    def _expand(self, text: str, escape: Callable[[str], str] = str) -> str:
        def value(match: re.Match[str]) -> str:
            if match[1] in self._secrets:
                return escape(self._secrets[match[1]])
            self._unknown.add(match[1])
            return match[0]

        return re.sub(VARIABLE, value, text)

    def _build(self, target: Message) -> Callable[[], HTTPResponse]:
        url, login = self._locate(target["url"])
        body = None if target["body"] is None else self._expand(target["body"])
        data = None if body is None else os.fsencode(body)
        headers = {"User-Agent": f"ngnd/{__version__}"}
        if login is not None:
            headers["Authorization"] = "Basic " + base64.b64encode(login).decode()
        if body is not None:
            headers["Content-Type"] = _content_type(body)
        for name, value in target["headers"]:
            headers[name.title()] = os.fsencode(self._expand(value)).decode("latin-1")
        return functools.partial(Transport(url).open, target["method"] or "POST", headers, data)

    def _locate(self, template: str) -> tuple[str, bytes | None]:
        """The URL less its login, and that. A secret is escaped to suit the part that it is in."""
        if whole := re.match(VARIABLE, template):
            template = self._expand(whole[0]) + template[whole.end() :]
        parts = urlsplit(template)
        login, at, host = parts.netloc.rpartition("@")
        if parts.scheme not in ("http", "https") or not host:
            raise ValueError
        rest = self._expand(parts.path, lambda secret: quote(secret, "/:@"))
        if parts.query:
            rest += "?" + self._expand(parts.query, lambda secret: quote(secret, ""))
        host = self._expand(host).encode("idna").decode()
        login = self._expand(unquote(login if ":" in login else login + ":"))
        return f"{parts.scheme}://{host}{quote(rest, URL_SYNTAX)}", login.encode() if at else None

    def _read(self, response: HTTPResponse) -> object:
        from http.client import IncompleteRead

        body = response.read(MAX_BODY)
        size = len(body)
        # Read to the end: hanging up early may cancel the work that the server is doing.
        while more := response.read(1 << 16):
            size += len(more)
        if response.length:
            raise IncompleteRead(body, response.length)
        text = body.decode(errors="replace")
        if size > MAX_BODY:
            self._channel.log("warning", f"kept the first {MAX_BODY} of {size} bytes of response")
            return self._without_cut_secret(text)
        if response.headers.get_content_type().endswith("json"):
            with contextlib.suppress(ValueError, RecursionError):
                return storable(json.loads(text))
        return text or None

    def _without_cut_secret(self, text: str) -> str:
        """Masking knows a whole secret only, so drop what may be the start of one."""
        starts = (each[:end] for each in self._secrets.values() for end in range(len(each)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))


def _content_type(body: str) -> str:
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return "text/plain; charset=utf-8"
    return "application/json"
