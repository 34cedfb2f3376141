"""`queue.work`: workers as threads for a plain handler, and as tasks for an async one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

from ngnd.runtime.calls import Caller, fit, is_async, is_awaitable, resolve, running_loop
from ngnd.runtime.queue.job import whole
from ngnd.runtime.queue.shift import SLOW_SECONDS, UNLIMITED, Hand, Handle, Shift
from ngnd.runtime.slot import millis, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
    from datetime import datetime
    from typing import Any

    from ngnd.runtime.queue.queue import Queue
    from ngnd.runtime.slot import Duration

    Until = int | datetime | Duration | Callable[[], object]
    Waiter = Callable[..., Awaitable[Any]]

MAX_CONCURRENCY = 1000
EARLIEST_TIME = 10**11  # in milliseconds; any less is a duration, or seconds, by mistake


class Summary(dict[str, "Any"]):
    """How a `work` call went: a dict, whose items are attributes as well."""

    done: int
    failed: int  # and will be tried again
    dead: int
    released: int
    remaining: int
    oldest_age_ms: int | None
    stopped_groups: list[str]
    stopped_by: str

    _pending: Callable[[], Coroutine[Any, Any, dict[str, Any]]] | None = None

    @property
    def settled(self) -> bool:
        return self._pending is None

    def __await__(self) -> Generator[Any, None, Summary]:
        pending, self._pending = self._pending, None
        if pending is not None:
            self.update((yield from pending().__await__()))
        return self

    def __missing__(self, name: str) -> Any:
        if not self.settled:
            raise RuntimeError("nothing has run yet: in async code, write `await queue.work(...)`")
        raise KeyError(name)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in Summary.__annotations__:
                raise AttributeError(name)
            return self[name]


def work(
    queue: Queue,
    handler: Callable[..., object],
    concurrency: int,
    most: int | None,
    per_group: int | None,
    until: Until | None,
    worker: object,
) -> Summary:
    if whole(concurrency, "concurrency", 1) > MAX_CONCURRENCY:
        raise ValueError(f"concurrency: {concurrency} is over the limit of {MAX_CONCURRENCY}")
    if queue.db.client.in_transaction:
        raise RuntimeError("work cannot run inside a transaction; commit it first")
    most = UNLIMITED if most is None else whole(most, "max", 0)
    per_group = UNLIMITED if per_group is None else whole(per_group, "per_group", 1)
    crew = Crew(handler, worker)
    shift = Shift(queue, most, per_group, _ending(queue, until))
    shift.hands = [Hand(Handle(index, queue._run.signal)) for index in range(concurrency)]
    summary = Summary()
    if running_loop():
        queue._run._unawaited.add(shift)
        summary._pending = lambda: crew.run_on_loop(shift)
    elif crew.is_async:
        with contextlib.closing(Caller()) as caller:
            summary.update(caller.call(crew.run_on_loop, shift))
    else:
        summary.update(crew.run_in_threads(shift))
    return summary


class Crew:
    """A handler, and the setup and teardown of each worker that calls it."""

    def __init__(self, handler: Callable[..., object], worker: object) -> None:
        if not callable(handler):
            raise TypeError("work takes a function of (job) or (job, handle)")
        self._handler = handler
        self._setup, self._teardown = _worker_parts(worker)
        self._takes_handle = len(fit(handler, (None, None), 1)) == 2
        self.is_async = any(map(is_async, (handler, self._setup, self._teardown)))

    def run_in_threads(self, shift: Shift) -> dict[str, Any]:
        def serve(hand: Hand) -> None:
            with contextlib.closing(Caller()) as caller:
                self._serve_in_thread(shift, hand, lambda it: caller.loop().run_until_complete(it))

        with _tended(shift) as summary:
            others = [_start(serve, hand) for hand in shift.hands[1:]]
            serve(shift.hands[0])
            for thread in others:
                thread.join()
        return summary

    async def run_on_loop(self, shift: Shift) -> dict[str, Any]:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        shift.queue._run._unawaited.discard(shift)
        loop = asyncio.get_running_loop()

        def on_loop(work: Coroutine[Any, Any, Any]) -> Any:
            return asyncio.run_coroutine_threadsafe(work, loop).result()

        async def off_loop(function: Callable[..., object], *arguments: object) -> Any:
            return await asyncio.shield(loop.run_in_executor(pool, function, *arguments))

        with _tended(shift) as summary, ThreadPoolExecutor(len(shift.hands)) as pool:
            if is_async(self._handler):
                shift.shares_thread = len(shift.hands) > 1
                serving = [self._serve(shift, hand, off_loop, resolve) for hand in shift.hands]
            else:
                serving = [
                    off_loop(self._serve_in_thread, shift, hand, on_loop) for hand in shift.hands
                ]
            workers = [loop.create_task(each) for each in serving]
            try:
                await asyncio.wait(workers)
            except asyncio.CancelledError as error:
                shift.halt(error)
                if is_async(self._handler):
                    for each in workers:
                        each.cancel()
                await asyncio.wait(workers)
        return summary

    def _serve_in_thread(self, shift: Shift, hand: Hand, wait: Callable[[Any], Any]) -> None:
        """Nothing that `_serve` awaits here ever suspends, so one step runs it to its end."""

        async def in_place(function: Callable[..., object], *arguments: object) -> Any:
            return function(*arguments)

        async def result(value: object) -> Any:
            return wait(resolve(value)) if is_awaitable(value) else value

        with contextlib.suppress(StopIteration):
            self._serve(shift, hand, in_place, result).send(None)

    async def _serve(self, shift: Shift, hand: Hand, blocking: Waiter, result: Waiter) -> None:
        """One worker. `blocking` makes a call that may block; `result` awaits a user's value."""
        handle, set_up = hand.handle, False
        extra = (handle,) if self._takes_handle else ()
        with _halting(shift):
            while job := shift.next_in_hand(hand) or await blocking(shift.next, hand):
                if not set_up:
                    handle.resource = await result(self._setup(*fit(self._setup, (handle.index,))))
                    set_up = True
                try:
                    if (value := self._handler(job, *extra)) is not None:
                        await result(value)
                except Exception as error:
                    shift.finish(hand, job, error)
                else:
                    shift.finish(hand, job, None)
        if set_up:
            with _halting(shift):
                await result(self._teardown(*fit(self._teardown, (handle.resource,), 1)))


