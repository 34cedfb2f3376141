"""Local SMTP and HTTP servers that keep what they are sent, and can be taken down."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from aiosmtpd.controller import Controller

from tests.support.ports import reserve_port


class Call(NamedTuple):
    """One request that a `Web` received."""

    path: str
    headers: object
    body: str


class Web:
    """An HTTP server. It refuses connections until `up`, and `answer` chooses each status."""

    def __init__(self):
        self._server = None
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.calls = []  # those that were accepted
        self.tries = 0
        self.answer = lambda call: 200
        self.error_headers, self.error_body = {}, ""  # for any other status than 200

    @property
    def alerts(self):
        return [json.loads(call.body) for call in self.calls]

    @property
    def events(self):
        return [alert["event"] for alert in self.alerts]

    def up(self):
        web = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"])).decode()
                call = Call(self.path, self.headers, body)
                web.tries += 1
                if (status := web.answer(call)) == 200:
                    web.calls.append(call)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                for name, value in web.error_headers.items() if status != 200 else ():
                    self.send_header(name, value)
                self.end_headers()
                if status != 200:
                    self.wfile.write(web.error_body.encode())

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def close(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()


class Mailbox:
    """An SMTP server. It refuses connections until `up`, and always refuses nobody@."""

    def __init__(self):
        self._server = None
        self.port = reserve_port()
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.messages, self.recipients = [], []
        self.greylist = set()
        self.refusal = None  # the reply to every message, if it takes none

    @property
    def events(self):
        return [message["X-Ngn-Event"] for message in self.messages]

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 no such user"
        if address in self.greylist:
            return "451 try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.refusal:
            return self.refusal
        self.recipients.append(envelope.rcpt_tos)
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.SMTP))
        return "250 OK"

    def up(self, **options):
        self._server = Controller(self, "127.0.0.1", self.port, ready_timeout=60, **options)
        self._server.start()
        return self

    def close(self):
        if self._server:
            self._server.stop()
