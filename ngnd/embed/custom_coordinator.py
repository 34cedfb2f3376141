"""A program's own `claim` and `release`, as the engine's `Arbiter`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.run import UNCLAIMED, Outcome, Run
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.embed import parts
from ngnd.embed.reporter import Reporter
from ngnd.embed.types import Coordinator, event_of, moment
from ngnd.runtime.results import describe


class CustomCoordinator:
    def __init__(
        self, coordinator: Coordinator, background_tasks: parts.BackgroundTasks, reporter: Reporter
    ) -> None:
        self._claim = parts.Caller(coordinator.claim, background_tasks)
        self._release = parts.Caller(coordinator.release, background_tasks)
        self._background_tasks, self._reporter = background_tasks, reporter

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        return 0

    def claim(
        self, bids: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None]
    ) -> None:
        async def all_of_them() -> None:
            done(await asyncio.gather(*map(self._bid, bids)))

        self._background_tasks.start(all_of_them())

    async def _bid(self, bid: ClaimRequest) -> ClaimResult:
        if bid.renews:  # its claims do not expire, and it would refuse a second one
            return ClaimResult("won")
        key = bid.task.key
        try:
            async with asyncio.timeout(parts.PATIENCE):  # its wait for a thread included
                won, error = await self._claim.ask(key, moment(bid.scheduled_for))
        except TimeoutError:
            won, error = None, parts.too_slow()
        if error is None:
            return ClaimResult("won" if won else "taken")
        detail = f"the coordinator could not claim {key}: {describe(error)}"
        self._background_tasks.start(self._reporter.health_error(key, detail, error))
        return ClaimResult("skip", UNCLAIMED, detail)

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        event = event_of(run, outcome)
        self._background_tasks.start(self._release.tell(task.key, event.scheduled_for, event))

    def passed(self, task: Task, run: Run) -> None:
        """It has no way to be told."""
