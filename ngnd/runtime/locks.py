"""`ctx.lock`. The daemon keeps the locks and the waiting line, and frees those of a dead run."""

from __future__ import annotations

from _thread import get_ident

from ngnd.runtime.slot import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.runtime.channel import Channel
    from ngnd.runtime.slot import RunInfo

AFTER_TERM = 1000  # ms: a free lock is still handed to code that cleans up
UNANSWERED = 30_000  # ms past the end of a wait, should the daemon be down

_holders: dict[str, int] = {}  # the thread that holds each name


class LockBusyError(Exception):
    """A lock could not be had in time."""


class Lock:
    def __init__(self, channel: Channel, run: RunInfo, name: str, wait: int | None) -> None:
        self.name = name
        self._channel = channel
        self._run = run
        self._wait = wait  # None: until the run's deadline
        self._request = 0

    def __enter__(self) -> Lock:
        if _holders.get(self.name) == get_ident():
            raise LockBusyError(
                f'lock "{self.name}" is held by this very thread; do not nest it, '
                "and in async code use `async with`"
            )
        request = self._ask()
        try:
            return self._take(request, self._granted(request))
        except BaseException:
            self._unlock(request)
            raise

    def __exit__(self, *_: object) -> None:
        if not self._channel.forked:
            _holders.pop(self.name, None)
            self._unlock(self._request)

    async def __aenter__(self) -> Lock:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        request, abandoned = self._ask(), False
        # A thread of its own: waiters would fill the loop's pool, and starve the lock's holder.
        pool = ThreadPoolExecutor(1)
        try:
            granted = pool.submit(self._granted, request, lambda: abandoned)
            return self._take(request, await asyncio.wrap_future(granted))
        except BaseException:
            abandoned = True
            self._unlock(request)
            raise
        finally:
            pool.shutdown(wait=False)

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _ask(self) -> int:
        return self._channel.ask({"op": "lock", "name": self.name, "wait": self._patience()})

    def _patience(self) -> int | None:
        if self._wait is None and self._run.deadline is not None:
            return max(0, self._run.deadline - now())
        return self._wait

    def _granted(self, request: int, abandoned: Callable[[], bool] = bool) -> bool:
        asked_at, patience = now(), self._patience()

        def give_up() -> bool:
            waited = now() - asked_at
            if self._run.signal.reason == "terminated" and waited > AFTER_TERM:
                return True
            return abandoned() or (patience is not None and waited > patience + UNANSWERED)

        return bool(self._channel.answer(request, give_up))

    def _take(self, request: int, granted: bool) -> Lock:
        if not granted:
            raise LockBusyError(f'lock "{self.name}" is held')
        self._request = request
        _holders[self.name] = get_ident()
        return self

    def _unlock(self, request: int) -> None:
        self._channel.send({"op": "unlock", "id": request})
