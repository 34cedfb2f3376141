"""The limits of the server behind the metrics and live endpoints."""

import contextlib
import os
import socket
import time
from http import HTTPStatus
from pathlib import Path

import pytest

from ngnd.daemon import http_server
from ngnd.daemon.http_handler import EndpointHandler
from tests.support import wait_for


class HelloHandler(EndpointHandler):
    """Answers every GET. It never times out by itself, so only the server's limits apply."""

    timeout = None

    def do_GET(self):
        self.respond(HTTPStatus.OK, "text/plain", b"hello")


@pytest.fixture
def server():
    server = http_server.EndpointServer("127.0.0.1", 0, HelloHandler, "test")
    server.start()
    yield server
    server.stop()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def is_served(server):
    with connect(server) as client, contextlib.suppress(ConnectionError):
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with client.makefile("rb") as response:
            return response.read().endswith(b"hello")
    return False


def test_clients_past_the_limit_are_turned_away_until_one_leaves(server):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(http_server.MAX_CLIENTS)]
        assert not is_served(server)
        silent[0].close()
        wait_for(lambda: is_served(server), "a free slot")


def test_a_request_that_never_ends_is_cut_off(server, monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_TIMEOUT_S", 0.2)
    with connect(server) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /")
        for _ in range(3000):
            client.sendall(b"x")
            time.sleep(0.01)


def test_it_does_not_wake_while_idle(server):
    assert is_served(server)
    status = Path(f"/proc/{os.getpid()}/task/{server._thread.native_id}/status")

    def slept_through():
        before = status.read_text().partition("voluntary")[2]
        time.sleep(1.2)
        return before == status.read_text().partition("voluntary")[2]

    wait_for(slept_through, "a quiet period")
