"""Reading the `channels` setting, and handing an alert to each kind of channel."""

import base64
import contextlib
import email
import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from dataclasses import replace
from email.utils import formatdate

import psutil
import pytest
import yaml
from aiosmtpd.smtp import AuthResult

from ngnd.core.problem import InvalidError
from ngnd.notify.alert import AlertFactory
from ngnd.notify.channels import find_channel, parse_channel
from ngnd.notify.channels.base import DeliveryContext
from ngnd.notify.channels.mail import MailChannel
from ngnd.notify.errors import DeliveryError, PermanentDeliveryError
from tests.support import need, wait_for
from tests.support.images import CHECKOUT

ALERTS = AlertFactory("web-1", "/srv/my project")


def alert(task="backup", output="disk full"):
    return ALERTS.create("failure", f"{task} failed", "exit 1", task=task, run_id=7, output=output)


def send(given=None, service=False, **raw):
    parse_channel("ops", raw).deliver(given or alert(), DeliveryContext(is_service=service))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("https://hunter2", "exactly one"),
        ({"mail": "a@b", "webhook": "http://h/hunter2"}, "exactly one"),
        ({"mail": "a@b", "format": "json"}, "no option 'format'"),
        ({"mail": []}, "needs text"),
        ({"mail": "a@b\nBcc: c@d"}, "not a mail address"),
        ({"mail": "-oQ/tmp"}, "not a mail address"),
        ({"mail": "|tee"}, "not a mail address"),
        ({"mail": "a@b", "smtp": "u:hunter2@h"}, "not a URL"),
        ({"mail": "a@b", "smtp": "smtp://u:hunter2/x@h"}, "not a URL"),
        ({"mail": "a@b", "smtp": "smtp://u@h"}, "one password"),
        ({"mail": "a@b", "smtp": "smtp+plain://u:hunter2@h"}, "unencrypted"),
        ({"mail": "a@b", "password_file": "/p"}, "is for `smtp`"),
        ({"webhook": "file:///hunter2"}, "not a URL"),
        ({"webhook": "http://h/hunter2 x"}, "not a URL"),
        ({"webhook": "http://h", "headers": {"A": "hunter2\r\nB: c"}}, "one line"),
        ({"webhook": "http://h", "format": "xml"}, "json, slack"),
        ({"webhook": "http://h", "format": ["json"]}, "json, slack"),
        ({"command": "true", "timeout": "30"}, "no unit"),
        ({"command": None}, "needs text"),
    ],
)
def test_bad_channels(raw, message):
    with pytest.raises(InvalidError, match=message) as caught:
        parse_channel("ops", raw)
    assert "hunter2" not in str(caught.value)


def test_names_and_defaults():
    assert find_channel("mailto:root", {}) == MailChannel(("root",))
    with pytest.raises(InvalidError, match="write mailto:a@b"):
        find_channel("a@b", {})
    assert parse_channel("c", {"webhook": "https://hooks.slack.com/x"}).format == "slack"
    remote = parse_channel("c", {"mail": "a@b", "smtp": "smtp://u:hunter2@mail.example"})
    assert (remote.smtp.port, remote.smtp.security) == (587, "starttls")
    assert "hunter2" not in repr(remote)


def test_mail_says_what_where_why_and_what_next(mailbox):
    send(alert(output="\x1b[31mgrüße\x1b[0m\n.\nend"), mail="a@x, b@x", smtp=mailbox.up().url)
    (message,) = mailbox.messages
    assert mailbox.recipients == [["a@x", "b@x"]]
    assert message["Subject"] == "[ngn] web-1: backup failed"
    text = message.get_content().replace("\r\n", "\n")
    assert "Task: backup\nHost: web-1\nRun: 7\n" in text
    assert text.endswith(
        "Why: exit 1\n\nOutput:\ngrüße\n.\nend\n\nSee more: ngn --root '/srv/my project' show 7\n"
    )


