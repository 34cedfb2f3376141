"""Alerts from the installed service."""

SETTINGS = """
channels:
  script:
    command: '{ id -nG; cat; } > /srv/test/.draft && mv /srv/test/.draft /srv/test/$NGN_EVENT'
"""


def test_a_command_channel_runs_as_ngn(box):
    box.write("/etc/ngn.yaml", SETTINGS, 0o600)
    box.define("job", command="echo the cause; exit 3", notify={"to": "script"})
    run = box.trigger("job")
    text = box.wait_until("cat /srv/test/failure")
    assert text.startswith("ngn\n[ngn] ")
    assert text.endswith(f"the cause\n\nSee more: ngn show {run['id']}")
    assert box.sh("ngn notify-test script > /dev/null && head -1 /srv/test/test").strip() == "ngn"
    assert box.sh("stat -c %a /var/lib/ngn/state/alerts.sqlite").strip() == "600"


def test_mail_for_a_missing_sendmail_can_be_given_up(box):
    box.define("job", command="false", notify={"to": "mailto:root"})
    box.trigger("job")
    box.wait(lambda: box.ngn("status")["troubles"], "the mail to fail")
    box.define("job", command="true")
    box.trigger("job")
    box.wait(lambda: box.ngn("status")["ok"], "the mail to be dropped")


TLS_SERVER = """
import http.server, ssl

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 8443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/test/server.crt", "/srv/test/server.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""
PRIVATE_CA = """set -e; cd /srv/test
key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -x509 $key -subj /CN=private-ca -keyout ca.key -out ca.crt
openssl req $key -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout server.key |
    openssl x509 -req -CA ca.crt -CAkey ca.key -copy_extensions copy -out server.crt
systemd-run -q --unit tls-server python3 /srv/test/server.py
"""


def test_a_private_ca_works_once_the_host_trusts_it(box):
    box.write("/etc/ngn.yaml", "channels: {hook: {webhook: 'https://localhost:8443/'}}", 0o600)
    box.write("/srv/test/server.py", TLS_SERVER)
    installed = "/usr/local/share/ca-certificates/private.crt"
    box.sh(PRIVATE_CA)
    try:
        box.wait_until("ngn notify-test hook 2>&1 | grep 'certificate verify failed'")
        box.sh(f"cp /srv/test/ca.crt {installed} && update-ca-certificates")
        box.sh("ngn notify-test hook")
    finally:
        box.sh(f"systemctl stop tls-server; rm -f {installed}; update-ca-certificates")


def test_a_typo_in_the_settings_stops_no_job_at_the_next_restart(box):
    box.write("/etc/ngn.yaml", SETTINGS + "db_path: /var/lib/ngn/other.sqlite\n", 0o600)
    box.define("job", command="true")
    box.sh("systemctl restart ngnd")
    box.write("/etc/ngn.yaml", SETTINGS + "db_path: [", 0o600)
    box.sh("systemctl restart ngnd && ngn trigger job --wait")
    assert "the settings were rejected" in box.wait_until("cat /srv/test/rejected")
    assert box.sh("stat -c '%a %U' /var/lib/ngn/state/last-good.yaml") == "600 root"
    reader = box.run("setpriv --reuid nobody --regid adm --clear-groups ngn status")
    assert (reader.returncode, "last good settings" in reader.stdout) == (1, True), reader.stderr
