"""The calendar side of the engine: which fire is next, and what is owed when its time comes."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime

from ngnd.core import policy
from ngnd.core.run import RunCause
from ngnd.core.timers import Timer
from ngnd.core.timing import Instant
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, EngineContext, Phase, ScheduledTask


@dataclass(slots=True)
class Tick:
    """The tasks that are due at one instant."""

    due: Instant
    ticker: Ticker
    tasks: dict[ScheduledTask, None] = field(default_factory=dict)
    timer: Timer | None = None  # for its warm-up, and then for itself

    def __call__(self) -> None:
        """Its own action, as a closure for each would double the memory of a varied calendar."""
        self.ticker.ring(self)

    def disarm(self) -> None:
        if self.timer:
            self.timer.cancel()


class Ticker:
    def __init__(self, context: EngineContext, runner: Runner) -> None:
        self._context = context
        self._runner = runner
        self._ticks: dict[Instant, Tick] = {}

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        due = min(self._ticks, default=None)
        return None if due is None else (due, next(iter(self._ticks[due].tasks)).task.key)

    def unplan(self, scheduled: ScheduledTask) -> None:
        self._runner.withdraw(scheduled)
        if (due := scheduled.next_due) is not None and (tick := self._ticks.get(due)):
            tick.tasks.pop(scheduled, None)
            if not tick.tasks:
                del self._ticks[due]
                tick.disarm()
        scheduled.next_fire = None

    def plan(self, scheduled: ScheduledTask) -> None:
        now, task_state, timing = self._context.now(), scheduled.task_state, scheduled.task.timing
        if task_state.cursor - now > policy.CLOCK_CORRECTION_MS:
            task_state.peak, task_state.cursor = task_state.cursor, now
        elif task_state.cursor < task_state.peak <= now:  # the correction was the mistake
            task_state.peak, task_state.cursor = 0, task_state.peak
        scheduled.next_fire = timing.next_fire(task_state, running=bool(scheduled.fires))
        self._context.save_task_state(scheduled)
        if (due := scheduled.next_due) is not None:
            self._join(scheduled, due, now)

    def _join(self, scheduled: ScheduledTask, due: Instant, now: Instant) -> None:
        if (tick := self._ticks.get(due)) is None:
            tick = self._ticks[due] = Tick(due, self)
        tick.tasks[scheduled] = None
        lead = self._context.executor.lead(scheduled.task, len(tick.tasks)) if due > now else 0
        # Never right after the last tick, whose jobs are still starting.
        at = due - min(lead, max(0, due - now) * 4 // 5)
        if tick.timer is None or at < tick.timer.at:
            self._arm(tick, at)

    def _arm(self, tick: Tick, at: Instant) -> None:
        tick.disarm()
        tick.timer = self._context.timers.add(at, tick, precise=at == tick.due)

    def ring(self, tick: Tick) -> None:
        if tick.timer and tick.timer.at < tick.due:
            self._arm(tick, tick.due)
            self._warm_up(tick)
        else:
            self._strike(tick.due)

    def _warm_up(self, tick: Tick) -> None:
        context = self._context
        room = len(tick.tasks) if context.max_running is None else context.max_running
        for scheduled in tick.tasks:
            task = scheduled.task
            in_vain = scheduled.skipping and (scheduled.fires or scheduled.task_state.failures)
            if (
                scheduled.ahead
                or in_vain
                or context.pause_of(task.key)
                or context.coordinator_of(task)
            ):
                continue
            if (room := room - 1) < 0:
                return
            assert scheduled.next_fire is not None
            scheduled.ahead = self._attempt(scheduled, scheduled.next_fire, "schedule")
            self._runner.prepare(scheduled.ahead)

    def _attempt(self, scheduled: ScheduledTask, fire: Instant, trigger: RunCause) -> Attempt:
        due = fire + scheduled.jitter if trigger == "schedule" else self._context.now()
        return Attempt(
            scheduled, scheduled.task, self._context.new_run(scheduled, fire, due, trigger)
        )

    def _strike(self, due: Instant) -> None:
        tick = self._ticks.pop(due)
        tick.disarm()
        now = self._context.now()
        owed = []
        for scheduled in tick.tasks:
            owed += self._owed(scheduled, now, prompt=now - due < policy.LEAST_GRACE)
            scheduled.next_fire = None
        self._runner.fire_together(owed)
        for scheduled in tick.tasks:
            self._note_overruns(scheduled, owed_from=due)
            if scheduled.next_fire is None:
                self.plan(scheduled)

    def _owed(self, scheduled: ScheduledTask, now: Instant, *, prompt: bool) -> list[Attempt]:
        """Move the cursor up to now, and account for each fire that it passes."""
        task, task_state, fire = scheduled.task, scheduled.task_state, scheduled.next_fire
        assert fire is not None
        if not prompt and (calendar := task.timing.calendar):
            if (pause := self._context.pause_of(task.key)) and pause.until:
                now = min(
                    now, max(pause.until, fire + scheduled.jitter)
                )  # later fires are not paused
            backlog = policy.backlog(task, calendar, fire - 1, now - scheduled.jitter)
            if backlog.late != (fire,) or not policy.within_grace(
                task, fire + scheduled.jitter, now
            ):
                return self._catch_up(scheduled, fire, backlog, now)
        attempt, scheduled.ahead = (
            scheduled.ahead or self._attempt(scheduled, fire, "schedule"),
            None,
        )
        task_state.cursor = fire
        return [attempt]

    def _catch_up(
        self, scheduled: ScheduledTask, first: Instant, backlog: policy.Backlog, now: Instant
    ) -> list[Attempt]:
        self._runner.withdraw(scheduled)
        scheduled.task_state.cursor = backlog.latest
        if backlog.missed:
            run = self._context.new_run(scheduled, first, first + scheduled.jitter, "schedule")
            run.fires = backlog.missed
            since = datetime.fromtimestamp(first // 1000, UTC).isoformat()
            fires = "1 fire at" if run.fires == 1 else f"{run.fires} fires from"
            why = "the scheduler was stopped or held up, or the clock jumped"
            self._runner.miss(scheduled, run, f"{fires} {since}: {why}")
        alone = len(backlog.late) == 1
        return [
            self._attempt(
                scheduled,
                fire,
                "schedule"
                if alone and policy.within_grace(scheduled.task, fire + scheduled.jitter, now)
                else "catch_up",
            )
            for fire in backlog.late
        ]

    def _note_overruns(self, scheduled: ScheduledTask, owed_from: Instant) -> None:
        for attempt in scheduled.fires:
            started = attempt.run.started_at
            if attempt.phase is Phase.RUNNING and started and started < owed_from:
                self._runner.mark_overrun(attempt)

    def settle_up(self, scheduled: ScheduledTask, until: Instant | None = None) -> None:
        """Strike a tick that has come but whose timer has not, before a change to its task."""
        due = scheduled.next_due
        if due in self._ticks and due is not None and due <= (until or self._context.now()):
            self._strike(due)
