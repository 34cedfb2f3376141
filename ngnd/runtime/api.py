"""The api target: one HTTP request. The supervisor enforces the timeout."""

from __future__ import annotations

import contextlib
import json
import os
import re
from http.client import HTTPException, IncompleteRead, InvalidURL
from urllib.parse import quote, unquote, urlsplit

from ngnd.runtime.results import describe, storable
from ngnd.system.http_client import HttpRequest, RequestRefusedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from http.client import HTTPResponse

    from ngnd.core.messages import JobContext, Message
    from ngnd.runtime.supervisor_client import SupervisorClient

MAX_KEPT_BYTES = 64 << 10  # of the response's body
_READ_BYTES = 64 << 10
_SECRET_REFERENCE = re.compile(r"\$\{(\w+)\}")
_URL_SYNTAX = "%/:@!$&'()*+,;=?[]"
# The library's own messages quote the URL or the header, which the history must not hold.
_UNSENDABLE = "the request cannot be sent: look for a line break or a stray sign in url and headers"


class ApiRunner:
    """Builds an api target's request before the tick; `run` sends it and reports the outcome."""

    def __init__(self, context: JobContext, supervisor: SupervisorClient) -> None:
        self._supervisor = supervisor
        self._secrets = supervisor.secrets
        self._unknown_names: set[str] = set()
        self._request: HttpRequest | ValueError
        try:
            self._request = self._build_request(context["target"])
        except ValueError as error:
            self._request = error  # reported at the tick, as the run's outcome

    def run(self) -> int:
        outcome = self._send()
        for name in sorted(self._unknown_names):
            self._supervisor.log(
                "warning", f"${{{name}}} was sent as written: it is not in secrets"
            )
        self._supervisor.send({"op": "outcome", **outcome})
        return 0 if outcome["status"] == "success" else 1

    def _send(self) -> Message:
        try:
            if isinstance(self._request, ValueError):
                raise self._request
            self._request.connect()
            with self._request.send() as response:
                result = self._read_result(response)
        except OSError as error:  # first, as a refused certificate is a ValueError too
            return {"status": "failure", "reason": "throw", "detail": describe(error)}
        except (ValueError, InvalidURL) as error:
            detail = str(error) if isinstance(error, RequestRefusedError) else _UNSENDABLE
            return {"status": "failure", "reason": "spawn", "detail": detail, "retry": False}
        except HTTPException as error:
            return {"status": "failure", "reason": "throw", "detail": describe(error)}
        if 200 <= response.status < 300:
            return {"status": "success", "result": result}
        detail = f"HTTP {response.status} {response.reason[:200]}".strip()
        if 300 <= response.status < 400:
            detail += "; redirects are not followed, so give the final URL"
        return {"status": "failure", "reason": "status", "detail": detail, "result": result}

    def _expand(self, text: str, escape: Callable[[str], str] = str) -> str:
        """`text` with each `${NAME}` replaced by that secret."""

        def value(match: re.Match[str]) -> str:
            if match[1] in self._secrets:
                return escape(self._secrets[match[1]])
            self._unknown_names.add(match[1])
            return match[0]

        return _SECRET_REFERENCE.sub(value, text)

    def _build_request(self, target: Message) -> HttpRequest:
        url = self._expand_url(target["url"])
        headers, body = {}, None
        if target["body"] is not None:
            text = self._expand(target["body"])
            headers["Content-Type"] = _content_type(text)
            body = os.fsencode(text)
        for name, value in target["headers"]:
            # http.client encodes a header as Latin-1, so this makes it send our bytes.
            headers[name] = os.fsencode(self._expand(value)).decode("latin-1")
        return HttpRequest(target["method"] or "POST", url, headers, body)

    def _expand_url(self, template: str) -> str:
        """A secret is escaped to suit its part of the URL. One at the start is a URL itself."""
        if leading := _SECRET_REFERENCE.match(template):
            template = self._expand(leading[0]) + template[leading.end() :]
        parts = urlsplit(template)
        login, at_sign, host = parts.netloc.rpartition("@")
        login = quote(self._expand(unquote(login)), ":")
        path = self._expand(parts.path, lambda secret: quote(secret, "/:@"))
        if parts.query:
            path += "?" + self._expand(parts.query, lambda secret: quote(secret, ""))
        return f"{parts.scheme}://{login}{at_sign}{self._expand(host)}{quote(path, _URL_SYNTAX)}"

    def _read_result(self, response: HTTPResponse) -> object:
        body = response.read(MAX_KEPT_BYTES)
        size = len(body)
        # Read to the end: hanging up early may cancel the work that the server is doing.
        while more := response.read(_READ_BYTES):
            size += len(more)
        if response.length:
            raise IncompleteRead(body, response.length)
        text = body.decode(errors="replace")
        if size > MAX_KEPT_BYTES:
            warning = f"kept the first {MAX_KEPT_BYTES} of {size} bytes of response"
            self._supervisor.log("warning", warning)
            return self._drop_partial_secret(text)
        if response.headers.get_content_type().endswith("json"):
            with contextlib.suppress(ValueError, RecursionError):
                return storable(json.loads(text))
        return text or None

    def _drop_partial_secret(self, text: str) -> str:
        """Masking finds only whole secrets, so drop an ending that may be the start of one."""
        longest = 0
        for secret in self._secrets.values():
            for length in range(longest + 1, len(secret)):
                if text.endswith(secret[:length]):
                    longest = length
        return text[: len(text) - longest]


def _content_type(body: str) -> str:
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return "text/plain; charset=utf-8"
    return "application/json"
