"""`ctx.lock`. The daemon keeps the locks and their waiters, and frees those of a dead run."""

from __future__ import annotations

from _thread import get_ident

from ngnd.core.messages import COORDINATOR_WAIT_S
from ngnd.runtime.run_info import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.runtime.run_info import RunInfo
    from ngnd.runtime.supervisor_client import SupervisorClient

_GRACE_AFTER_TERM_MS = 1000  # so that clean-up code can still take a free lock
_NO_ANSWER_TIMEOUT_MS = 30_000  # past the end of a wait, in case the daemon is down

_holders: dict[str, int] = {}  # the thread that holds each name


class LockBusyError(Exception):
    """A lock could not be acquired in time."""


class Lock:
    """A named lock that all of a scheduler's runs share. Use it in `with` or `async with`."""

    def __init__(
        self, supervisor: SupervisorClient, run: RunInfo, name: str, wait_ms: int | None
    ) -> None:
        self.name = name
        self._supervisor = supervisor
        self._run = run
        self._wait_ms = wait_ms  # None: until the run's deadline
        self._request_id = 0

    def __enter__(self) -> Lock:
        if _holders.get(self.name) == get_ident():
            raise LockBusyError(
                f'lock "{self.name}" is already held by this thread; do not nest it, '
                "and in async code use `async with`"
            )
        request = self._request_lock()
        try:
            return self._enter(request, self._wait_for_grant(request))
        except BaseException:
            self._unlock(request)
            raise

    def __exit__(self, *_: object) -> None:
        if not self._supervisor.forked:
            _holders.pop(self.name, None)
            self._unlock(self._request_id)

    async def __aenter__(self) -> Lock:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        request = self._request_lock()
        abandoned = False
        # A thread of its own: waiters would fill the loop's pool, and starve the lock's holder.
        pool = ThreadPoolExecutor(1)
        try:
            granted = pool.submit(self._wait_for_grant, request, lambda: abandoned)
            return self._enter(request, await asyncio.wrap_future(granted))
        except BaseException:
            abandoned = True
            self._unlock(request)
            raise
        finally:
            pool.shutdown(wait=False)

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _request_lock(self) -> int:
        return self._supervisor.ask({"op": "lock", "name": self.name, "wait": self._timeout_ms()})

    def _timeout_ms(self) -> int | None:
        if self._wait_ms is None and self._run.deadline is not None:
            return max(0, self._run.deadline - now())
        return self._wait_ms

    def _wait_for_grant(self, request: int, abandoned: Callable[[], bool] = lambda: False) -> bool:
        asked_at, timeout_ms = now(), self._timeout_ms()
        if timeout_ms is not None and self._supervisor.is_shared:
            timeout_ms += COORDINATOR_WAIT_S * 1000

        def give_up() -> bool:
            waited_ms = now() - asked_at
            if self._run.signal.reason == "terminated" and waited_ms > _GRACE_AFTER_TERM_MS:
                return True
            return abandoned() or (
                timeout_ms is not None and waited_ms > timeout_ms + _NO_ANSWER_TIMEOUT_MS
            )

        return bool(self._supervisor.answer(request, give_up))

    def _enter(self, request: int, granted: bool) -> Lock:
        if not granted:
            raise LockBusyError(f'lock "{self.name}" is held')
        self._request_id = request
        _holders[self.name] = get_ident()
        return self

    def _unlock(self, request: int) -> None:
        self._supervisor.send({"op": "unlock", "id": request})
