"""A project's live endpoint, which runs the code that the dashboard's editor sends.

Every `ngn run` has one, so until someone connects it costs only one socket and one blocked thread.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
from collections.abc import Callable
from socketserver import BaseRequestHandler
from typing import Any

from ngnd.core.locations import Locations
from ngnd.core.loopback import ADDRESS
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.daemon.http_server import EndpointServer, HandlerFactory
from ngnd.sources.settings_file import LIVE_PORT

log = logging.getLogger("ngnd")

MAX_CODE_BYTES = 1 << 20


def token_file(locations: Locations) -> str:
    """Where the URL and token are kept. On a command line, `ps` would show them to anyone."""
    return os.path.join(locations.state, "live.json")


def start(settings: Settings) -> tuple[str, Callable[[], None]]:
    """Listen on the settings' port. Returns the URL, and a function that stops it."""
    assert settings.port is not None
    token = os.urandom(24).hex()  # importing secrets would load OpenSSL

    def make_handler(*args: Any) -> BaseRequestHandler:
        # Imported late, so that an idle scheduler does not hold http.server and OpenSSL in memory.
        from ngnd.daemon.live_handler import LiveHandler

        return LiveHandler(
            *args,
            token=token,
            control_socket=settings.locations.socket,
            max_code_bytes=MAX_CODE_BYTES,
        )

    server = _bind(settings.port, make_handler)
    url = f"http://{ADDRESS}:{server.port}"
    path = token_file(settings.locations)
    try:
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), 0o600)
            json.dump({"url": url, "token": token}, file)
    except OSError as error:  # a full disk must not keep jobs from running
        log.warning("the live editor is off until the next start: %s: %s", path, error.strerror)
        with contextlib.suppress(OSError):
            os.unlink(path)
    server.start()

    def stop() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        server.stop()

    return url, stop


def _bind(port: int, handler: HandlerFactory) -> EndpointServer:
    try:
        return EndpointServer(ADDRESS, port, handler, "live")
    except OSError as error:
        if port == LIVE_PORT and error.errno == errno.EADDRINUSE:
            return _bind(0, handler)  # most likely another project has it
        raise RefusedError(
            f"port: cannot listen on {ADDRESS}:{port} ({os.strerror(error.errno or 0)}); "
            "choose another port in ngn.yaml"
        ) from None
