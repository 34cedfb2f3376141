"""The engine: it is given tasks, and makes their runs."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Collection, Iterable, Sequence

from ngnd.core import drops, policy
from ngnd.core.backfill import Backfill
from ngnd.core.problem import RefusedError
from ngnd.core.run import MANUAL_REQUEST, Pause, Run, RunRequest, TaskState
from ngnd.core.task import FileTarget, Task
from ngnd.core.timing import Instant, Millis
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.engine.backfills import Backfills, running_backfill
from ngnd.engine.executor_events import ExecutorEvents
from ngnd.engine.fleet_events import FleetEvents
from ngnd.engine.fleet_faults import FleetFaults
from ngnd.engine.followers import Followers
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.pauses import Pauses
from ngnd.engine.ports import Adopter
from ngnd.engine.recovery import Recovery
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, EngineContext, RunState, ScheduledTask
from ngnd.engine.ticker import Ticker

log = logging.getLogger("ngnd")

# Removed tasks are pruned each time the number of task states has grown by this much.
PRUNE_GROWTH_PERCENT = 25
PRUNE_GROWTH_TASKS = 100


class Engine:
    """Schedules and runs tasks, on one thread and without blocking.

    Call `update` with the tasks, `recover` with the ledger's runs, and then `start`. A task for
    which `should_schedule` returns false runs only when it is triggered by hand.
    """

    def __init__(
        self, context: EngineContext, should_schedule: Callable[[Task], bool] = lambda task: True
    ) -> None:
        self.context = context
        self.tasks: dict[str, ScheduledTask] = {}
        self.on_idle: Callable[[], None] = lambda: None  # called when the last open fire closes
        self._should_schedule = should_schedule
        self._lifecycle = lifecycle = Lifecycle(context)
        self.faults = lifecycle.faults
        self.dead_jobs = lifecycle.dead_jobs
        self._runner = Runner(context, lifecycle, self._on_fire_closed)
        self._runner.events = ExecutorEvents(context, lifecycle, self._runner)
        self._recovery = Recovery(context, lifecycle, self._runner)
        self._ticker = Ticker(context, lifecycle, self._runner)
        self._followers = Followers(
            context, lifecycle, self._ticker, self.tasks, self.is_scheduled, self._may_fire
        )
        self._backfills = Backfills(context, lifecycle, self._ticker, lambda: self._running)
        self._pauses = Pauses(context, self.tasks, self._ticker, self._runner)
        self._fleet_faults = FleetFaults(context, lifecycle.faults)
        self.fleet = FleetEvents(
            context,
            self.tasks,
            ticker=self._ticker,
            followers=self._followers,
            faults=lifecycle.faults,
            fleet_faults=self._fleet_faults,
            may_fire=self._may_fire,
        )
        self._ticker.on_due = self._followers.on_due
        lifecycle.on_missed = self._on_fire_end
        lifecycle.faults.find_task = self.tasks.get
        self._running = False
        self._prune_above = policy.NEVER

    @property
    def open_attempts(self) -> set[Attempt]:
        """The current attempt of each fire that is past its tick and not closed."""
        return self._lifecycle.open_attempts

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        """The time of the next tick, and the key of one of its tasks."""
        return self._ticker.next_due

    def is_scheduled(self, task: Task) -> bool:
        """Whether this scheduler fires the task by itself, and not only on request."""
        return not self.context.is_for_other_hosts(task) and self._should_schedule(task)

    # Definitions

    def update(self, tasks: Iterable[Task], removed: Iterable[str] = ()) -> None:
        """Add or change some tasks, and remove others."""
        for key in removed:
            scheduled = self.tasks.get(key)
            if scheduled and scheduled.defined and scheduled.task.cascade != "keep":
                self._remove(scheduled)
        if len(self.context.task_states) > self._prune_above:
            self._prune_removed_tasks()
        for task in tasks:
            scheduled = self._find_or_add(task)
            if not scheduled.defined or scheduled.task != task:
                self._define(scheduled, task)

    def _find_or_add(self, task: Task) -> ScheduledTask:
        if (scheduled := self.tasks.get(task.key)) is None:
            task_state = self.context.task_states.setdefault(task.key, TaskState())
            scheduled = self.tasks[task.key] = ScheduledTask(task, task_state)
        return scheduled

    def _find_or_add_removed(self, key: str) -> ScheduledTask:
        """If the key's definition is gone, a task that does nothing stands in for it."""
        return self._find_or_add(Task(key=key, timing=ManualTrigger(), target=FileTarget(())))

    def _define(self, scheduled: ScheduledTask, task: Task) -> None:
        self._unplan(scheduled)
        if self._running and scheduled.defined and scheduled.task.blackout != task.blackout:
            # Or the times that the old one left out would now count as missed.
            state = scheduled.task_state
            if task.calendar and state.timing:
                state.cursor = max(state.cursor, self.context.now() - scheduled.jitter)
        was_enabled = scheduled.defined and scheduled.task.enabled
        scheduled.task, scheduled.defined = task, True
        scheduled.jitter = policy.jitter_of(task, self.context.host)
        scheduled.version = self.context.store.define(task, self.context.now())
        self._followers.add(scheduled)
        self.context.publish(lambda listener: listener.defined(task))
        self.faults.task_defined(scheduled, was_enabled=was_enabled)
        self._fleet_faults.check_hosts(scheduled)
        self.dead_jobs.task_defined(scheduled)
        if not self.context.may_run_here(task):
            self._backfills.cancel(scheduled)
        if self._running:
            self._plan(scheduled)
        if was_enabled and not task.enabled:
            automatic = [attempt for attempt in scheduled.fires if not attempt.is_manual]
            self._cancel(automatic, "it was disabled")
        self._followers.stop_waiting_for(task.key)

    def _remove(self, scheduled: ScheduledTask) -> None:
        self._unplan(scheduled)
        scheduled.defined = False
        self._undefine(scheduled)
        kill_running = scheduled.task.cascade == "stop"
        self._cancel(scheduled.fires, "its definition is gone", kill_running=kill_running)
        self._followers.stop_waiting_for(scheduled.task.key)

    def _undefine(self, scheduled: ScheduledTask) -> None:
        key, task_state = scheduled.task.key, scheduled.task_state
        self.faults.task_removed(scheduled)
        self._backfills.cancel(scheduled)
        task_state.timing = task_state.boot = ""
        self.context.store.save_task_state(key, task_state, None)
        self.context.store.undefine(key)
        self.context.publish(lambda listener: listener.undefined(key))

    def _prune_removed_tasks(self) -> None:
        """Forget removed tasks, once no step of the clock can bring their fires back."""
        task_states = self.context.task_states
        cutoff = self.context.now() - policy.CLOCK_CORRECTION_MS
        for key, task_state in list(task_states.items()):
            scheduled = self.tasks.get(key)
            if scheduled and (scheduled.defined or scheduled.fires):
                continue
            self.tasks.pop(key, None)
            if task_state.cursor < cutoff:
                del task_states[key]
                self.context.store.save_task_state(key, None, None)
        growth = len(task_states) * PRUNE_GROWTH_PERCENT // 100 + PRUNE_GROWTH_TASKS
        self._prune_above = len(task_states) + growth

    def _unplan(self, scheduled: ScheduledTask) -> None:
        self._ticker.fire_if_due(scheduled)
        self._ticker.unplan(scheduled)
        self._followers.remove(scheduled)

    def _plan(
        self, scheduled: ScheduledTask, *, at_start: bool = False, new_boot: bool = False
    ) -> None:
        task, task_state = scheduled.task, scheduled.task_state
        if not self.is_scheduled(task):
            if task_state.timing:  # so that no reader expects the fire that was planned before
                if self.context.is_for_other_hosts(task):  # it starts afresh if it comes back
                    task_state.timing = task_state.boot = ""
                self.context.save_task_state(scheduled)
            return
        timing = sys.intern(f"{task.timing.label} {task.timezone}") if task.enabled else ""
        owed: list[Attempt] = []
        if timing != task_state.timing:
            owed = self._ticker.change_schedule(scheduled, at_start=at_start)
            if task.enabled:
                for warning in task.timing.warnings(self.context.now()):
                    log.warning("%s: %s: %s", task.key, task.timing.field.name, warning)
            task_state.timing = timing
            task_state.round = task_state.side_rounds = None
        if not task.enabled:
            task_state.boot = ""
            self.context.save_task_state(scheduled)
            return
        cause = task.timing.on_load(task_state, self.context.boot, new_boot=new_boot)
        self._ticker.plan(scheduled)
        if owed:
            self._ticker.fire_late(scheduled, owed)
        if cause:
            self._ticker.fire_now(scheduled, RunRequest(cause))

    def _may_fire(self, scheduled: ScheduledTask) -> bool:
        return self._running and scheduled.defined and self.is_scheduled(scheduled.task)

    def _on_fire_closed(self, scheduled: ScheduledTask, run: Run) -> None:
        task_state = scheduled.task_state
        if task_state.timing and scheduled.task.timing.on_run_end(task_state, run):
            self.context.save_task_state(scheduled)
            if self._may_fire(scheduled):
                self._ticker.replan(scheduled)
        self._on_fire_end(scheduled, run)
        if not self.open_attempts:
            self.on_idle()

    def _on_fire_end(self, scheduled: ScheduledTask, run: Run) -> None:
        self._followers.on_fire_end(scheduled.task, run)
        if (key := run.request.backfill_of) and key in self.tasks:
            self._backfills.on_fire_end(self.tasks[key], run)

    def _cancel(
        self, attempts: Sequence[Attempt], detail: str, *, kill_running: bool = False
    ) -> None:
        """Skip the runs that have not started, and let none of the others be retried."""
        for attempt in reversed(attempts):  # newest first, or each skip would let the next one in
            attempt.may_retry = False
            if kill_running or attempt.state is not RunState.RUNNING:
                self._runner.kill(attempt, detail)

    # Starting and stopping

    def recover(self, runs: Iterable[Run], adopter: Adopter) -> None:
        """Take over the runs that the last scheduler left in the ledger."""
        for run in runs:
            self._recovery.recover(self._find_or_add_removed(run.task), run, adopter)

    def start(self, *, new_boot: bool = False) -> None:
        """Start to fire tasks. `new_boot` says that this is the first scheduler since a reboot."""
        self._running = True
        self.faults.start(self.tasks.values())
        for attempt in self.open_attempts:
            if not (attempt.is_manual or attempt.run.request.is_side_run):
                attempt.shared_upstream = self._followers.shared_upstream(attempt.scheduled)
        self._recovery.complete()
        for key, task_state in self.context.task_states.items():
            is_defined = key in self.tasks and self.tasks[key].defined
            if task_state.timing and not is_defined:  # removed while no scheduler was running
                self._undefine(self._find_or_add_removed(key))
        self._pauses.start()
        for scheduled in self.tasks.values():
            if scheduled.defined and scheduled.next_fire is None:
                self._plan(scheduled, at_start=True, new_boot=new_boot)
        for scheduled in self.tasks.values():
            self._followers.fire_if_ready(scheduled)
            if self.is_scheduled(scheduled.task):
                self._backfills.resume(scheduled)
        self._prune_removed_tasks()

    def stop(self, *, cancel_waiting: bool) -> None:
        """Fire no more. Waiting runs are either cancelled, or left for the next scheduler."""
        self._running = False
        for scheduled in self.tasks.values():
            self._ticker.unplan(scheduled)
        if cancel_waiting:
            self._cancel(self._lifecycle.oldest_first(), drops.SCHEDULER_STOPPING)

    def clock_stepped(self, step: Millis, *, suspended: Millis = 0) -> None:
        """`suspended` is the part of the step that really passed, while the host was asleep."""
        self.context.timers.shift(step)
        self.context.held_until = 0  # planning works it out again
        self.faults.clock_stepped(self.tasks.values(), step - suspended)
        for scheduled in self.tasks.values():
            if scheduled.next_fire is not None:
                self._ticker.replan(scheduled)

    def coordinator_is_back(self) -> None:
        if self._running:
            self._runner.outages.coordinator_is_back()

    def set_max_running(self, max_running: int | None) -> None:
        self.context.max_running = max_running
        self._runner.slots.wake_waiters()

    # What an operator asks for

    def trigger(self, key: str, request: RunRequest = MANUAL_REQUEST) -> Run:
        """Fire a task now. With the cause `once`, the run ignores the task's next fire."""
        return self._fire_on_request(self.tasks[key], request)

    def offer_fire(self, key: str, request: RunRequest) -> bool:
        """Fire a task for an event that can wait, unless the fire would be skipped or queued."""
        scheduled = self.tasks[key]
        task = scheduled.task
        if not (task.enabled and self._may_fire(scheduled)) or self.context.pause_of(key):
            return False
        if scheduled.fires and task.overlap != "allow":
            return False
        if task.blackout and task.blackout.covering(self.context.now()):
            return False
        self._ticker.fire_now(scheduled, request)
        return True

    def plan_again(self, key: str) -> bool:
        """Plan a task as if it had just been loaded. False if it is paused or has a fire open."""
        scheduled = self.tasks[key]
        if scheduled.fires or self.context.pause_of(key):
            return False
        if self._may_fire(scheduled):
            self._ticker.unplan(scheduled)
            self._plan(scheduled)
        return True

    def start_backfill(self, key: str, backfill: Backfill) -> None:
        scheduled = self.tasks[key]
        self._refuse_unless_runnable(scheduled.task)
        if running_backfill(scheduled):
            raise RefusedError(f"a backfill of {key} is under way; wait for it, or use --cancel")
        self._backfills.begin(scheduled, backfill)

    def cancel_backfill(self, key: str) -> list[int]:
        """End a task's backfill, and kill its open runs. Returns their ids."""
        attempts = self._backfills.cancel(self.tasks[key])
        self._cancel(attempts, "its backfill was cancelled", kill_running=True)
        return [attempt.run.id for attempt in attempts]

    def chain_status(self, fire_ids: Collection[int]) -> tuple[bool, list[str]]:
        """Whether more is to come of these fires, and which followers still need other tasks."""
        rounds = self._followers.rounds_with(fire_ids)
        is_open = any(current.awaited or current.unchecked for current in rounds.values())
        for attempt in self.open_attempts:
            link = attempt.run.request.link
            related = (attempt.fire_id, *(link.upstream_runs if link else ()))
            is_open |= any(fire_id in fire_ids for fire_id in related)
        return is_open, sorted(rounds)

    def run_draft(self, task: Task) -> Run:
        """Fire a task that no source holds. The history keeps its version, but not the task."""
        scheduled = self._find_or_add(task)
        scheduled.task = task
        scheduled.version = self.context.store.define(task, self.context.now())
        self.context.store.undefine(task.key)
        return self._fire_on_request(scheduled, RunRequest("live"))

    def _fire_on_request(self, scheduled: ScheduledTask, request: RunRequest) -> Run:
        self._refuse_unless_runnable(scheduled.task)
        return self._ticker.fire_now(scheduled, request)

    def _refuse_unless_runnable(self, task: Task) -> None:
        if not self._running:
            raise RefusedError("the scheduler is stopping")
        self.refuse_unless_here(task)

    def refuse_unless_here(self, task: Task) -> None:
        if self.context.may_run_here(task):
            return
        names = {host.name for host in self.context.live_hosts or () if host.matches(task.hosts)}
        advice = f"ask on {' or '.join(sorted(names))}" if names else "no live host matches them"
        raise RefusedError(f"{task.key} runs only on the hosts {', '.join(task.hosts)}; {advice}")

    def kill(self, *, key: str | None = None, run_id: int | None = None, detail: str) -> list[int]:
        """End a task's fires, or one fire, or all. Returns the ids of their runs."""
        chosen = [
            attempt
            for attempt in self._lifecycle.oldest_first()
            if key in (None, attempt.run.task)
            and run_id in (None, attempt.run.id, attempt.fire_id)
            and not attempt.run.over
        ]
        if key is not None or run_id is not None:  # else the scheduler is stopping
            # Or the backfill would only go on to its next fire.
            backfilled = {each.run.task for each in chosen if each.run.trigger == "backfill"}
            for each in backfilled | (self.tasks.keys() & {key}):
                self._backfills.cancel(self.tasks[each])
        self._cancel(chosen, detail, kill_running=True)
        return [attempt.run.id for attempt in chosen]

    def pause(self, key: str, pause: Pause) -> None:
        self._pauses.pause(key, pause)

    def resume(self, keys: Sequence[str]) -> None:
        self._pauses.resume(keys)
