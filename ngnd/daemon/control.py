"""The daemon's end of the control sockets. api/messages.py has the requests and replies.

Delegates have a socket of their own, so that nothing they do can keep root from connecting.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ngnd.api.caller import Caller, is_admin
from ngnd.api.handlers import RequestDispatcher
from ngnd.api.messages import ReadHistoryRequest, parse_request
from ngnd.core.access import principals_of
from ngnd.core.messages import MAX_MESSAGE_BYTES, encode
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.daemon.callers import CallerIdentifier
from ngnd.system.control import NotAllowedError, delegates_path, encode_refusal, short_path
from ngnd.system.credentials import peer_gids, peer_uid

if TYPE_CHECKING:
    from ngnd.daemon.history_readers import HistoryReaders

# The limits on accounts other than root.
MAX_CONNECTIONS_PER_ACCOUNT = 32
MAX_CONNECTIONS = 512
MAX_REQUESTS_PER_S = 50  # of one account
MAX_REQUEST_BYTES = 32 << 10
REQUEST_TIMEOUT_S = 5  # for sending it

# So a flood of connections takes only a small share of the loop, in short turns.
_ACCEPTS_PER_TURN = 8
_ACCEPT_PAUSE_S = 0.004
_ACCEPT_ERROR_PAUSE_S = 1
_READ_BYTES = 1 << 16


class ControlServer:
    """Reads one request from each connection, and writes the dispatcher's replies.

    Delegates are served only if `shared_history` names the history that they are to read.
    """

    def __init__(
        self,
        path: str,
        dispatcher: RequestDispatcher,
        on_disconnect: Callable[[], None],
        shared_history: str | None,
    ) -> None:
        self._modes = {path: 0o600}  # by the path of each socket
        if shared_history is not None:
            self._modes[delegates_path(path)] = 0o666
        self._dispatcher = dispatcher
        self._on_disconnect = on_disconnect
        self._history_path = shared_history or ""
        self._loop = asyncio.get_running_loop()
        self._callers = CallerIdentifier()
        self._limits = _DelegateLimits(self._loop.time)
        self._readers: HistoryReaders | None = None
        self._listeners: list[socket.socket] = []
        self._clients: set[asyncio.Task[None]] = set()

    @property
    def client_count(self) -> int:
        return len(self._clients)

    def bind(self) -> None:
        """From here on clients can connect. They are answered after `start`."""
        for path, mode in self._modes.items():
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self._listeners.append(listener)
            os.fchmod(listener.fileno(), mode)  # binding gives the file this mode, less the umask
            with short_path(path) as name:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)
                listener.bind(name)
            os.chmod(path, mode)
            listener.listen(socket.SOMAXCONN)

    def start(self) -> None:
        for listener in self._listeners:
            self._resume_accepting(listener)

    def close(self) -> None:
        self._callers.close()
        if self._readers:
            self._readers.close()
        for listener, path in zip(self._listeners, self._modes, strict=False):
            self._loop.remove_reader(listener)
            listener.close()
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _resume_accepting(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        pause_s = _ACCEPT_PAUSE_S
        try:
            for _ in range(_ACCEPTS_PER_TURN):
                self._admit(listener.accept()[0])
        except BlockingIOError:
            return
        except OSError:  # such as having no descriptor left
            pause_s = _ACCEPT_ERROR_PAUSE_S
        self._loop.remove_reader(listener)
        self._loop.call_later(pause_s, self._resume_accepting, listener)

    def _admit(self, link: socket.socket) -> None:
        """Nothing is read from an account that has no grant, or is over a limit."""
        link.setblocking(False)
        uid = peer_uid(link)
        try:
            if not is_admin(uid):
                if not self._dispatcher.grants.has_any(uid, principals_of(uid, peer_gids(link))):
                    raise NotAllowedError
                self._limits.add_connection(uid)
        except RefusedError as error:
            _send_refusal(link, error)
            link.close()
            return

        def close(client: asyncio.Task[None]) -> None:
            link.close()
            self._limits.remove_connection(uid)
            self._clients.discard(client)
            self._on_disconnect()

        client = self._loop.create_task(self._serve_client(link, uid))
        self._clients.add(client)
        client.add_done_callback(close)

    async def _serve_client(self, link: socket.socket, uid: int) -> None:
        try:
            message = await self._read_request(link, uid)
            request = parse_request(message)
            caller = await self._callers.identify(link, message)
            if isinstance(request, ReadHistoryRequest):
                await self._serve_reads(link, request, caller)
                return
            async for reply in self._dispatcher.replies(request, caller):
                await self._loop.sock_sendall(link, encode(reply.to_wire()))
        except (RefusedError, InvalidError) as error:
            _send_refusal(link, error)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            _send_refusal(link, RefusedError(f"the scheduler cannot read this request: {error!r}"))
        except ConnectionError:
            pass

    async def _read_request(self, link: socket.socket, uid: int) -> Any:
        max_bytes = MAX_MESSAGE_BYTES if is_admin(uid) else MAX_REQUEST_BYTES
        line = bytearray()
        try:
            async with asyncio.timeout(None if is_admin(uid) else REQUEST_TIMEOUT_S):
                while data := await self._loop.sock_recv(link, _READ_BYTES):
                    part, newline, _ = data.partition(b"\n")
                    line += part
                    if len(line) > max_bytes:
                        raise RefusedError(f"a request may have {max_bytes:,} bytes at most")
                    if newline:
                        break
                    await asyncio.sleep(0)  # a read that finds data does not yield by itself
        except TimeoutError:
            raise RefusedError(f"no request came within {REQUEST_TIMEOUT_S}s") from None
        return json.loads(line)

    async def _serve_reads(
        self, link: socket.socket, request: ReadHistoryRequest, caller: Caller
    ) -> None:
        from ngnd.daemon.history_readers import HistoryReaders  # few schedulers have delegates

        reply = encode((await self._dispatcher.call(request, caller)).to_wire())
        if not self._history_path:
            raise RefusedError("only the service reads its history for others")
        self._readers = self._readers or HistoryReaders(self._history_path)
        folders = self._dispatcher.grants.folders_by_uid.get(caller.uid, ())
        await self._readers.serve(
            link, caller, folders, accept=lambda: self._loop.sock_sendall(link, reply)
        )


class _DelegateLimits:
    """Counts each delegate's connections, and the requests in the present second."""

    def __init__(self, clock_s: Callable[[], float]) -> None:
        self._clock_s = clock_s
        self._second = 0
        self._connections = Counter[int]()  # by uid
        self._requests = Counter[int]()

    def add_connection(self, uid: int) -> None:
        """Raises RefusedError if that would be over a limit."""
        if (second := int(self._clock_s())) != self._second:
            self._second, self._requests = second, Counter()
        if self._connections[uid] >= MAX_CONNECTIONS_PER_ACCOUNT:
            raise RefusedError(f"you have {MAX_CONNECTIONS_PER_ACCOUNT} connections; close some")
        if self._requests[uid] >= MAX_REQUESTS_PER_S:
            raise RefusedError(f"you may make {MAX_REQUESTS_PER_S} requests a second; slow down")
        if self._connections.total() >= MAX_CONNECTIONS:
            raise RefusedError(f"the scheduler has {MAX_CONNECTIONS} connections; try again")
        self._connections[uid] += 1
        self._requests[uid] += 1

    def remove_connection(self, uid: int) -> None:
        self._connections -= Counter([uid])


def _send_refusal(link: socket.socket, error: Exception) -> None:
    with contextlib.suppress(OSError):
        link.send(encode_refusal(error))
