"""The rules that decide when to alert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

from ngnd.core import words
from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.core.run import Run
from ngnd.core.task import Notify, Task
from ngnd.core.timers import Timer, TimerQueue
from ngnd.notify.alert import Alert, AlertEvent, AlertFactory
from ngnd.notify.notes import AlertNotes, Component, ProblemId, TaskAlertState
from ngnd.notify.outbox import AlertOutbox
from ngnd.system import clock

SendAlert = Callable[[Sequence[str], Alert], None]  # takes the names of the channels

_TAIL_LINES = 20
_MAX_TAIL_CHARS = 8000
_MAX_LISTED_PROBLEMS = 15
_MAX_PROBLEM_CHARS = 250
_FIRST_POLL_WAIT_MS = 120_000  # after a start, a remote source may take this long to answer
_MAX_CLOCK_AHEAD_MS = 300_000  # a time further in the future was stored under a wrong clock

# For each component: the summary when its outage begins, and when it ends.
_OUTAGE_SUMMARIES = {
    "history": ("the history cannot be written", "the history is being written again"),
    "coordinator": (
        "the coordinator cannot be reached, so shared fires are skipped",
        "the coordinator answers again",
    ),
}


class TaskRules:
    """Alerts on a task's failures, recoveries, overruns, output and lack of success."""

    def __init__(self, outbox: AlertOutbox, alerts: AlertFactory, send: SendAlert) -> None:
        self.tasks: dict[str, Task] = {}  # those that have `notify`
        self._now = outbox.now
        self._notes = AlertNotes(outbox)
        self._alerts = alerts
        self._send = send
        self._timers = TimerQueue()
        self._stale_timers: dict[str, Timer] = {}

    def task_defined(self, task: Task) -> None:
        if task.notify is None:
            self.task_removed(task.key)
            return
        self.tasks[task.key] = task
        state = self._notes.task_state(task.key)
        if not state.successes_known_until:
            state = state._replace(successes_known_until=clock.now())
        if not (task.notify.stale and task.enabled):
            state = state._replace(stale_from=None)
        elif state.stale_from is None:
            state = state._replace(stale_from=self._now())
        self._save(task.key, state)

    def task_removed(self, key: str) -> None:
        self.tasks.pop(key, None)
        self._save(key, TaskAlertState())

    def run_ended(self, task: Task, run: Run, output: str, failures: int) -> None:
        """`failures` is the number of the task's fires that have failed in a row."""
        if (notify := task.notify) is None:
            return
        state = self._notes.task_state(task.key)
        event: AlertEvent | None = "output" if notify.output and output.strip() else None
        summary = f"output of {task.key}"
        if run.status == "success":
            if notify.recovery and state.needs_recovery_alert:
                event, summary = "recovery", f"{task.key} has recovered"
            state = self._after_success(state, run.ended_at or clock.now())
        elif run.status == "failure" and not run.retried:
            summary = f"{task.key} failed ({short_outcome(run)})"
            if failures >= notify.failures and not state.failure_reported:
                event = "failure"
                state = state._replace(failure_reported="here")
                if failures > 1:
                    summary += f", {failures} fires in a row"
        fire_ended = run.status != "skipped" and not run.retried
        if fire_ended and (run.retry_of or run.id) > state.last_overrun_id:
            state = state._replace(last_overrun_id=0)
        self._save(task.key, state)
        if event:
            shown = output if notify.output else _tail(output)
            alert = self._alerts.create(
                event, summary, _full_outcome(run), task=task.key, run_id=run.id, output=shown
            )
            self._send(notify.to, alert)

    def run_overran(self, task: Task, run: Run) -> None:
        if not (task.notify and task.notify.overrun):
            return
        state = self._notes.task_state(task.key)
        self._save(task.key, state._replace(last_overrun_id=max(state.last_overrun_id, run.id)))
        if not state.last_overrun_id:
            summary = f"{task.key} has overrun"
            details = "it was still running when its next fire came"
            alert = self._alerts.create("overrun", summary, details, task=task.key, run_id=run.id)
            self._send(task.notify.to, alert)

    def remote_run_ended(self, key: str, failures: int, last_success_at: int | None) -> None:
        """Another host has ended a fire. If it failed, that host has sent the alert."""
        if not (notify := self._notify(key)):
            return
        state, now = self._notes.task_state(key), clock.now()
        known_until = state.successes_known_until
        clock_was_wrong = known_until > now + _MAX_CLOCK_AHEAD_MS
        if last_success_at is not None and (last_success_at > known_until or clock_was_wrong):
            if notify.recovery and state.needs_recovery_alert and failures < notify.failures:
                details = "it succeeded on another host"
                alert = self._alerts.create("recovery", f"{key} has recovered", details, task=key)
                self._send(notify.to, alert)
            state = self._after_success(state, last_success_at, max(0, now - last_success_at))
        if failures >= notify.failures and not state.failure_reported:
            state = state._replace(failure_reported="elsewhere")
        self._save(key, state)

    def remote_run_lost(self, key: str, details: str, failures: int) -> None:
        """A run was lost with its host, and this host was chosen to report it."""
        state, notify = self._notes.task_state(key), self._notify(key)
        # A report from `elsewhere` does not count: it may have been left to the host that is gone.
        if notify and failures >= notify.failures and state.failure_reported != "here":
            self._save(key, state._replace(failure_reported="here"))
            alert = self._alerts.create("failure", f"{key} failed (lost)", details, task=key)
            self._send(notify.to, alert)

    def check(self) -> int | None:
        """Alert on the tasks that have gone stale. Returns when to check again."""
        self._timers.run(self._now())
        timer = self._timers.first()
        return timer.at if timer else None

    def _report_stale(self, key: str, notify: Notify) -> None:
        del self._stale_timers[key]
        state = self._notes.task_state(key)
        stale_for = words.short_duration(self._now() - (state.stale_from or 0))
        summary = f"{key} has not succeeded for {stale_for}"
        details = f"it should succeed at least once in {words.short_duration(notify.stale or 0)}"
        self._send(notify.to, self._alerts.create("stale", summary, details, task=key))
        self._save(key, state._replace(stale_reported=True))

    def _after_success(self, state: TaskAlertState, at: int, ago_ms: int = 0) -> TaskAlertState:
        stale_from = state.stale_from
        if stale_from is not None:
            stale_from = max(stale_from, self._now() - ago_ms)
        return TaskAlertState(
            stale_from=stale_from, last_overrun_id=state.last_overrun_id, successes_known_until=at
        )

    def _notify(self, key: str) -> Notify | None:
        return self.tasks[key].notify if key in self.tasks else None

    def _save(self, key: str, state: TaskAlertState) -> None:
        """Store a task's state, and set the timer for when it would go stale."""
        self._notes.set_task_state(key, state)
        if timer := self._stale_timers.pop(key, None):
            timer.cancel()
        notify = self._notify(key)
        if notify and notify.stale and state.stale_from is not None and not state.stale_reported:
            report = partial(self._report_stale, key, notify)
            self._stale_timers[key] = self._timers.add(state.stale_from + notify.stale, report)


