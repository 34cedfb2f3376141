"""One request to the live endpoint: POST /run, with a task file's code as the body."""

from __future__ import annotations

import hmac
import json
import socket
from http import HTTPStatus
from typing import Any

from ngnd.core.loopback import cross_site_reason
from ngnd.core.problem import RefusedError
from ngnd.daemon.http_request import HttpRequest
from ngnd.system.control import ask

PATIENCE = 30  # seconds for the scheduler to name the run


class LiveRequest(HttpRequest):
    def __init__(self, link: socket.socket, token: str, control: str, max_code: int) -> None:
        self._bearer = f"Bearer {token}".encode()
        self._control = control
        self._max_code = max_code
        super().__init__(link)

    def do_POST(self) -> None:
        if refusal := self._refusal():
            self._reply(refusal[0], {"error": refusal[1]})
            return
        size = int(self.headers["Content-Length"])
        body = self.rfile.read(size)
        try:
            if len(body) < size:
                raise RefusedError("the code was cut short")
            request = {"op": "live", "code": body.decode("utf-8-sig")}
            self._reply(HTTPStatus.OK, {"run": ask(self._control, request, PATIENCE)["run"]})
        except UnicodeDecodeError:
            self._reply(HTTPStatus.UNPROCESSABLE_ENTITY, {"error": "the code is not UTF-8"})
        except RefusedError as error:
            self._reply(HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error)})

    do_GET = do_POST

    def _refusal(self) -> tuple[HTTPStatus, str] | None:
        headers = self.headers
        if why := cross_site_reason(headers["Host"], headers["Origin"]):
            return HTTPStatus.FORBIDDEN, why
        if not hmac.compare_digest(headers.get("Authorization", "").encode(), self._bearer):
            return HTTPStatus.UNAUTHORIZED, "this needs its token; use it through ngn ui --live"
        if (self.command, self.path) != ("POST", "/run"):
            return HTTPStatus.NOT_FOUND, "send the code by POST to /run"
        size = headers.get("Content-Length", "")
        if not size.isdecimal():
            return HTTPStatus.LENGTH_REQUIRED, "send a Content-Length"
        if len(size) > 9 or int(size) > self._max_code:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the code is over {self._max_code} bytes"
        return None

    def _reply(self, status: HTTPStatus, answer: dict[str, Any]) -> None:
        self.answer(status, "application/json", json.dumps(answer).encode())