@pytest.mark.parametrize(
    "task", ["x\r\nBcc: c@d", "x\u2028Bcc: c@d", "=?utf-8?q?x=0ABcc:_c@d?=", "é" * 100, "\udcff"]
)
def test_a_key_cannot_add_a_header(mailbox, task):
    send(alert(task), mail="a@x", smtp=mailbox.up().url)
    (message,) = mailbox.messages
    assert "Bcc" not in message
    assert message["Subject"].endswith(" failed")
    assert message["X-Ngn-Event"] == "failure"


def test_one_bad_recipient_is_named_and_the_others_get_it_once(mailbox):
    with pytest.raises(PermanentDeliveryError, match=r"nobody@x \(550 no such user\)"):
        send(mail=["a@x", "nobody@x"], smtp=mailbox.up().url)
    assert mailbox.recipients == [["a@x"]]


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize("password", ["hunter2", "sécret"])
def test_a_login_goes_only_over_verified_tls(mailbox, tmp_path, monkeypatch, password):
    pem, secret = tmp_path / "server.pem", tmp_path / "password"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", tmp_path / "ca"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca", pem)
    mailbox.up(
        tls_context=context,
        auth_required=True,
        authenticator=lambda *args: AuthResult(
            success=tuple(args[-1]) == (b"me@x", password.encode()), handled=False
        ),
    )
    url = mailbox.url.replace("//", "//me%40x@")
    channel = parse_channel("c", {"mail": "a@x", "smtp": url, "password_file": str(secret)})
    channel = replace(channel, smtp=replace(channel.smtp, security="starttls"))
    secret.write_text("wrong")
    with pytest.raises(DeliveryError, match="certificate verify failed"):
        channel.deliver(alert(), DeliveryContext(is_service=False))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    with pytest.raises(DeliveryError, match="refused the login"):
        channel.deliver(alert(), DeliveryContext(is_service=False))
    secret.write_text(f"\ufeff{password}\r\n")
    channel.deliver(alert(), DeliveryContext(is_service=False))
    assert mailbox.events == ["failure"]


def test_a_mail_over_the_servers_size_goes_without_its_output(mailbox):
    send(alert(output="x\n" * 5000), mail="a@x", smtp=mailbox.up(data_size_limit=3000).url)
    (message,) = mailbox.messages
    assert "[the channel refused this]" in message.get_content()


def test_a_failure_names_the_server_and_quotes_its_reason(mailbox):
    with pytest.raises(DeliveryError, match=f"127.0.0.1:{mailbox.port}: Connection refused"):
        send(mail="a@x", smtp=mailbox.url)
    with pytest.raises(DeliveryError, match=r"530 .*Authentication required"):
        send(mail="a@x", smtp=mailbox.up(auth_required=True).url)


def test_sendmail(tmp_path):
    program = tmp_path / "sendmail"
    program.write_text('#!/bin/sh\necho "$@" > "$0.args"; cat > "$0.in"\n')
    program.chmod(0o755)
    send(mail=["root", "a@x"], sendmail=str(program), **{"from": "ngn@x"})
    assert (tmp_path / "sendmail.args").read_text() == "-i -f ngn@x -- root a@x\n"
    assert email.message_from_string((tmp_path / "sendmail.in").read_text())["To"] == "root, a@x"


def test_webhook_formats(web):
    web.up()
    noisy = alert(output="é\n" * 9000 + "``` <!channel> @everyone")
    for style in ("json", "slack", "discord", "text"):
        send(noisy, webhook=web.url, format=style)
    whole, slack, discord = (json.loads(call.body) for call in web.calls[:3])
    assert (whole["task"], whole["run_id"], whole["output"]) == ("backup", 7, noisy.output)
    assert slack["text"].count("```") == 2
    assert "&lt;!channel&gt;" in slack["text"]
    assert len(discord["content"]) <= 2000
    assert discord["allowed_mentions"] == {"parse": []}
    assert len(web.calls[3].body.encode()) <= 4096
    assert "@everyone\n\nSee more" in web.calls[3].body


