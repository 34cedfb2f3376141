"""The workers of a `work` call: threads for a plain handler, asyncio tasks for an async one.

Both kinds run the one loop in `WorkerPool._run_worker`. They differ only in how they wait.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

from ngnd.runtime.calling import FunctionCaller, fit_arguments, is_async, is_awaitable, resolve
from ngnd.runtime.queue.session import SLOW_BATCH_S

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Coroutine, Iterator
    from typing import Any

    from ngnd.runtime.queue.session import WorkerBatch, WorkSession

    AsyncFunction = Callable[..., Awaitable[Any]]
    CoroutineRunner = Callable[[Coroutine[Any, Any, Any]], Any]


class WorkerPool:
    """Runs a handler on a session's jobs, with each worker's setup and teardown around it."""

    def __init__(
        self, handler: Callable[..., object], worker: object, timeout_ms: int | None
    ) -> None:
        if not callable(handler):
            raise TypeError("work takes a function of (job) or (job, handle)")
        self._handler = handler if timeout_ms is None else _with_timeout(handler, timeout_ms)
        self._setup, self._teardown = _setup_and_teardown(worker)
        self._takes_handle = len(fit_arguments(handler, (None, None), 1)) == 2
        self.is_async = any(map(is_async, (handler, self._setup, self._teardown)))

    def run_in_threads(self, session: WorkSession) -> dict[str, Any]:
        """Work with no event loop, and return the summary. This thread is the first worker."""

        def run_worker(batch: WorkerBatch) -> None:
            with contextlib.closing(FunctionCaller()) as caller:
                self._run_blocking_worker(
                    session, batch, lambda coroutine: caller.loop().run_until_complete(coroutine)
                )

        with _maintained(session) as summary:
            first, *others = session.batches
            threads = [_start_thread(run_worker, batch) for batch in others]
            run_worker(first)
            for thread in threads:
                thread.join()
        return summary

    async def run_on_loop(self, session: WorkSession) -> dict[str, Any]:
        """Work without blocking the running event loop, and return the summary."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        session.leaser.run._unawaited.discard(session)
        loop = asyncio.get_running_loop()
        batches = session.batches
        handler_is_async = is_async(self._handler)

        def run_from_thread(coroutine: Coroutine[Any, Any, Any]) -> Any:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        async def in_thread(function: Callable[..., object], *arguments: object) -> Any:
            return await asyncio.shield(loop.run_in_executor(threads, function, *arguments))

        async def run_worker(batch: WorkerBatch) -> None:
            if handler_is_async:
                await self._run_worker(session, batch, in_thread, resolve)
            else:
                await in_thread(self._run_blocking_worker, session, batch, run_from_thread)

        session.shares_thread = handler_is_async and len(batches) > 1
        with _maintained(session) as summary, ThreadPoolExecutor(len(batches)) as threads:
            workers = [loop.create_task(run_worker(batch)) for batch in batches]
            try:
                await asyncio.wait(workers)
            except asyncio.CancelledError as error:
                session.halt(error)
                if handler_is_async:  # a thread cannot be cancelled, so it finishes its job
                    for worker in workers:
                        worker.cancel()
                await asyncio.wait(workers)
        return summary

    def _run_blocking_worker(
        self, session: WorkSession, batch: WorkerBatch, run_coroutine: CoroutineRunner
    ) -> None:
        """Run the worker loop in this thread, blocking wherever an async worker would await."""

        async def call_here(function: Callable[..., object], *arguments: object) -> Any:
            return function(*arguments)

        async def block_on(value: object) -> Any:
            return run_coroutine(resolve(value)) if is_awaitable(value) else value

        # Neither of those suspends, so the coroutine needs no event loop: one step finishes it.
        with contextlib.suppress(StopIteration):
            self._run_worker(session, batch, call_here, block_on).send(None)

    async def _run_worker(
        self,
        session: WorkSession,
        batch: WorkerBatch,
        call_blocking: AsyncFunction,
        result_of: AsyncFunction,
    ) -> None:
        """The worker loop. `result_of` waits for what a user's function returned, if need be."""
        handle = batch.handle
        extra_arguments = (handle,) if self._takes_handle else ()
        is_set_up = False
        with _halt_on_error(session):
            while True:
                job = session.next_in_batch(batch)
                if job is None:
                    job = await call_blocking(session.next_from_queue, batch)
                if job is None:
                    break
                if not is_set_up:
                    arguments = fit_arguments(self._setup, (handle.index,))
                    handle.resource = await result_of(self._setup(*arguments))
                    is_set_up = True
                try:
                    value = self._handler(job, *extra_arguments)
                    if value is not None:
                        await result_of(value)
                except Exception as error:
                    session.finish(batch, job, error)
                else:
                    session.finish(batch, job, None)
        if is_set_up:
            with _halt_on_error(session):
                arguments = fit_arguments(self._teardown, (handle.resource,), 1)
                await result_of(self._teardown(*arguments))


def _with_timeout(handler: Callable[..., object], timeout_ms: int) -> AsyncFunction:
    """A handler that cancels this one after that long, and then fails."""
    if not is_async(handler):
        raise TypeError("timeout: only an async handler can be stopped; a thread cannot")
    if not timeout_ms:
        raise ValueError('timeout: it must be longer than 0; write one like "30s", or None')
    import asyncio

    from ngnd.core.units import format_duration

    async def limited(*arguments: object) -> None:
        loop = asyncio.get_running_loop()
        end = loop.time() + timeout_ms / 1000
        try:
            await asyncio.wait_for(resolve(handler(*arguments)), timeout_ms / 1000)
        except asyncio.TimeoutError as error:  # noqa: UP041 - another class before Python 3.11
            if loop.time() < end:  # the handler's own
                raise
            raise TimeoutError(f"timed out after {format_duration(timeout_ms)}") from error

    return limited


@contextlib.contextmanager
def _halt_on_error(session: WorkSession) -> Iterator[None]:
    """An error outside a handler ends the call, once the other workers have finished their jobs."""
    try:
        yield
    except BaseException as error:
        session.halt(error)


@contextlib.contextmanager
def _maintained(session: WorkSession) -> Iterator[dict[str, Any]]:
    """Maintain the session from a thread, then close it and fill in the summary that is yielded."""
    finished = threading.Event()
    summary: dict[str, Any] = {}
    lease_s = session.leaser.lease_ms / 1000
    interval_s = min(SLOW_BATCH_S, lease_s / 6)

    def maintain() -> None:
        with _halt_on_error(session):
            while not finished.wait(interval_s):
                session.maintain()

    thread = _start_thread(maintain)
    try:
        with _halt_on_error(session):
            yield summary
    finally:
        finished.set()
        thread.join()
        summary.update(session.close())
    if session.error is not None:
        raise session.error


def _start_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _setup_and_teardown(worker: object) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """From `work`'s `worker` argument: None, a mapping, or an object with those methods."""
    names = ("setup", "teardown")
    if isinstance(worker, Mapping):
        functions = dict(worker)
    else:
        functions = {name: getattr(worker, name) for name in names if hasattr(worker, name)}
    well_formed = functions.keys() <= set(names) and all(map(callable, functions.values()))
    if worker is not None and not (functions and well_formed):
        raise TypeError('worker must be {"setup": function, "teardown": function}')
    return functions.get("setup", lambda: None), functions.get("teardown", lambda: None)
