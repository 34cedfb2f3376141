"""Runs that wait for what their task `requires`, or at boot for the network."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ngnd.core.requirements import NETWORK_ONLINE, Unmet
from ngnd.core.timers import Timer
from ngnd.core.timing import Millis
from ngnd.core.units import format_duration
from ngnd.engine.state import Attempt, EngineContext

POLL_INTERVAL_MS = 1000  # only while a run waits
FRESH_FOR_MS = 1000  # a run that has waited longer for a lock or a slot is checked again
NETWORK_WAIT_MS = 120_000


@dataclass(slots=True)
class RequirementWait:
    """One run's wait, with what to call for each answer about the host."""

    on_met: Callable[[], None]
    on_unmet: Callable[[str], None]  # with the row's detail; the wait goes on
    on_timeout: Callable[[str], None]  # with the failure's detail
    timed_out: bool = False
    timer: Timer | None = None

    def time_out(self) -> None:
        """The next answer ends the wait, so that even `wait: 0s` gets one."""
        self.timed_out = True


class Requirements:
    """Asks the host about all waiting runs at once, for as long as there are any."""

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._created_at = context.now()
        self._waits: dict[Attempt, RequirementWait] = {}
        self._next_poll: Timer | None = None
        self._is_asking = False
        self._network_may_be_starting = context.has_systemd
        self._network_timer: Timer | None = None

    def are_unchecked(self, attempt: Attempt) -> bool:
        """Whether the run must not go on before the host has been asked."""
        if attempt.task.requires and attempt.requirements_met != attempt.task.requires:
            return True
        return self._network_may_be_starting and self._needs_network(attempt)

    def are_stale(self, attempt: Attempt) -> bool:
        """Whether they were met too long ago to rely on."""
        age = abs(self._context.now() - attempt.requirements_met_at)
        return bool(attempt.task.requires) and age > FRESH_FOR_MS

    def _needs_network(self, attempt: Attempt) -> bool:
        """Fires that only come now because the host has just booted."""
        run = attempt.run
        is_late = run.trigger in ("catch_up", "reboot") or run.due_at < self._created_at
        return is_late and not attempt.is_manual and attempt.task.wait > 0

    def wait(self, attempt: Attempt, wait: RequirementWait) -> None:
        context = self._context
        self._waits[attempt] = wait
        if attempt.task.wait:
            wait.timer = context.call_later(attempt.task.wait, wait.time_out)
        else:
            wait.time_out()
        self._poll_in(0)

    def _poll_in(self, delay: Millis) -> None:
        if self._next_poll:
            self._next_poll.cancel()
        if not self._is_asking:
            self._next_poll = self._context.call_later(delay, self._poll)

    def _poll(self) -> None:
        for attempt in [attempt for attempt in self._waits if attempt.is_over]:
            self._end_wait(attempt)
        if not self._waits:
            return
        asked = {attempt: _current_requires(attempt) for attempt in self._waits}
        names = set().union(*asked.values())
        if self._network_may_be_starting:
            names.add(NETWORK_ONLINE)
        self._is_asking = True
        assert self._context.probe
        self._context.probe.find_unmet(names, partial(self._on_answer, asked))

    def _on_answer(
        self, asked: Mapping[Attempt, tuple[str, ...]], unmet: Mapping[str, Unmet]
    ) -> None:
        self._is_asking = False
        has_newcomers = not self._waits.keys() <= asked.keys()
        self._poll_in(0 if has_newcomers else POLL_INTERVAL_MS)
        self._note_network(unmet.get(NETWORK_ONLINE))
        for attempt, requires in asked.items():
            if not attempt.is_over:
                self._decide(attempt, requires, unmet)
        if not self._waits and self._next_poll:
            self._next_poll.cancel()

    def _note_network(self, unmet: Unmet | None) -> None:
        """A target that nothing is starting will never be reached, so nothing waits for it."""
        if not (unmet and unmet.is_starting):
            self._stop_waiting_for_network()
        elif self._network_timer is None:
            give_up = self._stop_waiting_for_network
            self._network_timer = self._context.call_later(NETWORK_WAIT_MS, give_up)

    def _stop_waiting_for_network(self) -> None:
        self._network_may_be_starting = False
        if self._network_timer:
            self._network_timer.cancel()

    def _decide(
        self, attempt: Attempt, requires: tuple[str, ...], unmet: Mapping[str, Unmet]
    ) -> None:
        wait = self._waits[attempt]
        problems = "; ".join(unmet[name].problem for name in requires if name in unmet)
        if problems and wait.timed_out:
            self._end_wait(attempt)
            waited = attempt.task.wait
            wait.on_timeout(f"{problems}, after {format_duration(waited)}" if waited else problems)
        elif problems:
            wait.on_unmet(f"waiting: {problems}")
        elif self._network_may_be_starting and self._needs_network(attempt):
            wait.on_unmet(f"waiting for {NETWORK_ONLINE}")
        else:
            self._end_wait(attempt)
            attempt.requirements_met, attempt.requirements_met_at = requires, self._context.now()
            wait.on_met()

    def _end_wait(self, attempt: Attempt) -> None:
        if timer := self._waits.pop(attempt).timer:
            timer.cancel()


def _current_requires(attempt: Attempt) -> tuple[str, ...]:
    """The task's current version counts, so that correcting a name ends the wait."""
    scheduled = attempt.scheduled
    return (scheduled.task if scheduled.defined else attempt.task).requires
