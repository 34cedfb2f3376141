"""The history of a delegate, who may not open its file. See api/history_reader.py."""

from __future__ import annotations

import contextlib
import json
import pickle
import socket
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ngnd.api.history import History
from ngnd.api.messages import ReadHistoryRequest
from ngnd.core.problem import RefusedError
from ngnd.system import control

_ANSWER_TIMEOUT_S = 30
_RESTART_TIMEOUT_S = 120  # how long a command that has begun waits for the scheduler to come back
_RECONNECT_INTERVAL_S = 0.2


class RemoteHistory(History):
    """Has the scheduler answer the queries that are marked `@delegated`, and refuses all others.

    Making one raises DaemonDownError, or NotAllowedError if the caller is granted nothing.
    """

    is_remote = True

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._connection = self._connect()

    @property
    def db(self) -> sqlite3.Connection:  # type: ignore[override]
        raise RefusedError("only root and the group adm may read that; try sudo")

    def close(self) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """A delegate gets none, since one that is kept open would hold new rows back."""
        yield

    def forward(self, name: str, arguments: Sequence[object], options: Mapping[str, object]) -> Any:
        query = json.dumps([name, arguments, options]).encode() + b"\n"
        deadline = time.monotonic() + _RESTART_TIMEOUT_S
        while True:
            try:
                self._connection.sendall(query)
                with self._connection.makefile("rb") as answer:
                    value, error = pickle.load(answer)
                break
            except TimeoutError:
                raise control.DaemonDownError("the scheduler does not answer") from None
            except (OSError, EOFError, pickle.UnpicklingError):  # it was idle, or it has stopped
                self._reconnect(deadline)
        if error:
            raise RefusedError(error)
        return value

    def _connect(self) -> socket.socket:
        request = ReadHistoryRequest().to_wire()
        return control.open_session(self._socket_path, request, _ANSWER_TIMEOUT_S)

    def _reconnect(self, deadline: float) -> None:
        self._connection.close()
        while time.monotonic() < deadline:
            time.sleep(_RECONNECT_INTERVAL_S)
            with contextlib.suppress(control.DaemonDownError):
                self._connection = self._connect()
                return
        raise control.DaemonDownError("the scheduler has stopped, and has not come back")
