"""A program's own `claim` and `release`, as the engine's coordinator."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from ngnd.core.chains import UpstreamFire
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.run import UNCLAIMED, Outcome, Run
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.embed import callbacks
from ngnd.embed.callbacks import BackgroundTasks, GuardedCallback
from ngnd.embed.reporter import ProgramReporter
from ngnd.embed.types import Coordinator, event_of, to_datetime
from ngnd.runtime.results import describe


class CustomCoordinator:
    """Adapts a program's `Coordinator` to the engine's `ClaimCoordinator`."""

    def __init__(
        self, coordinator: Coordinator, background: BackgroundTasks, reporter: ProgramReporter
    ) -> None:
        self._claim = GuardedCallback(coordinator.claim, background)
        self._release = GuardedCallback(coordinator.release, background)
        self._background, self._reporter = background, reporter

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        return 0

    def claim(
        self, requests: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None]
    ) -> None:
        async def claim_all() -> None:
            done(await asyncio.gather(*(self._claim_one(request) for request in requests)))

        self._background.start(claim_all())

    async def _claim_one(self, request: ClaimRequest) -> ClaimResult:
        if request.is_renewal:  # its claims do not expire, and it would refuse a second one
            return ClaimResult("won")
        key = request.task.key
        try:
            async with asyncio.timeout(callbacks.CALL_TIMEOUT_S):  # includes its time in the queue
                won, error = await self._claim.call(key, to_datetime(request.scheduled_for))
        except TimeoutError:
            won, error = None, callbacks.call_timeout_error()
        if error is None:
            return ClaimResult("won" if won else "taken")
        detail = f"the coordinator could not claim {key}: {describe(error)}"
        self._background.start(self._reporter.report_error(key, detail, error))
        return ClaimResult("skip", UNCLAIMED, detail)

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        event = event_of(run, outcome)
        self._background.start(
            self._release.call_and_log_errors(task.key, event.scheduled_for, event)
        )

    def report_skipped(self, task: Task, run: Run) -> None:
        """A program's coordinator has no method for skipped fires."""

    def read_upstream(
        self, follower: str, keys: Sequence[str], done: Callable[[Sequence[UpstreamFire]], None]
    ) -> None:
        """A program's coordinator cannot say what other schedulers have run."""
        asyncio.get_running_loop().call_soon(done, ())