@pytest.mark.parametrize(
    "output", ["[a](http://b) <at>all</at>", "é\n" * 9000, '"\U0001f600' * 9000]
)
def test_teams_gets_a_card_in_which_text_stays_text(web, output):
    send(alert(output=output), webhook=web.up().url, format="teams")
    assert len(web.calls[0].body.encode()) < 28_000
    [message] = web.alerts
    [attachment] = message["attachments"]
    assert message["type"] == "message"
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"]["type"] == "AdaptiveCard"
    runs = [run for block in attachment["content"]["body"] for run in block["inlines"]]
    assert {run["type"] for run in runs} == {"TextRun"}
    lines = [run["text"] for run in runs]
    assert lines[:2] == ["[ngn] web-1: backup failed", "Task: backup"]
    assert lines[-2].endswith(output.split("\n")[0][-100:])
    assert lines[-1].startswith("See more: ")


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("discordapp.com", "discord"),
        ("Canary.Discord.com.:443", "discord"),
        ("notdiscord.com", "json"),
        ("discord.com.example", "json"),
    ],
)
def test_the_host_chooses_the_default_format(host, expected):
    assert parse_channel("c", {"webhook": f"https://{host}/api/webhooks/1/x"}).format == expected


def test_an_international_host_keeps_its_port(web, monkeypatch):
    """No name is looked up: each connection goes to the test's own server."""
    asked, connect = [], socket.create_connection

    def connect_to_web(address, *options):
        asked.append(address)
        return connect(("127.0.0.1", web.port), *options)

    web.up()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "create_connection", connect_to_web)
    send(webhook="http://пример.испытание:8443/hook")
    assert asked == [("xn--e1afmkfd.xn--80akhbyknj4f", 8443)]
    assert web.calls[0].headers["Host"] == "xn--e1afmkfd.xn--80akhbyknj4f:8443"


def test_a_servers_words_are_shown_without_secrets_or_the_jobs_output(web):
    web.up().answer = lambda call: 404
    web.error_body = '\x1b[2JCannot POST "\\/hooks\\/hunter2"\nwith tk_swordfish: disk full'
    channel = parse_channel(
        "c", {"webhook": f"{web.url}/hooks/hunter2", "headers": {"Key": "tk_swordfish"}}
    )
    with pytest.raises(DeliveryError) as for_anyone:
        channel.deliver(alert(), DeliveryContext(is_service=True))
    assert str(for_anyone.value) == "the server answered 404"
    with pytest.raises(DeliveryError) as in_a_trial:
        channel.deliver(alert(), DeliveryContext(is_service=True, show_output=True))
    assert str(in_a_trial.value).endswith(
        '404: [2JCannot POST "\\/hooks\\/***" with ***: disk full'
    )


@pytest.mark.parametrize(
    ("header", "least_s", "most_s"),
    [("60", 60, 60), ("1.5", 1.5, 1.5), (None, 500, 600)]
    + [(odd, 0, 0) for odd in ("soon", "-5", "nan", "inf", "")],
)
def test_retry_after_is_seconds_or_a_date(web, header, least_s, most_s):
    web.up().answer = lambda call: 503
    date = formatdate(time.time() + 600, usegmt=True)
    web.error_headers = {"Retry-After": date if header is None else header}
    with pytest.raises(DeliveryError) as caught:
        send(webhook=web.url)
    assert least_s <= caught.value.retry_after_ms / 1000 <= most_s


def test_webhook_login_and_headers(web):
    send(webhook=web.up().url.replace("//", "//me:p%40ss@") + "/é?a=%20", headers={"Tags": "x"})
    (call,) = web.calls
    assert call.path == "/%C3%A9?a=%20"
    assert call.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert call.headers["Tags"] == "x"


