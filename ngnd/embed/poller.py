"""The poller for an embedding program's own source."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from queue import SimpleQueue

from ngnd.core.problem import InvalidError
from ngnd.core.timing import Millis
from ngnd.embed.callbacks import CallResult
from ngnd.runtime.results import describe
from ngnd.sources.loader import Loader
from ngnd.sources.poller import Publish, SourcePoller
from ngnd.system import threads

ReadTask = asyncio.Task[CallResult]


class ProgramSourcePoller(SourcePoller):
    """Reads on request, and again `interval_ms` after each read unless that is None.

    The source may be async, so `start_read` is called on the program's loop while this thread
    waits. After each read, `on_published` gets what the source raised, if anything.
    """

    def __init__(
        self,
        loader: Loader,
        publish: Publish,
        start_read: Callable[[], ReadTask],
        on_published: Callable[[BaseException | None], None],
        interval_ms: Millis | None,
    ) -> None:
        super().__init__(loader, publish)
        self._start_read = start_read
        self._on_published = on_published
        self._interval_s = interval_ms / 1000 if interval_ms else math.inf
        self._next_read_at = math.inf
        self._loop = asyncio.get_running_loop()
        self._finished_reads = SimpleQueue[ReadTask | None]()  # None ends the wait at a stop

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        if reload or time.monotonic() >= self._next_read_at:
            threads.post(self._loop, self._read_on_loop)
            read = self._finished_reads.get()
            if read and not read.cancelled():
                self._publish_result(read.result(), allow_empty)
            self._next_read_at = time.monotonic() + self._interval_s
        return True

    def wait(self) -> None:
        self.sleep(max(0, self._next_read_at - time.monotonic()))

    def stop(self) -> None:
        super().stop()
        self._finished_reads.put(None)

    def _read_on_loop(self) -> None:
        if not self._stopped:
            self._start_read().add_done_callback(self._finished_reads.put)

    def _publish_result(self, result: CallResult, allow_empty: bool) -> None:
        entries, error = result
        if error is None:
            name = self.source.name
            self.publish(lambda reconciler: reconciler.replace(name, entries, allow_empty))
        else:
            self.publish_error(str(error) if isinstance(error, InvalidError) else describe(error))
        self._on_published(error)
