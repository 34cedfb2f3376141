"""One rule for proxies and logins, whether a job or the scheduler makes the request."""

import base64
import contextlib
import json
import socketserver
import threading

import pytest

from ngnd.core.problem import InvalidError
from ngnd.system import web
from tests.support.tasks import trigger

LOGIN = b"Proxy-Authorization: Basic " + base64.b64encode(b"me:hunter/2")
TLS_HANDSHAKE = b"\x16\x03"


class RecordingProxy(socketserver.BaseRequestHandler):
    """Keeps the first bytes of each connection, and forwards nothing."""

    def handle(self):
        self.server.received.append(self.request.recv(65536))
        with contextlib.suppress(OSError):
            self.request.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")


@pytest.fixture
def proxy():
    with socketserver.TCPServer(("127.0.0.1", 0), RecordingProxy) as server:
        server.received = []
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["job", "scheduler"])
def get(request, shared, key, monkeypatch):
    """Make a GET with these variables set. Returns the status or the error, as text."""

    def from_job(url, env, headers):
        target = {"type": "api", "method": "GET", "url": url, "headers": headers}
        definition = {"schedule": "@manual", "target": target, "env": env}
        shared.write(f"tasks/{key}.yaml", json.dumps(definition))
        return trigger(shared, key)["detail"] or "HTTP 200"

    def from_scheduler(url, env, headers):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        try:
            with web.request(url, headers, None, 30) as response:
                return f"HTTP {response.status}"
        except InvalidError as error:
            return str(error)

    send = from_job if request.param == "job" else from_scheduler
    return lambda url, headers=(), **env: send(url, {"no_proxy": "", **env}, dict(headers))


def test_a_login_for_an_https_proxy_is_never_sent_unencrypted(get, site, proxy):
    url = site.url.replace("http", "https")
    error = get(url, https_proxy=f"https://me:hunter2@{proxy.address}")
    assert "would go unencrypted" in error
    assert "hunter2" not in error
    assert proxy.received == []


def test_an_http_url_reaches_an_https_proxy_over_tls(get, site, proxy):
    get(site.url, http_proxy=f"https://me:hunter2@{proxy.address}")
    assert [data[:2] for data in proxy.received] == [TLS_HANDSHAKE]


@pytest.mark.parametrize("prefix", ["http://", ""])
def test_a_tunnel_carries_the_proxy_login_and_not_the_server_login(get, site, proxy, prefix):
    host = site.url.removeprefix("http://")
    error = get(f"https://you:secret@{host}", https_proxy=f"{prefix}me:hunter/2@{proxy.address}/")
    (data,) = proxy.received
    assert data.startswith(f"CONNECT {host} ".encode())
    assert LOGIN in data and b"\nAuthorization" not in data
    assert "407" in error


def test_a_proxy_of_another_protocol_is_refused(get, site, proxy):
    error = get(site.url.replace("http", "https"), https_proxy=f"socks5://me:pw@{proxy.address}")
    assert (error, proxy.received) == ("the proxy's URL must start with http:// or https://", [])


def test_no_proxy_keeps_the_proxy_login_from_the_server(get, site, proxy):
    status = get(site.url, http_proxy=f"http://me:pw@{proxy.address}", no_proxy="127.0.0.1")
    assert (status, proxy.received) == ("HTTP 200", [])
    assert "Proxy-Authorization" not in site.seen[0].headers


def test_a_header_wins_over_a_login_in_the_url(get, site):
    assert get(site.url.replace("//", "//me:pw@"), {"authorization": "Bearer x"}) == "HTTP 200"
    assert site.seen[0].headers.get_all("Authorization") == ["Bearer x"]
