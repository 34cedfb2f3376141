"""The live endpoint."""

import contextlib
import http.client
import json
import socket
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.daemon import live
from tests.support import wait_for


def settings_of(project, port):
    Path(project.locations.state).mkdir(exist_ok=True)
    return Settings(locations=project.locations, db_path=project.locations.history, port=port)


def send(project, body=b"", method="POST", **headers):
    kept = json.loads(Path(live.token_file(project.locations)).read_text())
    with contextlib.closing(http.client.HTTPConnection(urlsplit(kept["url"]).netloc)) as link:
        link.request(method, "/run", body, {"Authorization": f"Bearer {kept['token']}", **headers})
        response = link.getresponse()
        return response.status, json.load(response)


@pytest.fixture
def endpoint(project):
    """An endpoint whose scheduler is not running."""
    url, stop = live.start(settings_of(project, 0))
    yield url
    stop()
    assert not Path(live.token_file(project.locations)).exists()


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"Authorization": ""}, 401, "token"),
        ({"Authorization": "Bearer é"}, 401, "token"),
        ({"Host": "shop.test"}, 403, "Host"),
        ({"Origin": "http://127.0.0.1:1"}, 403, "other sites"),
        ({"method": "GET"}, 404, "POST"),
        ({"Content-Length": "-1"}, 411, "Content-Length"),
        ({"Content-Length": str(live.MAX_CODE_BYTES + 1)}, 413, "is over"),
        ({"Content-Length": "9" * 5000}, 413, "is over"),
        ({"body": b"\xff"}, 422, "UTF-8"),
        ({"body": b"def task(ctx): pass"}, 422, "not running"),
    ],
)
def test_refusals(project, endpoint, request_, status, words):
    got, answer = send(project, **request_)
    assert (got, words in answer["error"]) == (status, True)


def test_the_token_is_in_a_private_file_and_not_in_the_url(project, endpoint):
    assert stat.S_IMODE(Path(live.token_file(project.locations)).stat().st_mode) == 0o600
    assert endpoint == f"http://127.0.0.1:{urlsplit(endpoint).port}"


def test_only_the_default_port_is_given_up_when_busy(project, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(RefusedError, match=f"port: cannot listen on 127.0.0.1:{port}"):
            live.start(settings_of(project, port))
        monkeypatch.setattr(live, "LIVE_PORT", port)
        url, stop = live.start(settings_of(project, port))
        stop()
    assert urlsplit(url).port != port


def test_a_project_may_do_without_it(project):
    project.configure("port: none")
    assert project.start().ask("status")
    assert not Path(live.token_file(project.locations)).exists()


def test_it_loads_no_http_server_until_it_is_used():
    code = "import sys, ngnd.daemon.live; print({'http.server', '_hashlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_code_runs_through_the_scheduler(project):
    project.configure("port: 0")
    project.start()
    status, answer = send(project, "\ufeffdef task(ctx):\r\n    return 'é'\r\n".encode())
    assert status == 200
    sql = "SELECT result FROM task_runs WHERE id = ? AND status = 'success'"
    [run] = wait_for(lambda: project.rows(sql, answer["run"]))
    assert json.loads(run["result"]) == "é"
