"""The api and handler targets."""

import base64
import functools
import json
import shutil
import socket
import ssl
import subprocess

import pytest

from ngnd.runtime.registry import wants_context
from tests.support import need
from tests.support.tasks import trigger

JSON = {"Content-Type": "application/json"}


def define(project, key, target, **fields):
    definition = {"schedule": "@manual", "target": target, **fields}
    project.write(f"tasks/{key}.yaml", json.dumps(definition, ensure_ascii=False))
    return trigger(project, key)


@pytest.fixture
def call(shared, key):
    def call(url, task=(), **target):
        return define(shared, key, {"type": "api", "url": url, **target}, **dict(task))

    return call


def test_a_call_is_a_post_and_its_answer_the_result(call, site):
    site.pages["/caf%C3%A9?a=1%202"] = 201, '{"made": [1, NaN]}', JSON
    row = call(site.url + "/café?a=1%202", body='{"é": 1}', headers={"X-Job": "yes"})
    assert (row["status"], row["result"]) == ("success", {"made": [1, None]})
    (request,) = site.seen
    assert (request.method, request.body, request.headers["X-Job"]) == ("POST", '{"é": 1}', "yes")
    assert request.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("status", [302, 404, 503])
def test_outside_2xx_fails_and_redirects_are_not_followed(call, site, status):
    site.pages["/"] = status, "not now", {"Location": "/elsewhere"}
    row = call(site.url, method="GET")
    assert (row["reason"], row["result"], len(site.seen)) == ("status", "not now", 1)
    assert row["detail"].startswith(f"HTTP {status}")


def test_an_interim_response_is_skipped(call, site):
    row = call(site.url + "/hints")
    assert (row["status"], row["result"]) == ("success", "hello")


def test_a_silent_server_is_a_timeout(call, site):
    assert call(site.url + "/hang", {"timeout": "300ms"})["reason"] == "timeout"


def test_an_answer_cut_short_is_a_failure(call, site):
    site.pages["/"] = 200, "half", {"Content-Length": "100"}
    assert call(site.url)["reason"] == "throw"


def test_a_refused_connection_is_a_throw_that_names_no_password(call):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        row = call(f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/")
    assert (row["reason"], "refused" in row["detail"]) == ("throw", True)
    assert "hunter2" not in str(row)


def test_https_checks_the_certificate(call, site, tmp_path):
    need(shutil.which("openssl"), "openssl is not installed")
    certificate, private = str(tmp_path / "cert.pem"), str(tmp_path / "private.key")
    options = "-x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", certificate, "-keyout", private]
    subprocess.run(["openssl", "req", *options.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private)
    site.get_request = lambda: (context.wrap_socket(site.socket.accept()[0], True), None)
    url = site.url.replace("http", "https")
    assert "CERTIFICATE_VERIFY_FAILED" in call(url)["detail"]
    subprocess.run(["openssl", "rehash", tmp_path], check=True, capture_output=True)
    unused_proxy = {"https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1"}
    for roots in {"SSL_CERT_FILE": certificate}, {"SSL_CERT_DIR": str(tmp_path)}:
        assert call(url, {"env": roots})["result"] == "hello"
        assert call(url, {"env": roots | unused_proxy})["result"] == "hello"
    assert "CERTIFICATE_VERIFY_FAILED" in call(url, {"env": unused_proxy})["detail"]
    assert len(site.seen) == 4


@pytest.mark.parametrize("proxied", [False, True])
def test_a_request_is_the_same_through_a_proxy(call, site, proxied):
    env = {"http_proxy": site.url, "no_proxy": ""} if proxied else {}
    headers = {"user-agent": "mine", "CONTENT-TYPE": "text/csv"}
    assert call(site.url + "/?a=1", {"env": env}, body="1,2", headers=headers)["result"] == "hello"
    (request,) = site.seen
    assert (request.path, request.body) == (site.url * proxied + "/?a=1", "1,2")
    assert sorted(request.headers.items()) == [
        ("Accept-Encoding", "identity"),
        ("Connection", "close"),
        ("Content-Length", "3"),
        ("Content-Type", "text/csv"),
        ("Host", site.url.removeprefix("http://")),
        ("User-Agent", "mine"),
    ]


def test_secrets_and_logins_are_sent_and_not_kept(call, site, tmp_path):
    token = "t0k/en&#@:x"
    (tmp_path / "token").write_text(token + "\n")
    site.pages["/?t=t0k%2Fen%26%23%40%3Ax"] = 200, f"you sent {token}", {}
    row = call(
        site.url.replace("//", "//m%40e:${TOKEN}@") + "/?t=${TOKEN}",
        {"secrets": {"TOKEN": str(tmp_path / "token")}},
        headers={"X-Token": "${TOKEN}"},
        body="${TOKEN} $HOME",
    )
    (request,) = site.seen
    assert (request.headers["X-Token"], request.body) == (token, f"{token} $HOME")
    assert base64.b64decode(request.headers["Authorization"][6:]).decode() == f"m@e:{token}"
    assert row["result"].startswith("you sent")
    assert token not in str(row)


def test_a_secret_cannot_add_a_header(call, site, tmp_path):
    (tmp_path / "token").write_text("first\r\nX-Extra: second")
    task = {"secrets": {"TOKEN": str(tmp_path / "token")}, "retry": 1}
    row = call(site.url, task, headers={"X-Token": "private ${TOKEN}"})
    assert (row["reason"], row["attempt"], site.seen) == ("spawn", 1, [])
    assert "private" not in str(row)


def test_a_long_answer_is_cut_and_leaves_no_half_of_a_secret(call, site, tmp_path):
    (tmp_path / "token").write_text("swordfish")
    site.pages["/"] = 200, "x" * (65536 - 5) + "swordfish" + "y" * 3_000_000, {}
    row = call(site.url, {"secrets": {"TOKEN": str(tmp_path / "token")}})
    assert (row["status"], row["result"]) == ("success", "x" * (65536 - 5))
    assert "kept the first" in row["log"]


@pytest.mark.parametrize(
    "parameters", ["", "a", "a=1", "a, b=1", "*a", "**a", "*, a", "*, a=1", "a=1, /", "a=1, *b"]
)
def test_a_plain_function_is_read_as_its_signature_would_be(parameters):
    function = eval(f"lambda {parameters}: None")
    wrapped = functools.wraps(function)(lambda *a, **k: None)
    assert wants_context(function) == wants_context(wrapped)


def test_handlers(project):
    registry = """
        from ngnd import Registry

        class Database:
            name = "shop"

        async def later(ctx):
            return ctx.db.name

        jobs = Registry.add(Registry("later", {"db": Database}, later))
        jobs = jobs.add(Registry("broken", lambda ctx: 1 / 0))
    """
    project.write("app.py", registry)
    project.configure("handlers: app:jobs")
    project.start()
    retry = {"attempts": 2, "delay": "1ms"}
    later, broken, absent = (
        define(project, key, {"type": "handler", "key": key}, retry=retry)
        for key in ("later", "broken", "absent")
    )
    assert later["result"] == "shop"
    assert (broken["reason"], broken["attempt"]) == ("throw", 2)
    assert (absent["reason"], absent["attempt"]) == ("unknown", 1)
    assert 'no handler "absent"' in absent["detail"]
    assert not list(project.root.rglob("__pycache__"))
