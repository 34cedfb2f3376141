"""The daemon's end of the control socket. api/messages.py has the requests and replies."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable

from ngnd.api.handlers import RequestDispatcher
from ngnd.api.messages import parse_request
from ngnd.core.messages import MAX_MESSAGE_BYTES, encode
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.daemon.callers import CallerIdentifier
from ngnd.system.control import short_path


class ControlServer:
    """Reads one request from each connection, and writes the dispatcher's replies."""

    def __init__(
        self, path: str, dispatcher: RequestDispatcher, on_disconnect: Callable[[], None]
    ) -> None:
        self.client_count = 0
        self._path = path
        self._dispatcher = dispatcher
        self._on_disconnect = on_disconnect
        self._callers = CallerIdentifier()
        self._listener = socket.socket(socket.AF_UNIX)
        self._server: asyncio.Server | None = None

    def bind(self) -> None:
        """From here on clients can connect. They are answered after `start`."""
        os.fchmod(self._listener.fileno(), 0o600)  # the mode that binding gives the file
        with short_path(self._path) as path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            self._listener.bind(path)
        self._listener.listen()

    async def start(self) -> None:
        self._server = await asyncio.start_server(
            self._serve_client, sock=self._listener, limit=MAX_MESSAGE_BYTES
        )

    def close(self) -> None:
        self._callers.close()
        if self._server:
            self._server.close()
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.client_count += 1
        try:
            message = json.loads(await reader.readline())
            request = parse_request(message)
            caller = await self._callers.identify(writer.get_extra_info("socket"), message)
            async for reply in self._dispatcher.replies(request, caller):
                writer.write(encode(reply.to_wire()))
        except (RefusedError, InvalidError) as error:
            writer.write(encode({"error": str(error)}))
        except (ValueError, LookupError, TypeError) as error:
            writer.write(encode({"error": f"the scheduler cannot read this request: {error!r}"}))
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self.client_count -= 1
            self._on_disconnect()
