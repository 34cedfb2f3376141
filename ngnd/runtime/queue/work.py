"""`queue.work`: its arguments and its summary."""

from __future__ import annotations

import contextlib

from ngnd.runtime.calling import FunctionCaller, running_loop
from ngnd.runtime.queue.job import checked_integer
from ngnd.runtime.queue.session import UNLIMITED, WorkSession
from ngnd.runtime.queue.workers import WorkerPool
from ngnd.runtime.run_info import duration_ms, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator
    from datetime import datetime
    from typing import Any

    from ngnd.runtime.queue.leaser import Leaser
    from ngnd.runtime.run_info import AbortSignal, Duration

    Until = int | datetime | Duration | Callable[[], object]

MAX_CONCURRENCY = 1000
_EARLIEST_TIME_MS = 10**11  # a smaller `until` is a duration, or seconds, by mistake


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
        """False while the work has yet to be awaited."""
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
    leaser: Leaser,
    handler: Callable[..., object],
    concurrency: int,
    max_jobs: int | None,
    per_group: int | None,
    until: Until | None,
    worker: object,
    group_interval: Duration,
    timeout: Duration | None,
) -> Summary:
    if checked_integer(concurrency, "concurrency", 1) > MAX_CONCURRENCY:
        raise ValueError(f"concurrency: {concurrency} is over the limit of {MAX_CONCURRENCY}")
    if leaser.db.client.in_transaction:
        raise RuntimeError("work cannot run inside a transaction; commit it first")
    max_jobs = UNLIMITED if max_jobs is None else checked_integer(max_jobs, "max", 0)
    per_group = UNLIMITED if per_group is None else checked_integer(per_group, "per_group", 1)
    interval_ms = duration_ms(group_interval, "group_interval")
    pool = WorkerPool(handler, worker, None if timeout is None else duration_ms(timeout, "timeout"))
    session = WorkSession(
        leaser,
        concurrency,
        max_jobs,
        per_group,
        interval_ms,
        _stop_condition(leaser.run.signal, until),
    )
    summary = Summary()
    if running_loop():  # the caller is async, so the work starts when it awaits the summary
        leaser.run._unawaited.add(session)
        summary._pending = lambda: pool.run_on_loop(session)
    elif pool.is_async:
        with contextlib.closing(FunctionCaller()) as caller:
            summary.update(caller.call(pool.run_on_loop, session))
    else:
        summary.update(pool.run_in_threads(session))
    return summary


def _stop_condition(signal: AbortSignal, until: Any) -> Callable[[], bool]:
    """A function that says whether to stop taking jobs."""
    if until is None:
        return lambda: signal.aborted
    if callable(until):
        return lambda: signal.aborted or bool(until())
    if hasattr(until, "timestamp"):
        end = until.timestamp() * 1000
    elif isinstance(until, (int, float)):
        if (end := until) < _EARLIEST_TIME_MS:
            raise ValueError(f'until: {until} is not a time in Unix milliseconds, nor like "30s"')
    else:
        end = now() + duration_ms(until, "until")
    return lambda: signal.reason == "terminated" or now() >= end
