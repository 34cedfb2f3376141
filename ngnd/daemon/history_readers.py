"""Starting the processes that answer delegates' queries: see api/history_reader.py."""

from __future__ import annotations

import json
import socket
import subprocess
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from ngnd.api.caller import Caller
from ngnd.core.problem import RefusedError
from ngnd.system import threads
from ngnd.system.own_programs import command_for_module

MAX_READERS_PER_ACCOUNT = 8
MAX_READERS = 32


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
                f"{MAX_READERS_PER_ACCOUNT} of your commands are already reading; end one"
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
        command = command_for_module("ngnd.api.history_reader", scope)
        with subprocess.Popen(command, stdin=link.fileno(), cwd="/", env={}) as process:
            self._processes.add(process)
        self._processes.discard(process)

    def close(self) -> None:
        self._pool.close()
        for process in self._processes.copy():
            process.kill()
