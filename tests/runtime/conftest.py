import functools
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from ngnd.runtime import run_info
from tests.support.project import Project
from tests.support.tasks import local_context, run_task


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One scheduler for a module's tests, each of which names its tasks after itself."""
    project = Project(tmp_path_factory.mktemp("project")).start()
    yield project
    project.close()
    assert "Traceback" not in project.log, project.log


@pytest.fixture
def key(request):
    return re.sub(r"\W", "_", request.node.name)[5:90]


@pytest.fixture
def run(shared, key):
    return functools.partial(run_task, shared, key=key)


@pytest.fixture
def ctx(tmp_path):
    return local_context(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """The runtime's wall clock, in milliseconds. It moves only when a test moves it."""
    fake = SimpleNamespace(now=1_800_000_000_000, monotonic=time.monotonic)
    fake.time_ns = lambda: fake.now * 1_000_000
    monkeypatch.setattr(run_info, "time", fake)
    return fake


class PageHandler(BaseHTTPRequestHandler):
    """Answers a test's HTTP requests, and records each in `server.seen`."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.seen.append(
            SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
        )
        if self.path == "/hang":
            self.server.closing.wait(120)
            return
        if self.path == "/hints":
            self.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        status, text, headers = self.server.pages.get(self.path, (200, "hello", {}))
        self.send_response(status)
        for name, value in {"Content-Length": len(text.encode()), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    """A web server. `pages` maps a path to (status, text, headers); `seen` has the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), PageHandler) as server:
        server.pages, server.seen, server.closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