class SchedulerRules:
    """Alerts on rejected definitions, failing sources, and history or coordinator outages."""

    def __init__(
        self, outbox: AlertOutbox, alerts: AlertFactory, send: SendAlert, settings_file: str
    ) -> None:
        self._settings_file = settings_file
        self._now = outbox.now
        self._notes = AlertNotes(outbox)
        self._alerts = alerts
        self._send = send
        self._sources_polled_by = outbox.now() + _FIRST_POLL_WAIT_MS
        # Reported as failing and no longer listed: they work, or have yet to be polled.
        self._unconfirmed_sources: set[ProblemId] = set()

    def problems_changed(
        self, problems: Sequence[Problem], channels_for: Callable[[Problem], Sequence[str]]
    ) -> None:
        """A problem is identified by its file and key, so a second bad edit sends no alert."""
        reported = self._notes.reported_problems()
        current: set[ProblemId] = set()
        new_by_channel: dict[str, list[Problem]] = {}
        for problem in problems:
            problem_id = problem.file, problem.key or ""
            if problem_id in reported:
                current.add(problem_id)
                continue
            for name in channels_for(problem):
                new_by_channel.setdefault(name, []).append(problem)
                current.add(problem_id)
        gone = reported - current
        self._unconfirmed_sources = {(file, key) for file, key in gone if key == SOURCE_KEY}
        self._notes.set_reported_problems(current | self._unconfirmed_sources)
        for name, new_problems in new_by_channel.items():
            self._send([name], self._rejection_alert(new_problems))

    def check(self) -> int | None:
        """Forget the sources that have turned out to work. Returns when to check again."""
        if not self._unconfirmed_sources:
            return None
        if self._now() < self._sources_polled_by:
            return self._sources_polled_by
        still_failing = self._notes.reported_problems() - self._unconfirmed_sources
        self._notes.set_reported_problems(still_failing)
        self._unconfirmed_sources = set()
        return None

    def health_changed(self, component: Component, error: str | None, to: Sequence[str]) -> None:
        if not to or bool(error) == self._notes.outage_reported(component):
            return
        self._notes.set_outage_reported(component, bool(error))
        outage, recovery = _OUTAGE_SUMMARIES[component]
        if error:
            self._send(to, self._alerts.create(component, outage, error))
        else:
            self._send(to, self._alerts.create("recovery", recovery))

    def _rejection_alert(self, problems: Sequence[Problem]) -> Alert:
        keys = {problem.key for problem in problems}
        definitions = len({(problem.file, problem.key) for problem in problems})
        if keys == {SOURCE_KEY}:
            summary = "a source is failing"
        elif {problem.file for problem in problems} == {self._settings_file}:
            summary = "the settings were rejected"
        elif definitions > 1:
            summary = f"{definitions} definitions were rejected"
        else:
            summary = f"the definition of {problems[0].key or problems[0].file} was rejected"
        lines = [str(problem)[:_MAX_PROBLEM_CHARS] for problem in problems[:_MAX_LISTED_PROBLEMS]]
        if len(problems) > _MAX_LISTED_PROBLEMS:
            lines.append(f"and {len(problems) - _MAX_LISTED_PROBLEMS} more")
        alert = self._alerts.create("rejected", summary, "\n".join(lines))
        return alert._replace(task=keys.pop() if len(keys) == 1 else None)


def short_outcome(run: Run) -> str:
    """How a run ended, without any text that the job wrote."""
    return words.run_explanation(asdict(run) | {"detail": None}) or run.status


def _full_outcome(run: Run) -> str:
    outcome = words.run_explanation(asdict(run)) or f"it ended in {run.status}"
    remarks = []
    if run.attempt > 1:
        remarks.append(f"attempt {run.attempt}")
    if run.started_at and run.ended_at:
        remarks.append(f"after {words.short_duration(run.ended_at - run.started_at)}")
    return f"{outcome} ({', '.join(remarks)})" if remarks else outcome


def _tail(output: str) -> str:
    lines = output.rstrip("\n").rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]
    return "\n".join(lines)[-_MAX_TAIL_CHARS:]
