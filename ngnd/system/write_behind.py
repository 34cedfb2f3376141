"""Writing in a background thread, with batching and retries."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Batch = TypeVar("Batch")
ResultCallback = Callable[[Exception | None], None]


class WriteBehind(Generic[Batch]):
    """Takes batches of changes without blocking, and writes them in order in its own thread.

    Batches that arrive during a write are combined by `merge(earlier, later)` and written together.
    A batch whose `write` raises is kept. It is tried again with the next batch, or after `retry_s`.

    `on_error` gets the exception when writing starts to fail or fails differently, and None when it
    works again. All callbacks run in the thread and must not raise. The thread exists only while
    there is something to write, unless `keep_thread` is set.
    """

    def __init__(
        self,
        name: str,
        write: Callable[[Batch], None],
        merge: Callable[[Batch, Batch], Batch],
        *,
        retry_s: float,
        on_error: ResultCallback,
        keep_thread: bool = False,
    ) -> None:
        self._name = name
        self._write = write
        self._merge = merge
        self._retry_s = retry_s
        self._on_error = on_error
        self._keep_thread = keep_thread
        self._changed = threading.Condition(threading.Lock())  # guards the next four
        self._queued: Batch | None = None
        self._callbacks: list[ResultCallback] = []
        self._closing = False
        self._thread: threading.Thread | None = None
        self._failed: Batch | None = None  # these two belong to the thread
        self._error_text: str | None = None

    def put(self, batch: Batch, done: ResultCallback | None = None) -> None:
        """Queue a batch. `done` is called once, with the result of the first attempt at it."""
        with self._changed:
            self._queued = batch if self._queued is None else self._merge(self._queued, batch)
            if done:
                self._callbacks.append(done)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            self._changed.notify()

    def close(self, timeout_s: float) -> bool:
        """Make a last attempt at what is unwritten. Returns whether the thread ended in time."""
        with self._changed:
            self._closing = True
            self._changed.notify()
            thread = self._thread
        if thread is None:
            return True
        thread.join(timeout_s)
        return not thread.is_alive()

    def _run(self) -> None:
        # One call for each batch, so that the idle thread keeps no batch in memory.
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        """Wait for a batch and try to write it. Returns False when the thread should end."""
        with self._changed:
            if self._failed is not None:
                self._changed.wait_for(self._has_work, self._retry_s)
            elif self._keep_thread:
                self._changed.wait_for(self._has_work)
            batch = self._take_batch()
            if batch is None:
                self._thread = None
                return False
            callbacks, self._callbacks = self._callbacks, []
            last_attempt = self._closing
        try:
            self._write(batch)
        except Exception as error:
            self._failed = None if last_attempt else batch
            self._report(error, callbacks)
        else:
            self._report(None, callbacks)
        return True

    def _has_work(self) -> bool:
        return self._queued is not None or self._closing

    def _take_batch(self) -> Batch | None:
        failed, queued = self._failed, self._queued
        self._failed = self._queued = None
        if failed is None:
            return queued
        return failed if queued is None else self._merge(failed, queued)

    def _report(self, error: Exception | None, callbacks: list[ResultCallback]) -> None:
        text = None if error is None else str(error)
        if text != self._error_text:
            self._error_text = text
            self._on_error(error)
        for callback in callbacks:
            callback(error)
