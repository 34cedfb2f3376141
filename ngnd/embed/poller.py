"""The poller for an embedding program's own source."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from queue import SimpleQueue

from ngnd.core.problem import InvalidError
from ngnd.embed.callbacks import CallResult
from ngnd.embed.config import ScheduleOptions
from ngnd.runtime.results import describe
from ngnd.sources.loader import Loader
from ngnd.sources.poller import Publish, SourcePoller
from ngnd.system import threads

ReadTask = asyncio.Task[CallResult]


class ProgramSourcePoller(SourcePoller):
    """Reads on request, and again a `sync` interval after each read if there is one.

    The source may be async, so `start_read` is called on the program's loop while this thread
    waits. After each read, `on_published` gets what the source raised, if anything.
    """

    def __init__(
        self,
        loader: Loader,
        publish: Publish,
        start_read: Callable[[], ReadTask],
        on_published: Callable[[BaseException | None], None],
        options: ScheduleOptions,
    ) -> None:
        super().__init__(loader, publish)
        self._start_read = start_read
        self._on_published = on_published
        self._interval_s = (options.sync_interval_ms or math.inf) / 1000
        self._allow_empty = options.allow_empty
        self._next_read_at = math.inf
        self._loop = asyncio.get_running_loop()
        self._finished_reads = SimpleQueue[ReadTask | None]()  # None ends the wait at a stop

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        if reload or time.monotonic() >= self._next_read_at:
            threads.post(self._loop, self._read_on_loop)
            read = self._finished_reads.get()
            if read and not read.cancelled():
                self._publish_result(read.result(), allow_empty or self._allow_empty)
            self._next_read_at = time.monotonic() + self._interval_s
        return True

    def wait(self) -> None:
        self.sleep(max(0, self._next_read_at - time.monotonic()))

    def stop(self) -> None:
        super().stop()
        self._finished_reads.put(None)

    def _read_on_loop(self) -> None:
        if not self.wakeup.is_stopped:
            self._start_read().add_done_callback(self._finished_reads.put)

    def _publish_result(self, result: CallResult, allow_empty: bool) -> None:
        entries, error = result
        if error is None:
            name = self.source.name
            self.publish(lambda reconciler: reconciler.replace(name, entries, allow_empty))
        else:
            self.publish_error(failure_text(error))
        self._on_published(error)


def failure_text(error: BaseException) -> str:
    """What a source raised, as the message of its problem."""
    return str(error) if isinstance(error, InvalidError) else describe(error)
