"""Asking the coordinator which host runs a fire."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.engine.state import Attempt, EngineContext


class ClaimBatcher:
    """Collects the claims of one tick, so that the coordinator gets them in one request."""

    def __init__(
        self, context: EngineContext, on_result: Callable[[Attempt, ClaimResult], None]
    ) -> None:
        self._context = context
        self._on_result = on_result
        self._batch: list[Attempt] = []

    def add(self, attempt: Attempt) -> None:
        coordinator = self._context.coordinator_of(attempt.task, attempt.run.trigger)
        if coordinator and coordinator is self._context.one_off_coordinator:
            # Alone, as its answer may have to wait for other one-off jobs to end.
            request = _claim_request(attempt)
            coordinator.claim([request], lambda results: self._on_result(attempt, results[0]))
            return
        if not self._batch:
            self._context.call_later(0, self._send)
        self._batch.append(attempt)

    def _send(self) -> None:
        batch, self._batch = self._batch, []

        def deliver(results: Sequence[ClaimResult]) -> None:
            for attempt, result in zip(batch, results, strict=True):
                self._on_result(attempt, result)

        assert self._context.coordinator
        self._context.coordinator.claim([_claim_request(attempt) for attempt in batch], deliver)


def _claim_request(attempt: Attempt) -> ClaimRequest:
    return ClaimRequest(
        task=attempt.task,
        scheduled_for=attempt.run.scheduled_for,
        run_id=attempt.fire_id,
        request=attempt.run.request,
        shared_upstream=attempt.shared_upstream,
        is_renewal=attempt.won,
        params=attempt.run.params,
    )
