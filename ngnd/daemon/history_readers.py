"""Starting the processes that answer delegates' queries: see api/history_reader.py."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import ngnd
from ngnd.api.caller import Caller
from ngnd.core.problem import RefusedError
from ngnd.system import threads

MAX_READERS_PER_ACCOUNT = 8
MAX_READERS = 32

_PROGRAM = "import sys; sys.path[:0] = sys.argv[1:2]; import ngnd.api.history_reader as r; r.main()"
_IMPORT_PATH = os.path.dirname(os.path.dirname(os.path.abspath(ngnd.__file__)))


class HistoryReaders:
    """One process for each command that a delegate is running, up to a limit."""

    def __init__(self, history_path: str) -> None:
        self._history_path = history_path
        self._counts = Counter[int]()  # by uid
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._pool = threads.ThreadPool("ngn-readers")

    async def serve(
        self,
        link: socket.socket,
        caller: Caller,
        folders: Sequence[str],
        accept: Callable[[], Awaitable[None]],
    ) -> None:
        """Hand the connection to a new reader, and wait for its end. `accept` tells the client."""
        if self._counts[caller.uid] >= MAX_READERS_PER_ACCOUNT:
            raise RefusedError(
                f"{MAX_READERS_PER_ACCOUNT} commands of yours are reading already; end one"
            )
        if self._counts.total() >= MAX_READERS:
            raise RefusedError(f"{MAX_READERS} commands are reading already; try again")
        scope = json.dumps([self._history_path, caller.uid, sorted(caller.principals), folders])
        self._counts[caller.uid] += 1
        try:
            await accept()
            await self._pool.call(lambda: self._run_reader(link, scope))
        finally:
            self._counts -= Counter([caller.uid])

    def _run_reader(self, link: socket.socket, scope: str) -> None:
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, _IMPORT_PATH, scope]
        with subprocess.Popen(command, stdin=link.fileno(), cwd="/", env={}) as process:
            self._processes.add(process)
        self._processes.discard(process)

    def close(self) -> None:
        self._pool.close()
        for process in self._processes.copy():
            process.kill()
