"""A loopback relay to a test's own server, which can be cut as a network is."""

import contextlib
import socket
import threading


class Proxy:
    """A TCP proxy to a local port, with which a test simulates outages."""

    def __init__(self, port):
        self._target = port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.requests = 0  # turns from listening to asking, so round trips
        self._asking = False
        self._forward, self._back = threading.Event(), threading.Event()
        self._links = []
        self.restore()
        threading.Thread(target=self._accept, daemon=True).start()

    def reroute(self, url):
        return url.replace(f":{self._target}/", f":{self.port}/")

    def cut(self, *, requests=True):
        """Hold back the answers, and the `requests`, with no word to either side."""
        self._back.clear()
        if requests:
            self._forward.clear()

    def restore(self):
        """What was held back arrives now, however stale."""
        self._forward.set()
        self._back.set()

    def bypass(self):
        """Let new connections through. Returns a function that restores the old ones."""
        old = self._forward, self._back
        self._forward, self._back = threading.Event(), threading.Event()
        self.restore()
        return lambda: [gate.set() for gate in old]

    def _accept(self):
        while True:
            try:
                client, _ = self._server.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                client.close()
                continue
            for ends in ((client, server, self._forward), (server, client, self._back)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links.append(ends[0])
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, gate):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                asking = gate is self._forward
                self.requests += asking and not self._asking
                self._asking = asking
                gate.wait()
                sink.sendall(data)
        gate.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.restore()
        for each in (self._server, *self._links):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
