"""ngn ui, from the command line."""

import shutil
import socket
import urllib.request

import psutil
import pytest

from tests.support.dashboard import serving


def first_page(link):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )
    with opener.open(link) as response:
        return response.read().decode()


def test_it_listens_on_loopback_only_and_leaves_the_history_as_it_was(busy_history):
    before = busy_history.read_bytes()
    with serving("--db", busy_history) as (link, ui):
        assert "scrape/prices" in first_page(link)
        process = psutil.Process(ui.pid)
        sockets = getattr(process, "net_connections", None) or process.connections
        assert {each.laddr.ip for each in sockets()} == {"127.0.0.1"}
    assert busy_history.read_bytes() == before


def test_requests_go_only_to_the_scheduler_that_writes_the_history_shown(project, busy_history):
    project.start()
    copy = shutil.copy(busy_history, project.root / "copy.sqlite")
    with serving("--root", project.root, "--db", copy) as (link, _):
        assert "Pause all" not in first_page(link)
    with serving("--root", project.root, "--db", project.locations.history) as (link, _):
        assert "Pause all" in first_page(link)


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["--db", "missing.sqlite"], 1, "missing.sqlite: No such file"),
        (["--db", "ngn.yaml"], 1, "not a database"),
        (["--port", "70000"], 2, "0 to 65535"),
        (["--live", "http://shop.test:4545"], 2, "the URL that ngn run prints"),
    ],
)
def test_refusals(project, args, code, words):
    result = project.ngn("ui", *args, cwd=project.root)
    assert (result.returncode, words in result.stderr) == (code, True), result.stderr


def test_a_busy_port_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as other:
        result = project.ngn("ui", "--port", other.getsockname()[1])
    assert (result.returncode, "choose another with --port" in result.stderr) == (1, True)
