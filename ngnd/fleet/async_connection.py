"""Using the coordinator's database from the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from ngnd.fleet import schema
from ngnd.fleet.connections import CoordinatorError, DatabaseConnection, Row, open_connection
from ngnd.system.threads import ThreadPool


class AsyncConnection:
    """Runs each exchange on a thread, with a timeout. After a failure it connects afresh."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._connection: DatabaseConnection | None = open_connection(url, timeout_s)
        self._migrated = False
        self._threads = ThreadPool("ngnd-coordinator")

    async def exchange(
        self, writes: Sequence[str], reads: Mapping[str, str], values: Mapping[str, Any]
    ) -> dict[str, list[Row]]:
        """Returns each read's rows, by its name. One call at a time. Raises CoordinatorError."""
        # The connection is put back only on success, as a call that timed out may still use it.
        connection = self._connection or open_connection(self._url, self._timeout_s)
        migrated = self._migrated
        timeout_s = self._timeout_s + (0 if migrated else connection.failover_s)
        self._connection, self._migrated = None, False

        def run_in_thread() -> list[list[Row]]:
            if not migrated:
                schema.migrate(connection)
            return connection.exchange(writes, list(reads.values()), values)

        def close_connection(call: asyncio.Future[Any]) -> None:
            if not call.cancelled():
                call.exception()  # or asyncio would log it as never retrieved
                connection.close()

        call = asyncio.ensure_future(self._threads.call(run_in_thread))
        try:
            await asyncio.wait([call], timeout=timeout_s)
            if not call.done():
                raise CoordinatorError(f"no answer in {timeout_s:g} s")
            results = call.result()
        except BaseException:
            connection.abort()
            call.add_done_callback(close_connection)
            raise
        self._connection, self._migrated = connection, True
        return dict(zip(reads, results, strict=True))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._threads.close()
