"""One request to the live endpoint: POST /run, with a task file's code as the body."""

from __future__ import annotations

import hmac
import json
from http import HTTPStatus
from typing import Any

from ngnd.api.client import ControlClient
from ngnd.api.messages import RunCodeRequest
from ngnd.core.audit import VIA_DASHBOARD
from ngnd.core.loopback import cross_site_reason
from ngnd.core.problem import RefusedError
from ngnd.daemon.http_handler import EndpointHandler

_START_TIMEOUT_S = 30  # for the scheduler to give the run an id


class LiveHandler(EndpointHandler):
    """Checks a request's origin, token and size, then has the scheduler run its code."""

    def __init__(self, *args: Any, token: str, control_socket: str, max_code_bytes: int) -> None:
        self._authorization = f"Bearer {token}".encode()
        self._scheduler = ControlClient(control_socket, VIA_DASHBOARD)
        self._max_code_bytes = max_code_bytes
        super().__init__(*args)

    def do_POST(self) -> None:
        if refusal := self._check_request():
            status, message = refusal
            self._respond_json(status, {"error": message})
            return
        size = int(self.headers["Content-Length"])
        body = self.rfile.read(size)
        try:
            if len(body) < size:
                raise RefusedError("the code was cut short")
            request = RunCodeRequest(code=body.decode("utf-8-sig"))
            reply = self._scheduler.send(request, _START_TIMEOUT_S)
            self._respond_json(HTTPStatus.OK, {"run": reply.run_id})
        except UnicodeDecodeError:
            self._respond_json(HTTPStatus.UNPROCESSABLE_ENTITY, {"error": "the code is not UTF-8"})
        except RefusedError as error:
            self._respond_json(HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error)})

    do_GET = do_POST  # so that a browser is told how to use the endpoint

    def _check_request(self) -> tuple[HTTPStatus, str] | None:
        headers = self.headers
        if message := cross_site_reason(headers["Host"], headers["Origin"]):
            return HTTPStatus.FORBIDDEN, message
        if not hmac.compare_digest(headers.get("Authorization", "").encode(), self._authorization):
            return HTTPStatus.UNAUTHORIZED, "this needs its token; use it through ngn ui --live"
        if (self.command, self.path) != ("POST", "/run"):
            return HTTPStatus.NOT_FOUND, "send the code by POST to /run"
        size = headers.get("Content-Length", "")
        if not size.isdecimal():
            return HTTPStatus.LENGTH_REQUIRED, "send a Content-Length"
        # The length is checked first, since int() refuses a very long number.
        if len(size) > 9 or int(size) > self._max_code_bytes:
            message = f"the code is over {self._max_code_bytes} bytes"
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message
        return None

    def _respond_json(self, status: HTTPStatus, body: dict[str, Any]) -> None:
        self.respond(status, "application/json", json.dumps(body).encode())