@pytest.fixture
def use_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return lambda url: monkeypatch.setenv("https_proxy", url)


@pytest.mark.parametrize("proxied", [False, True])
def test_a_server_or_proxy_that_answers_a_byte_at_a_time_times_out(use_proxy, proxied):
    def answer_slowly(listener):
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\nX: ")
            while connection.send(b"x"):
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_slowly, args=(listener,), daemon=True).start()
        use_proxy(url := f"http://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(DeliveryError, match="within 1s"):
            send(webhook=url.replace("http", "https") if proxied else url, timeout="1s")


@pytest.mark.parametrize(
    ("scheme", "message"), [("http", "the proxy answered 501"), ("https", "would go unencrypted")]
)
def test_a_proxy_that_cannot_be_used_says_why(web, use_proxy, scheme, message):
    use_proxy(f"{scheme}://me:hunter2@127.0.0.1:{web.up().port}")
    with pytest.raises(DeliveryError, match=message):
        send(webhook=f"https://127.0.0.1:{web.port}")


def test_a_redirect_is_not_followed(web):
    web.up().answer = lambda call: 307
    with pytest.raises(DeliveryError, match="answered 307"):
        send(webhook=web.url)
    assert web.tries == 1


def test_an_alert_whose_output_is_refused_goes_without_it(web):
    web.up().answer = lambda call: 413 if "disk full" in call.body else 200
    send(webhook=web.url)
    assert web.events == ["failure"]


def test_a_command_gets_text_as_text_and_a_clean_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DAEMON_SECRET", "x")
    key = f"$(touch {tmp_path}/ran)"
    send(alert(key, key), command=f'{{ echo "$NGN_TASK:$DAEMON_SECRET"; cat; }} > {tmp_path}/got')
    assert (tmp_path / "got").read_text().startswith(f"{key}:\n[ngn] web-1")
    assert not (tmp_path / "ran").exists()


def test_the_service_does_not_run_a_command_as_root(monkeypatch):
    need(os.geteuid() == 0, "only root can change user")
    monkeypatch.setattr("ngnd.notify.channels.command.SERVICE_USER", "nobody")
    send(service=True, command='[ "$(id -u):$(id -G):$USER" = 65534:65534:nobody ]')
    send(service=True, command='[ "$(id -u)" = 0 ]', user="root")
    with pytest.raises(DeliveryError, match="no user"):
        send(command="true", user="no-such-user")


@pytest.mark.parametrize("start", ["sh -c %s &", "setsid sh -c %s &", "setsid -f env -i sh -c %s;"])
def test_a_command_that_hangs_is_killed_with_its_children(tmp_path, start):
    child = start % f"'echo $$ > {tmp_path}/pid; exec sleep 60'"
    with pytest.raises(DeliveryError, match="timed out"):
        send(command=f"{child} sleep 60", timeout="2s")
    pid = int((tmp_path / "pid").read_text())

    def gone():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(gone, "the child to end", seconds=20)


def test_the_manuals_apprise_recipe(web, tmp_path):
    need(shutil.which("apprise"), "apprise is not installed")
    manual = (CHECKOUT / "man/ngn-alerts.7.md").read_text()
    [recipe] = [block for block in manual.split("```") if "command: apprise" in block]
    urls = tmp_path / "apprise.conf"
    urls.write_text(web.up().url.replace("http", "json") + "\n")
    recipe = recipe.removeprefix("yaml").replace("/etc/ngn-apprise.conf", str(urls))
    [options] = yaml.safe_load(recipe)["channels"].values()
    del options["user"]
    send(alert(output="grüße"), **options)
    [got] = web.alerts
    assert got["title"] == "[ngn] web-1: backup failed"
    assert "Output:\ngrüße" in got["message"]
    web.answer = lambda call: 500
    with pytest.raises(DeliveryError, match="ended with status 1"):
        send(**options)
