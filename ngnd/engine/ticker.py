"""Plans each task's next fire, and makes the runs that are due when its tick comes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ngnd.core import policy
from ngnd.core.blackout import without_blackout
from ngnd.core.faults import BEHIND_AFTER_MS
from ngnd.core.run import MISSED, SCHEDULED_REQUEST, Run, RunRequest
from ngnd.core.run_times import iso_time
from ngnd.core.timers import Timer
from ngnd.core.timing import Calendar, Instant, TimeList
from ngnd.core.triggers.registry import calendar_from_label
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, EngineContext, RunState, ScheduledTask

# Preparing takes no more than this share of the time that is left before a tick, because right
# after the previous tick that tick's jobs are still starting.
MAX_LEAD_PERCENT = 80
# A fire without a tick is kept after the previous one, unless the clock has stepped by this much.
UNSCHEDULED_ORDER_WINDOW_MS = 1000


@dataclass(slots=True)
class Tick:
    """The tasks that are due at one instant."""

    due: Instant
    ticker: Ticker
    tasks: dict[ScheduledTask, None] = field(default_factory=dict)  # an ordered set
    timer: Timer | None = None  # first for preparing its runs, and then for the tick itself

    def __call__(self) -> None:
        """A tick is its own timer's action: a closure for each would double their memory."""
        self.ticker.on_timer(self)

    def cancel_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


