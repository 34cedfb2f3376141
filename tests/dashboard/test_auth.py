"""Who gets in."""

import pytest
from werkzeug.test import Client

from ngnd.core.loopback import cross_site_reason


@pytest.mark.parametrize(
    "host", ["127.0.0.1:3000", "localhost:8123", "LOCALHOST", "[::1]:3000", "127.0.0.1"]
)
def test_loopback_names_are_ours_on_any_port(host):
    assert cross_site_reason(host, None) is None
    assert cross_site_reason(host, f"http://{host}") is None


@pytest.mark.parametrize(
    "host",
    [None, "", "shop.test", "localhost.shop.test", "127.0.0.1.shop.test:80", "localhost:1@a.test"],
)
def test_other_hosts_are_not(host):
    assert "Host" in cross_site_reason(host, None)


@pytest.mark.parametrize(
    "origin", ["null", "", "http://127.0.0.1:3001", "http://127.0.0.1", "http://shop.test:3000"]
)
def test_other_origins_are_not_even_on_this_machine(origin):
    assert "other sites" in cross_site_reason("127.0.0.1:3000", origin)


def test_nothing_is_served_without_the_token(dashboard):
    stranger = Client(dashboard.app)
    paths = ["/", "/?token=", "/?token=wrong", "/?token=é", "/tasks", "/static/app.js"]
    for path in [*paths, dashboard.root, dashboard.root + "sql", dashboard.root + "static/app.js"]:
        response = stranger.get(path)
        assert response.status_code == 401
        assert dashboard.root.strip("/") not in response.text + str(response.headers)


def test_the_cookie_goes_only_to_a_path_that_no_other_server_knows(dashboard):
    cookie = Client(dashboard.app).get(f"/?token={dashboard.app.token}").headers["Set-Cookie"]
    assert f"Path={dashboard.root.rstrip('/')};" in cookie + ";"
    assert len(dashboard.root) > 16
    assert "HttpOnly" in cookie
    assert dashboard.app.token not in cookie + dashboard.root + dashboard.page("")


def test_a_planted_cookie_does_not_lock_the_user_out(dashboard):
    client = Client(dashboard.app, use_cookies=False)
    ours = client.get(f"/?token={dashboard.app.token}").headers["Set-Cookie"].partition(";")[0]
    response = client.get(dashboard.root, headers={"Cookie": f"ngn_ui=planted; {ours}"})
    assert response.status_code == 200


def test_a_good_cookie_does_not_excuse_a_foreign_request(dashboard):
    client, root = dashboard.client, dashboard.root
    assert (
        client.get(f"/?token={dashboard.app.token}", headers={"Host": "a.test"}).status_code == 403
    )
    assert client.get(root, headers={"Origin": "http://localhost:81"}).status_code == 403
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://localhost:81"}):
        assert client.post(root + "trigger", data={"task": "a"}, headers=headers).status_code == 403


@pytest.mark.parametrize("action", ["trigger", "kill", "pause", "resume", "ack", "rerun", "retry"])
def test_a_link_changes_nothing(dashboard, action):
    assert dashboard.get(action, task="a").status_code == 405


@pytest.mark.parametrize("path", ["", "nowhere", "/", "sql"])
def test_every_answer_is_locked_down(dashboard, path):
    headers = dashboard.get(path).headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert headers["Referrer-Policy"] == "same-origin"
    assert headers["Cache-Control"] == "no-store"
