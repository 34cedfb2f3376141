"""A link to the database as the loop sees it: nothing blocks, and nothing waits for long."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from ngnd.fleet import schema
from ngnd.fleet.links import Link, LinkError, Row, open_link
from ngnd.system.threads import ThreadPool


class Line:
    def __init__(self, url: str, seconds: float) -> None:
        self._url = url
        self._seconds = seconds
        self._link: Link | None = open_link(url, seconds)
        self._checked = False
        self._workers = ThreadPool("ngnd-coordinator")

    async def exchange(
        self, writes: Sequence[str], reads: Mapping[str, str], values: Mapping[str, Any]
    ) -> dict[str, list[Row]]:
        """One at a time. Raises LinkError."""
        # The link is the thread's until it answers, and the thread's to close if it is given up.
        link, self._link = self._link or open_link(self._url, self._seconds), None
        checked, self._checked = self._checked, False

        def talk() -> list[list[Row]]:
            if not checked:
                schema.migrate(link)
            return link.exchange(writes, list(reads.values()), values)

        def drop(call: asyncio.Future[Any]) -> None:
            if not call.cancelled():
                call.exception()
                link.close()

        call = asyncio.ensure_future(self._workers.call(talk))
        try:
            await asyncio.wait([call], timeout=self._seconds)
            if not call.done():
                raise LinkError(f"no answer in {self._seconds:g} s")
            results = call.result()
        except BaseException:
            link.abort()
            call.add_done_callback(drop)
            raise
        self._link, self._checked = link, True
        return dict(zip(reads, results, strict=True))

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._workers.close()
