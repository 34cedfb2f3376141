"""Reaching a dashboard that runs on a test host, as `ssh -L` would."""

import contextlib
import shlex
import socketserver
import subprocess
import threading
from urllib.parse import urlsplit

# It ends with its standard input, since a signal would reach only ssh or nsenter.
SERVE = "cd / && runuser -u {user} -- sh -c 'ngn ui --port 0 & read line; kill $!'"
RELAY = "exec 3<> /dev/tcp/127.0.0.1/{port}; cat <&3 & cat >&3; kill $!"


@contextlib.contextmanager
def serving_on(host, user="root"):
    """Run the installed `ngn ui` as `user`, and give a link to it that works on this machine."""
    command = host.argv(SERVE.format(user=user))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ui:
        link = urlsplit(ui.stdout.readline().strip())
        assert link.port, "ngn ui did not start"
        relay = host.argv(shlex.join(["bash", "-c", RELAY.format(port=link.port)]))

        class Connection(socketserver.BaseRequestHandler):
            def handle(self):
                subprocess.run(
                    relay, stdin=self.request, stdout=self.request, stderr=subprocess.DEVNULL
                )

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as server:
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield link._replace(netloc=f"127.0.0.1:{server.server_address[1]}").geturl()
            finally:
                server.shutdown()
