"""The server behind the daemon's HTTP endpoints."""

from __future__ import annotations

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from typing import Any

from ngnd.core.problem import InvalidError
from ngnd.system.deadline import deadline

MAX_CLIENTS = 8
REQUEST_TIMEOUT_S = 20  # for a whole request and its response
_ACCEPT_RETRY_S = 0.1

# Takes the client's socket, its address and the server, as a request handler's class does.
HandlerFactory = Callable[[Any, Any, Any], socketserver.BaseRequestHandler]


class EndpointServer(socketserver.ThreadingTCPServer):
    """The standard library's threading server, with limits on clients and on their time.

    Making one binds the address, or raises OSError. The base is not `http.server.HTTPServer`,
    which adds only a DNS look-up, because importing that would load OpenSSL into an idle daemon.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, handler: HandlerFactory, name: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), handler)
        self._client_slots = threading.Semaphore(MAX_CLIENTS)
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, as close would not
        self._thread.join()
        self.server_close()

    def _serve(self) -> None:
        # `serve_forever` would wake twice a second to check for a stop.
        while not self._stopping:
            self.handle_request()

    # Methods that socketserver calls

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # or [::] would listen on IPv4 too
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            if not self._stopping:  # out of descriptors; an immediate retry would spin
                time.sleep(_ACCEPT_RETRY_S)
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._client_slots.acquire(blocking=False)

    def process_request(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # no thread could be started
            self._client_slots.release()
            self.shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            # The client may hang up, or be cut off for taking too long.
            with contextlib.suppress(OSError, InvalidError), deadline(REQUEST_TIMEOUT_S) as watch:
                watch(request.fileno())
                super().finish_request(request, client_address)
        finally:
            self._client_slots.release()
