"""The calendar side of the engine: which fire is next, and what is owed when its time comes."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime

from ngnd.core import policy
from ngnd.core.run import Trigger
from ngnd.core.timing import Calendar, FromEnd, Instant
from ngnd.engine.agenda import Timer
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, Phase, Slot, World


@dataclass(slots=True)
class Tick:
    """The tasks that are due at one instant."""

    due: Instant
    ticker: Ticker
    slots: dict[Slot, None] = field(default_factory=dict)
    timer: Timer | None = None  # for its warm-up, and then for itself

    def __call__(self) -> None:
        """Its own action, as a closure for each would double the memory of a varied calendar."""
        self.ticker.ring(self)

    def disarm(self) -> None:
        if self.timer:
            self.timer.cancel()


class Ticker:
    def __init__(self, world: World, runner: Runner) -> None:
        self._world = world
        self._runner = runner
        self._ticks: dict[Instant, Tick] = {}

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        due = min(self._ticks, default=None)
        return None if due is None else (due, next(iter(self._ticks[due].slots)).task.key)

    def unplan(self, slot: Slot) -> None:
        self._runner.withdraw(slot)
        if (due := slot.next_due) is not None and (tick := self._ticks.get(due)):
            tick.slots.pop(slot, None)
            if not tick.slots:
                del self._ticks[due]
                tick.disarm()
        slot.next_fire = None

    def plan(self, slot: Slot) -> None:
        now, standing, timing = self._world.now(), slot.standing, slot.task.timing
        if standing.cursor - now > policy.WRONG_CLOCK:
            standing.peak, standing.cursor = standing.cursor, now
        elif standing.cursor < standing.peak <= now:  # the correction was the mistake
            standing.peak, standing.cursor = 0, standing.peak
        if isinstance(timing, Calendar):
            slot.next_fire = self._world.almanac.first_after(timing, standing.cursor)
        elif isinstance(timing, FromEnd) and not slot.fires:
            slot.next_fire = standing.cursor + timing.interval
        self._world.stand(slot)
        if (due := slot.next_due) is not None:
            self._join(slot, due, now)

    def _join(self, slot: Slot, due: Instant, now: Instant) -> None:
        if (tick := self._ticks.get(due)) is None:
            tick = self._ticks[due] = Tick(due, self)
        tick.slots[slot] = None
        lead = self._world.executor.lead(slot.task, len(tick.slots)) if due > now else 0
        # Never right after the last tick, whose jobs are still starting.
        at = due - min(lead, max(0, due - now) * 4 // 5)
        if tick.timer is None or at < tick.timer.at:
            self._arm(tick, at)

    def _arm(self, tick: Tick, at: Instant) -> None:
        tick.disarm()
        tick.timer = self._world.agenda.add(at, tick, sharp=at == tick.due)

    def ring(self, tick: Tick) -> None:
        if tick.timer and tick.timer.at < tick.due:
            self._arm(tick, tick.due)
            self._warm_up(tick)
        else:
            self._strike(tick.due)

    def _warm_up(self, tick: Tick) -> None:
        world = self._world
        room = len(tick.slots) if world.max_running is None else world.max_running
        for slot in tick.slots:
            task = slot.task
            in_vain = slot.skipping and (slot.fires or slot.standing.failures)
            if slot.ahead or in_vain or world.pause_of(task.key) or world.arbiter_of(task):
                continue
            if (room := room - 1) < 0:
                return
            assert slot.next_fire is not None
            slot.ahead = self._attempt(slot, slot.next_fire, "schedule")
            self._runner.prepare(slot.ahead)

    def _attempt(self, slot: Slot, fire: Instant, trigger: Trigger) -> Attempt:
        due = fire + slot.jitter if trigger == "schedule" else self._world.now()
        return Attempt(slot, slot.task, self._world.new_run(slot, fire, due, trigger))

    def _strike(self, due: Instant) -> None:
        tick = self._ticks.pop(due)
        tick.disarm()
        now = self._world.now()
        owed = []
        for slot in tick.slots:
            owed += self._owed(slot, now, prompt=now - due < policy.LEAST_GRACE)
            slot.next_fire = None
        self._runner.fire_together(owed)
        for slot in tick.slots:
            self._note_overruns(slot, owed_from=due)
            if slot.next_fire is None:
                self.plan(slot)

    def _owed(self, slot: Slot, now: Instant, *, prompt: bool) -> list[Attempt]:
        """Move the cursor up to now, and account for each fire that it passes."""
        task, standing, fire = slot.task, slot.standing, slot.next_fire
        assert fire is not None
        if not prompt and isinstance(task.timing, Calendar):
            if (pause := self._world.pause_of(task.key)) and pause.until:
                now = min(now, max(pause.until, fire + slot.jitter))  # later fires are not paused
            backlog = policy.backlog(task, task.timing, fire - 1, now - slot.jitter)
            if backlog.late != (fire,) or not policy.within_grace(task, fire + slot.jitter, now):
                return self._catch_up(slot, fire, backlog, now)
        attempt, slot.ahead = slot.ahead or self._attempt(slot, fire, "schedule"), None
        standing.cursor = fire
        return [attempt]

    def _catch_up(
        self, slot: Slot, first: Instant, backlog: policy.Backlog, now: Instant
    ) -> list[Attempt]:
        self._runner.withdraw(slot)
        slot.standing.cursor = backlog.latest
        if backlog.missed:
            run = self._world.new_run(slot, first, first + slot.jitter, "schedule")
            run.fires = backlog.missed
            since = datetime.fromtimestamp(first // 1000, UTC).isoformat()
            fires = "1 fire at" if run.fires == 1 else f"{run.fires} fires from"
            why = "the scheduler was stopped or held up, or the clock jumped"
            self._runner.miss(slot, run, f"{fires} {since}: {why}")
        alone = len(backlog.late) == 1
        return [
            self._attempt(
                slot,
                fire,
                "schedule"
                if alone and policy.within_grace(slot.task, fire + slot.jitter, now)
                else "catch_up",
            )
            for fire in backlog.late
        ]

    def _note_overruns(self, slot: Slot, owed_from: Instant) -> None:
        for attempt in slot.fires:
            started = attempt.run.started_at
            if attempt.phase is Phase.RUNNING and started and started < owed_from:
                if not attempt.overran:
                    self._world.tell("overran", attempt.task, attempt.run)
                attempt.overran = True

    def settle_up(self, slot: Slot, until: Instant | None = None) -> None:
        """Strike a tick that has come but whose timer has not, before a change to its task."""
        due = slot.next_due
        if due in self._ticks and due is not None and due <= (until or self._world.now()):
            self._strike(due)