class Ticker:
    """Turns the passing of time into runs. Tasks that are due together share one timer."""

    def __init__(self, context: EngineContext, lifecycle: Lifecycle, runner: Runner) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._runner = runner
        self._ticks: dict[Instant, Tick] = {}
        # Told which tasks have come due, other than by hand, before their runs are made.
        self.on_due: Callable[[Iterable[ScheduledTask]], None] = lambda tasks: None

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        """The time of the next tick, and the key of one of its tasks."""
        if not self._ticks:
            return None
        tick = self._ticks[min(self._ticks)]
        return tick.due, next(iter(tick.tasks)).task.key

    # Planning

    def plan(self, scheduled: ScheduledTask) -> None:
        now, state = self._context.now(), scheduled.task_state
        if state.cursor - now > policy.CLOCK_CORRECTION_MS:  # a wrong clock has been corrected
            state.cursor_before_correction = state.cursor
            state.cursor = now
        elif state.cursor < state.cursor_before_correction <= now:  # and now that is undone
            state.cursor = state.cursor_before_correction
            state.cursor_before_correction = 0
        if state.cursor - now > BEHIND_AFTER_MS:
            self._context.held_until = max(self._context.held_until, state.cursor)
        scheduled.next_fire = _next_fire(scheduled)
        self._context.save_task_state(scheduled)
        if (due := scheduled.next_due) is not None:
            self._add_to_tick(scheduled, due, now)

    def unplan(self, scheduled: ScheduledTask) -> None:
        self._runner.withdraw(scheduled)
        if (due := scheduled.next_due) is not None and (tick := self._ticks.get(due)):
            tick.tasks.pop(scheduled, None)
            if not tick.tasks:
                del self._ticks[due]
                tick.cancel_timer()
        scheduled.next_fire = None

    def replan(self, scheduled: ScheduledTask) -> None:
        self.unplan(scheduled)
        self.plan(scheduled)

    def _add_to_tick(self, scheduled: ScheduledTask, due: Instant, now: Instant) -> None:
        if (tick := self._ticks.get(due)) is None:
            tick = self._ticks[due] = Tick(due, self)
        tick.tasks[scheduled] = None
        prepare_at = due
        if due > now:
            lead = self._context.executor.lead_time_ms(scheduled.task, len(tick.tasks))
            prepare_at -= min(lead, (due - now) * MAX_LEAD_PERCENT // 100)
        if tick.timer is None or prepare_at < tick.timer.at:
            self._set_timer(tick, prepare_at)

    def _set_timer(self, tick: Tick, at: Instant) -> None:
        tick.cancel_timer()
        tick.timer = self._context.timers.add(at, tick, precise=at == tick.due)

    # Ticks

    def on_timer(self, tick: Tick) -> None:
        if tick.timer and tick.timer.at < tick.due:
            self._set_timer(tick, tick.due)
            self._prepare_runs(tick)
        else:
            self._fire_tick(tick.due)

    def fire_if_due(self, scheduled: ScheduledTask, until: Instant | None = None) -> None:
        """Fire a tick whose time has come but whose timer has not run, before its task changes."""
        due = scheduled.next_due
        if due is not None and due in self._ticks and due <= (until or self._context.now()):
            self._fire_tick(due)

    def _prepare_runs(self, tick: Tick) -> None:
        limit, prepared = self._context.max_running, 0
        for scheduled in tick.tasks:
            if limit is not None and prepared >= limit:
                return
            if self._is_worth_preparing(scheduled):
                assert scheduled.next_fire is not None
                scheduled.prepared = self._on_time_attempt(scheduled, scheduled.next_fire)
                self._runner.prepare(scheduled.prepared)
                prepared += 1

    def _is_worth_preparing(self, scheduled: ScheduledTask) -> bool:
        task, context = scheduled.task, self._context
        if scheduled.prepared or context.pause_of(task.key) or context.coordinator_of(task):
            return False
        if not context.may_run_here(task):
            return False
        if task.requires:  # its folder and files may be on a mount that is not there yet
            return False
        # An overlap or the breaker that skipped the last fire is likely to skip this one too.
        may_skip_again = scheduled.fires or scheduled.task_state.failures
        return not (scheduled.last_fire_skipped and may_skip_again)

    def _fire_tick(self, due: Instant) -> None:
        tick = self._ticks.pop(due)
        tick.cancel_timer()
        now = self._context.now()
        on_time = now - due < policy.MIN_GRACE_MS
        self.on_due(tick.tasks)
        attempts = []
        for scheduled in tick.tasks:
            attempts += self._due_attempts(scheduled, now, on_time=on_time)
            scheduled.next_fire = None
        self._runner.fire_together(attempts)
        for scheduled in tick.tasks:
            self._announce_overruns(scheduled, due)
            if scheduled.next_fire is None:
                self.plan(scheduled)

    def _due_attempts(
        self, scheduled: ScheduledTask, now: Instant, *, on_time: bool
    ) -> list[Attempt]:
        """Move the cursor up to now, and account for each fire that it passes."""
        task, fire = scheduled.task, scheduled.next_fire
        assert fire is not None
        if not on_time and (calendar := task.calendar):
            due = fire + scheduled.jitter
            if (pause := self._context.pause_of(task.key)) and pause.until:
                # Stop at the end of the pause, since later fires are not paused.
                now = min(now, max(pause.until, due))
            overdue = policy.overdue_fires(task, calendar, fire - 1, now - scheduled.jitter)
            is_only_delayed = overdue.late == (fire,) and policy.within_grace(task, due, now)
            if not is_only_delayed or (scheduled.jitter and not scheduled.prepared):
                return self._catch_up(scheduled, fire, overdue, now)
        attempt = scheduled.prepared or self._on_time_attempt(scheduled, fire)
        scheduled.prepared = None
        scheduled.task_state.cursor = fire
        return [attempt]

    def _catch_up(
        self, scheduled: ScheduledTask, first: Instant, overdue: policy.OverdueFires, now: Instant
    ) -> list[Attempt]:
        self._runner.withdraw(scheduled)
        scheduled.task_state.cursor = overdue.latest
        if overdue.missed:
            self._record_missed(scheduled, first, overdue)
        task, jitter = scheduled.task, scheduled.jitter
        # A late fire waits for at most half the time that is left before the next one.
        following = task.calendar.first_after(overdue.latest) if jitter and task.calendar else None
        room = task.jitter if following is None else (following + jitter - now) // 2
        if len(overdue.late) == 1:
            [fire] = overdue.late
            if policy.within_grace(task, fire + jitter, now):
                attempt = self._on_time_attempt(scheduled, fire)
                grace_left = fire + jitter + task.grace - now
                if delay := policy.late_start_delay(task, jitter, min(room, grace_left)):
                    attempt.run.due_at = self._context.now() + delay
                return [attempt]
        due = self._context.now() + policy.late_start_delay(task, jitter, room)
        return [self._catch_up_attempt(scheduled, fire, due) for fire in overdue.late]

    def change_schedule(self, scheduled: ScheduledTask, *, at_start: bool) -> list[Attempt]:
        """Move the cursor up to now for a new schedule. Returns what is owed, for `fire_late`."""
        task, state, now = scheduled.task, scheduled.task_state, self._context.now()
        label, _, timezone = state.timing.rpartition(" ")
        previous = calendar_from_label(label, timezone) if label else None
        cursor, attempts = state.cursor, []
        owed = task.timing.owed_after_change(previous, cursor, now) if task.enabled else []
        if owed := [fire for fire in owed if not (task.blackout and task.blackout.covering(fire))]:
            overdue = policy.overdue_fires(task, TimeList(owed), owed[0] - 1, now)
            attempts = self._catch_up(scheduled, owed[0], overdue, now)
        elif at_start and task.enabled and (missed := without_blackout(previous, task.blackout)):
            self._record_missed_under_old_schedule(scheduled, missed)
        state.cursor = max(cursor, now)
        return attempts

    def fire_late(self, scheduled: ScheduledTask, attempts: list[Attempt]) -> None:
        self.on_due([scheduled])
        self._runner.fire_together(attempts)

    def _record_missed_under_old_schedule(
        self, scheduled: ScheduledTask, calendar: Calendar
    ) -> None:
        """The schedule was edited while no scheduler ran. The old one's fires were still due."""
        cursor, until = scheduled.task_state.cursor, self._context.now() - scheduled.jitter
        if cursor < until and (count := calendar.count(cursor, until)):
            first, latest = calendar.bounds(cursor, until)
            self._record_missed(scheduled, first, policy.OverdueFires(count, (), latest, latest))

    def _record_missed(
        self, scheduled: ScheduledTask, first: Instant, overdue: policy.OverdueFires
    ) -> None:
        run = self._context.new_run(scheduled, first, first + scheduled.jitter, SCHEDULED_REQUEST)
        run.fires = count = overdue.missed
        since = iso_time(first, "UTC")
        fires = "1 fire at" if count == 1 else f"{count} fires from"
        detail = f"{fires} {since}: the scheduler was stopped or held up, or the clock jumped"
        self._lifecycle.record_missed(scheduled, run, MISSED, detail, overdue.latest_missed)

    def _on_time_attempt(self, scheduled: ScheduledTask, fire: Instant) -> Attempt:
        run = self._context.new_run(scheduled, fire, fire + scheduled.jitter, SCHEDULED_REQUEST)
        return Attempt(scheduled, scheduled.task, run)

    def _catch_up_attempt(self, scheduled: ScheduledTask, fire: Instant, due: Instant) -> Attempt:
        run = self._context.new_run(scheduled, fire, due, RunRequest("catch_up"))
        return Attempt(scheduled, scheduled.task, run)

    def _announce_overruns(self, scheduled: ScheduledTask, due: Instant) -> None:
        for attempt in scheduled.fires:
            if attempt.gives_way:
                continue
            started_at = attempt.run.started_at
            if attempt.state is RunState.RUNNING and started_at and started_at < due:
                self._lifecycle.announce_overrun(attempt)
                self._lifecycle.faults.run_overdue(scheduled, attempt.run)
            elif attempt.state is RunState.WAITING and attempt.run.due_at < due:
                self._lifecycle.faults.run_overdue(scheduled, attempt.run)

    # Fires that have no tick

    def fire_now(
        self,
        scheduled: ScheduledTask,
        request: RunRequest,
        shared_upstream: tuple[str, ...] = (),
        fire: Instant | None = None,
    ) -> Run:
        """`fire` is its identity, if another host has given it one."""
        run = self.new_unscheduled_run(scheduled, request)
        run.scheduled_for = fire or run.scheduled_for
        attempt = Attempt(scheduled, scheduled.task, run, shared_upstream=shared_upstream)
        if scheduled.task.timing.gap_after_run_ms is not None:
            self.unplan(scheduled)  # its next fire will count from the end of this one
        if not attempt.is_manual:
            run.due_at += scheduled.jitter
        self._runner.fire(attempt)
        return attempt.run

    def new_unscheduled_run(self, scheduled: ScheduledTask, request: RunRequest) -> Run:
        if not request.by_hand:
            self.on_due([scheduled])
        # A fire's time is its identity. Scheduled fires fall on even milliseconds, so these take
        # odd ones, and never the same one twice.
        now, previous = self._context.now(), scheduled.last_unscheduled_fire
        fire = now if now % 2 else now - 1
        if abs(previous - fire) < UNSCHEDULED_ORDER_WINDOW_MS:
            fire = max(fire, previous + 2)
        scheduled.last_unscheduled_fire = fire
        return self._context.new_run(scheduled, fire, now, request)


def _next_fire(scheduled: ScheduledTask) -> Instant | None:
    task = scheduled.task
    fire = task.timing.next_fire(scheduled.task_state, running=bool(scheduled.fires))
    if fire is None or task.blackout is None:
        return fire
    if calendar := task.calendar:
        return calendar.first_after(fire - 1)
    return task.blackout.first_allowed(fire)  # it has no fixed time, so it is only put off