@contextlib.contextmanager
def _halting(shift: Shift) -> Iterator[None]:
    """A fault outside a handler ends the call, once the other workers have finished their jobs."""
    try:
        yield
    except BaseException as error:
        shift.halt(error)


@contextlib.contextmanager
def _tended(shift: Shift) -> Iterator[dict[str, Any]]:
    """Tends the shift while the block runs, then closes it and fills in the summary."""
    over = threading.Event()
    summary: dict[str, Any] = {}

    def tend() -> None:
        with _halting(shift):
            while not over.wait(min(SLOW_SECONDS, shift.queue._lease / 6000)):
                shift.tend()

    keeper = _start(tend)
    try:
        with _halting(shift):
            yield summary
    finally:
        over.set()
        keeper.join()
        summary.update(shift.close())
    if shift.error is not None:
        raise shift.error


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _ending(queue: Queue, until: Any) -> Callable[[], bool]:
    signal = queue._run.signal
    if until is None:
        return lambda: signal.aborted
    if callable(until):
        return lambda: signal.aborted or bool(until())
    if hasattr(until, "timestamp"):
        end = until.timestamp() * 1000
    elif isinstance(until, (int, float)):
        if (end := until) < EARLIEST_TIME:
            raise ValueError(f'until: {until} is not a time in Unix milliseconds, nor like "30s"')
    else:
        end = now() + millis(until, "until")
    return lambda: signal.reason == "terminated" or now() >= end


def _worker_parts(worker: object) -> tuple[Callable[..., Any], Callable[..., Any]]:
    names = ("setup", "teardown")
    if isinstance(worker, Mapping):
        parts = dict(worker)
    else:
        parts = {name: getattr(worker, name) for name in names if hasattr(worker, name)}
    usable = parts.keys() <= set(names) and all(map(callable, parts.values()))
    if not usable or not (parts or worker is None):
        raise TypeError('worker must be {"setup": function, "teardown": function}')
    return parts.get("setup", lambda: None), parts.get("teardown", lambda: None)
