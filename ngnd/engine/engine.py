"""The engine: tasks in, runs out. The service, `ngn run` and `Schedule` each assemble one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence

from ngnd.core import policy
from ngnd.core.problem import RefusedError
from ngnd.core.run import (
    ALL_TASKS,
    MANUAL_REQUEST,
    PAUSED,
    Pause,
    Run,
    RunCause,
    RunRequest,
    TaskState,
)
from ngnd.core.task import FileTarget, Task
from ngnd.core.timing import Instant, Millis
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.engine.ports import Adopter
from ngnd.engine.recovery import AdoptingRunner
from ngnd.engine.state import Attempt, EngineContext, Phase, ScheduledTask
from ngnd.engine.ticker import Ticker


class Engine:
    """Call `update` with the tasks, `recover` with any open runs, and then `begin`."""

    def __init__(
        self, context: EngineContext, schedules: Callable[[Task], bool] = lambda task: True
    ) -> None:
        self.context = context
        self.tasks: dict[str, ScheduledTask] = {}
        self.on_idle: Callable[[], None] = lambda: None  # the last open fire is over
        self._schedules = schedules
        self._runner = AdoptingRunner(context, self._settled)
        self._ticker = Ticker(context, self._runner)
        self._followers: dict[str, set[ScheduledTask]] = {}  # by the key that they come after
        self._going = False
        self._sweep_at = policy.NEVER

    @property
    def open(self) -> set[Attempt]:
        """The fires that are past their tick and not over."""
        return self._runner.open

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        return self._ticker.next_due

    # Definitions

    def update(self, tasks: Iterable[Task], removed: Iterable[str] = ()) -> None:
        for key in removed:
            if (
                (scheduled := self.tasks.get(key))
                and scheduled.defined
                and scheduled.task.cascade != "keep"
            ):
                self._remove(scheduled)
        if len(self.context.task_states) > self._sweep_at:
            self._sweep()
        for task in tasks:
            scheduled = self._scheduled_task(task)
            if not scheduled.defined or scheduled.task != task:
                self._define(scheduled, task)

    def _scheduled_task(self, task: Task) -> ScheduledTask:
        if (scheduled := self.tasks.get(task.key)) is None:
            task_state = self.context.task_states.setdefault(task.key, TaskState())
            scheduled = self.tasks[task.key] = ScheduledTask(task, task_state)
        return scheduled

    def _define(self, scheduled: ScheduledTask, task: Task) -> None:
        self._unplan(scheduled)
        was_enabled = scheduled.defined and scheduled.task.enabled
        scheduled.task, scheduled.defined = task, True
        scheduled.jitter = policy.jitter_of(task, self.context.host)
        scheduled.version = self.context.store.define(task, self.context.now())
        for key in task.timing.upstream:
            self._followers.setdefault(key, set()).add(scheduled)
        self.context.publish(lambda listener: listener.defined(task))
        if self._going:
            self._plan(scheduled)
        if was_enabled and not task.enabled:
            self._call_off(
                [fire for fire in scheduled.fires if not fire.is_manual], "it was disabled"
            )

    def _remove(self, scheduled: ScheduledTask) -> None:
        self._unplan(scheduled)
        scheduled.defined = False
        self._forget(scheduled.task.key, scheduled.task_state)
        self._call_off(
            scheduled.fires, "its definition is gone", kill=scheduled.task.cascade == "stop"
        )

    def _forget(self, key: str, task_state: TaskState) -> None:
        task_state.timing = task_state.boot = ""
        self.context.store.save_task_state(key, task_state, None)
        self.context.store.undefine(key)
        self.context.publish(lambda listener: listener.undefined(key))

    def _sweep(self) -> None:
        """Drop what is left of removed tasks, once no clock step can bring their fires back."""
        task_states, long_ago = (
            self.context.task_states,
            self.context.now() - policy.CLOCK_CORRECTION_MS,
        )
        for key, task_state in list(task_states.items()):
            if not ((scheduled := self.tasks.get(key)) and (scheduled.defined or scheduled.fires)):
                self.tasks.pop(key, None)
                if task_state.cursor < long_ago:
                    del task_states[key]
                    self.context.store.save_task_state(key, None, None)
        self._sweep_at = len(task_states) * 5 // 4 + 100

    def _unplan(self, scheduled: ScheduledTask) -> None:
        self._ticker.settle_up(scheduled)
        self._ticker.unplan(scheduled)
        for key in scheduled.task.timing.upstream:
            self._followers.get(key, set()).discard(scheduled)
            if not self._followers.get(key):
                self._followers.pop(key, None)

    def _plan(self, scheduled: ScheduledTask, *, new_boot: bool = False) -> None:
        task, task_state, now = scheduled.task, scheduled.task_state, self.context.now()
        if not self._schedules(task):
            return
        timing = sys.intern(f"{task.timing.label} {task.timezone}") if task.enabled else ""
        if timing != task_state.timing:  # it owes nothing for the time before
            task_state.timing, task_state.cursor = timing, max(task_state.cursor, now)
            task_state.satisfied = ()
        if not task.enabled:
            task_state.boot = ""
            self.context.save_task_state(scheduled)
            return
        cause = task.timing.on_load(task_state, self.context.boot, new_boot=new_boot)
        self._ticker.plan(scheduled)
        if cause:
            self._fire_now(scheduled, RunRequest(cause))

    def _call_off(self, fires: Iterable[Attempt], why: str, *, kill: bool = False) -> None:
        for attempt in reversed(list(fires)):
            attempt.last_try = True
            if kill or attempt.phase is not Phase.RUNNING:
                self._runner.kill(attempt, why)

    # Starting and stopping

    def recover(self, runs: Iterable[Run], adopter: Adopter) -> None:
        for run in runs:
            scheduled = self._scheduled_task(
                Task(key=run.task, timing=ManualTrigger(), target=FileTarget(()))
            )
            self._runner.recover(scheduled, run, adopter)

    def begin(self, *, new_boot: bool = False) -> None:
        self._going = True
        for attempt in self.open:
            if attempt.run.trigger == "after":
                attempt.needs = self._shared_upstream(attempt.scheduled)
        self._runner.begin()
        for key, task_state in self.context.task_states.items():
            if task_state.timing and not (key in self.tasks and self.tasks[key].defined):
                self._forget(key, task_state)
        for key, pause in self.context.pauses.items():
            self._await_end(key, pause)
        for scheduled in self.tasks.values():
            if scheduled.defined and scheduled.next_fire is None:
                self._plan(scheduled, new_boot=new_boot)
        for scheduled in self.tasks.values():
            self._follow(scheduled)
        self._sweep()

    def halt(self, *, call_off: bool) -> None:
        """Fire no more. Fires that wait are called off, or else left for the next scheduler."""
        self._going = False
        for scheduled in self.tasks.values():
            self._ticker.unplan(scheduled)
        if call_off:
            self._call_off(self._newest_last(), "the scheduler is stopping")

    def _newest_last(self) -> list[Attempt]:
        return sorted(self.open, key=lambda attempt: attempt.run.id)

    def clock_stepped(self, step: Millis) -> None:
        self.context.timers.shift(step)
        for scheduled in self.tasks.values():
            if scheduled.next_fire is not None:
                self._ticker.unplan(scheduled)
                self._ticker.plan(scheduled)

    def limit(self, max_running: int | None) -> None:
        self.context.max_running = max_running
        self._runner.admission.fill()

    # What an operator asks for

    def trigger(self, key: str, request: RunRequest = MANUAL_REQUEST) -> Run:
        """Fire a task now. With the cause `once`, the run ignores the task's next fire."""
        return self._by_hand(self.tasks[key], request)

    def _by_hand(self, scheduled: ScheduledTask, request: RunRequest) -> Run:
        if not self._going:
            raise RefusedError("the scheduler is stopping")
        return self._fire_now(scheduled, request).run

    def run_draft(self, task: Task) -> Run:
        """Fire a task that no source holds."""
        scheduled = self._scheduled_task(task)
        scheduled.task, scheduled.version = (
            task,
            self.context.store.define(task, self.context.now()),
        )
        self.context.store.undefine(task.key)
        return self._by_hand(scheduled, RunRequest("live"))

    def _fire_now(
        self,
        scheduled: ScheduledTask,
        request: RunRequest,
        *,
        needs: tuple[str, ...] = (),
    ) -> Attempt:
        run = self._run_now(scheduled, request.cause)
        run.request = request
        attempt = Attempt(scheduled, scheduled.task, run, needs=needs)
        if scheduled.task.timing.gap_after_run_ms is not None:
            self._ticker.unplan(scheduled)
        if not attempt.is_manual:
            attempt.run.due_at += scheduled.jitter
        self._runner.fire(attempt)
        return attempt

    def _run_now(self, scheduled: ScheduledTask, trigger: RunCause) -> Run:
        # A fire is named by its time. Scheduled ones fall on even milliseconds, so these do not.
        now = self.context.now()
        fire = now - 1 | 1
        if abs(scheduled.last_by_hand - fire) < 1000:
            fire = max(fire, scheduled.last_by_hand + 2)
        scheduled.last_by_hand = fire
        return self.context.new_run(scheduled, fire, now, trigger)

    def kill(self, *, key: str | None = None, run_id: int | None = None, detail: str) -> list[int]:
        """End a task's fires, or one fire, or all; returns the ids of their runs."""
        chosen = [
            attempt
            for attempt in self._newest_last()
            if key in (None, attempt.run.task)
            and run_id in (None, attempt.run.id, attempt.fire_id)
            and not attempt.run.over
        ]
        self._call_off(chosen, detail, kill=True)
        return [attempt.run.id for attempt in chosen]

    def pause(self, key: str, pause: Pause) -> None:
        slots = [scheduled for name, scheduled in self.tasks.items() if key in (name, ALL_TASKS)]
        for scheduled in slots:
            self._ticker.settle_up(scheduled)
        self.context.pauses[key] = pause
        self.context.store.pause(key, pause)
        self._await_end(key, pause)
        for scheduled in slots:
            self._runner.withdraw(scheduled)
            for attempt in reversed(scheduled.fires):
                if not attempt.is_manual and attempt.phase in (Phase.QUEUED, Phase.WAITING):
                    self._runner.skip(attempt, PAUSED, pause.reason or None)

    def _await_end(self, key: str, pause: Pause) -> None:
        def expire() -> None:
            if self.context.pauses.get(key) is pause:
                self.resume([key], pause.until)

        if pause.until is not None:
            self.context.timers.add(pause.until, expire)

    def resume(self, keys: Sequence[str], since: Instant | None = None) -> None:
        slots = [
            scheduled for key, scheduled in self.tasks.items() if key in keys or ALL_TASKS in keys
        ]
        for scheduled in slots:
            self._ticker.settle_up(scheduled, since)
        for key in keys:
            self.context.pauses.pop(key, None)
            self.context.store.pause(key, None)
        for scheduled in slots:
            if scheduled.task_state.paused_row and not self.context.pause_of(scheduled.task.key):
                scheduled.task_state.paused_row = ()
                self.context.save_task_state(scheduled)

    def learn(self, key: str, failures: int, last_success_at: Instant | None) -> TaskState | None:
        """Another scheduler has ended one of this task's fires."""
        if (scheduled := self.tasks.get(key)) is None:
            return None
        task_state = scheduled.task_state
        task_state.failures, task_state.held_back = failures, 0
        task_state.last_success_at = last_success_at
        self.context.save_task_state(scheduled)
        return task_state

    # What follows from a fire's end

    def _settled(self, scheduled: ScheduledTask, run: Run) -> None:
        task_state = scheduled.task_state
        if task_state.timing and scheduled.task.timing.on_run_end(task_state, run):
            self.context.save_task_state(scheduled)
            if self._going and scheduled.defined and self._schedules(scheduled.task):
                self._ticker.unplan(scheduled)
                self._ticker.plan(scheduled)
        self._tell_followers(run)
        if not self.open:
            self.on_idle()

    def _tell_followers(self, run: Run) -> None:
        for scheduled in sorted(
            self._followers.get(run.task, ()), key=lambda scheduled: scheduled.task.key
        ):
            if not (scheduled.task.enabled and self._schedules(scheduled.task)):
                continue
            reaction = scheduled.task.timing.on_upstream_end(scheduled.task_state, run)
            if reaction is None:
                continue
            self.context.save_task_state(scheduled)
            if reaction.skip_reason:
                skipped = self._run_now(scheduled, "after")
                self._runner.miss(scheduled, skipped, f"run {run.id}", reaction.skip_reason)
            self._follow(scheduled)

    def _follow(self, scheduled: ScheduledTask) -> None:
        task = scheduled.task
        is_active = self._going and scheduled.defined
        if not (task.timing.upstream and is_active and self._schedules(task)):
            return
        shared = self._shared_upstream(scheduled)
        if task.timing.take_upstream_fire(scheduled.task_state, shared):
            self.context.save_task_state(scheduled)
            self._fire_now(scheduled, RunRequest("after"), needs=shared)

    def _shared_upstream(self, scheduled: ScheduledTask) -> tuple[str, ...]:
        shares = self.context.coordinator_of
        return tuple(
            key
            for key in scheduled.task.timing.upstream
            if shares(scheduled.task) and key in self.tasks and shares(self.tasks[key].task)
        )
