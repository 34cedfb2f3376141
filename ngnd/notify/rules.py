"""The rules that decide when to alert about a task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from functools import partial

from ngnd.core import words
from ngnd.core.faults import BEHIND, FAILING, STALE, Fault
from ngnd.core.run import Run
from ngnd.core.task import Notify, Task
from ngnd.core.timers import Timer, TimerQueue
from ngnd.notify.alert import AlertFactory, SendAlert
from ngnd.notify.chains import ChainIndex
from ngnd.notify.incidents import Incidents
from ngnd.notify.notes import AlertNotes, Incident, TaskAlertState
from ngnd.notify.outbox import AlertOutbox
from ngnd.system import clock

_TAIL_LINES = 20
_MAX_TAIL_CHARS = 8000
_MAX_OUTCOME_CHARS = 2000  # so that the alert has room for the task's followers
_MAX_CLOCK_AHEAD_MS = 300_000  # a time further in the future was stored under a wrong clock
_FLEET_SHARING_MS = 10_000  # in which a host that is back learns what the others have run


class TaskRules:
    """Alerts on a task's faults, recoveries, overruns, slow runs and output."""

    def __init__(
        self,
        outbox: AlertOutbox,
        alerts: AlertFactory,
        send: SendAlert,
        chains: ChainIndex,
        told_of_outage: Callable[[], Collection[str]],
    ) -> None:
        self.tasks: dict[str, Task] = {}  # those that have `notify`
        self._outbox = outbox
        self._notes = AlertNotes(outbox)
        self._alerts = alerts
        self._send = send
        self._incidents = Incidents(outbox, alerts, send, self.tasks, chains, told_of_outage)
        self._timers = TimerQueue()
        self._slow_timers: dict[int, Timer] = {}  # by run id

    def check(self) -> int | None:
        """Send the alerts whose time has come. Returns when to check again."""
        self._timers.run(self._outbox.now())
        timer = self._timers.first()
        wake_times = (timer.at if timer else None, self._incidents.check())
        return min((at for at in wake_times if at is not None), default=None)

    # Definitions

    def task_defined(self, task: Task) -> None:
        key = task.key
        if not (task.notify and task.notify.to):
            self.task_removed(key)
            return
        self.tasks[key] = task
        state, incident = self._notes.task_state(key), self._incidents.get(key)
        if not state.successes_known_until:
            self._notes.set_task_state(key, state._replace(successes_known_until=clock.now()))
        if incident is None and (state.failure_reported == "here" or state.stale_reported):
            incident = Incident(  # release 0.1.0 noted only that it had sent an alert
                event="failure" if state.failure_reported == "here" else "stale",
                summary=f"{key} has not succeeded since its last alert",
                reported_at=self._outbox.now(),
                sent_to=task.notify.to,
            )
        self._incidents.save(key, incident)

    def task_removed(self, key: str) -> None:
        self.tasks.pop(key, None)
        self._notes.set_task_state(key, TaskAlertState())
        self._incidents.save(key, None)

    # Runs

    def run_started(self, task: Task, run: Run) -> None:
        """Also for a run that has been adopted."""
        self.cancel_slow_alert(run)
        if task.notify and task.notify.slow and run.started_at:
            due_at = self._outbox.now() + run.started_at + task.notify.slow - clock.now()
            report = partial(self._report_slow, task.notify, run)
            self._slow_timers[run.id] = self._timers.add(due_at, report)

    def cancel_slow_alert(self, run: Run) -> None:
        if timer := self._slow_timers.pop(run.id, None):
            timer.cancel()

    def _report_slow(self, notify: Notify, run: Run) -> None:
        del self._slow_timers[run.id]
        if self._outbox.mark_seen(f"slow {run.id} {run.scheduled_for}"):
            summary = f"{run.task} is slow"
            details = f"it is still running after {words.short_duration(notify.slow or 0)}"
            alert = self._alerts.create("slow", summary, details, task=run.task, run_id=run.id)
            self._send(notify.to, alert)

    def run_ended(self, task: Task, run: Run, output: str, failures: int, dropped: int) -> None:
        """Since its last success, `failures` fires have failed and `dropped` left it behind."""
        if not (notify := task.notify):
            return
        key, is_quiet = task.key, run.request.is_quiet
        shown = output if notify.output else _tail(output)
        state = self._notes.task_state(key)._replace(failures=failures)
        untold = list(notify.to) if notify.output and output.strip() and not is_quiet else []
        if run.status == "success" and not dropped:
            state = _after_success(state, run.ended_at or clock.now())
            owed = self._incidents.close(key, notify)
            if owed and not is_quiet:
                summary, details = f"{key} has recovered", _full_outcome(run)
                alert = self._alerts.create(
                    "recovery", summary, details, task=key, run_id=run.id, output=shown
                )
                self._send(owed, alert)
                untold = [name for name in untold if name not in owed]
        elif run.status == "failure" and not run.retried and not is_quiet:
            summary = f"{key} failed ({short_outcome(run)})"
            if failures > 1:
                summary += f", {failures} fires in a row"
            incident = Incident("failure", summary, _full_outcome(run), run.id)
            if state.failure_reported:
                self._update(key, incident)
            elif failures + dropped >= notify.failures:
                state = state._replace(failure_reported="here")
                self._incidents.report_now(key, notify, incident, shown)
                untold = []
        fire_ended = run.status != "skipped" and not run.retried
        if fire_ended and run.fire_id > state.last_overrun_id:
            state = state._replace(last_overrun_id=0)
        self._notes.set_task_state(key, state)
        if untold:
            summary, details = f"output of {key}", _full_outcome(run)
            alert = self._alerts.create(
                "output", summary, details, task=key, run_id=run.id, output=shown
            )
            self._send(untold, alert)

    def run_overran(self, task: Task, run: Run) -> None:
        if not (task.notify and task.notify.overrun):
            return
        state = self._notes.task_state(task.key)
        last_overrun_id = max(state.last_overrun_id, run.id)
        self._notes.set_task_state(task.key, state._replace(last_overrun_id=last_overrun_id))
        if not state.last_overrun_id:
            summary = f"{task.key} has overrun"
            details = "it was still running when its next fire came"
            alert = self._alerts.create("overrun", summary, details, task=task.key, run_id=run.id)
            self._send(task.notify.to, alert)

    # Faults that the engine has decided on. It announces each again after a restart.

    def fell_behind(self, key: str, fault: Fault) -> None:
        notify, state = self._notify(key), self._notes.task_state(key)
        if not notify or (fault.fires and state.failures + fault.fires < notify.failures):
            return
        dropped = f" ({words.count(fault.fires, 'fire')} dropped)" if fault.fires else ""
        incident = Incident(
            event="behind",
            summary=f"{key} is behind{dropped}",
            details=fault.detail,
            run_id=fault.run_id,
            upstream=fault.upstream,
            outage=fault.outage,
        )
        earlier = self._incidents.live(key)
        if earlier and earlier.event != "stale" and (fault.upstream or not earlier.upstream):
            self._update(key, incident)
        elif state.failure_reported != "elsewhere":
            self._incidents.open(key, incident)

    def no_longer_behind(self, key: str) -> None:
        """It has succeeded, another host has taken its fire after all, or it has a host again."""
        if (incident := self._incidents.get(key)) and incident.event == "behind":
            self._incidents.silence(key)

    def went_stale(self, key: str, fault: Fault) -> None:
        notify, state = self._notify(key), self._notes.task_state(key)
        if not notify or state.stale_reported:
            return
        self._notes.set_task_state(key, state._replace(stale_reported=True))
        summary = f"{key} has not succeeded for {words.short_duration(clock.now() - fault.since)}"
        details = f"it should succeed at least once in {words.short_duration(notify.stale or 0)}"
        earlier = self._incidents.live(key)
        if earlier is None:
            self._incidents.open(key, Incident("stale", summary, details))
        elif earlier.reported_at is not None:  # otherwise its cause is about to be reported
            self._send(notify.to, self._alerts.create("stale", summary, details, task=key))

    def no_longer_stale(self, key: str) -> None:
        """It has succeeded, or its limit has been raised or removed."""
        self._notes.set_task_state(key, self._notes.task_state(key)._replace(stale_reported=False))
        if (incident := self._incidents.get(key)) and incident.event == "stale":
            self._incidents.silence(key)

    def acknowledged(self, key: str, kinds: Sequence[str]) -> None:
        """The reminders end, and the next fault is reported as a new one."""
        if {FAILING, BEHIND, STALE}.intersection(kinds):
            state = self._notes.task_state(key)._replace(failure_reported="", stale_reported=False)
            self._notes.set_task_state(key, state)
            self._incidents.silence(key)

    def outage_ended(self) -> None:
        self._incidents.outage_ended(_FLEET_SHARING_MS)

    def _update(self, key: str, latest: Incident) -> None:
        """Have the next reminder tell of the latest fire."""
        if (earlier := self._incidents.live(key)) and earlier.event == latest.event:
            latest = latest._replace(
                reported_at=earlier.reported_at, sent_to=earlier.sent_to, shared=earlier.shared
            )
            self._incidents.save(key, latest)

    # Other hosts of a fleet

    def remote_run_ended(self, key: str, failures: int, last_success_at: int | None) -> None:
        """Another host has ended a fire. If it failed, that host has sent the alert."""
        if not (notify := self._notify(key)):
            return
        state = self._notes.task_state(key)._replace(failures=failures)
        known_until = state.successes_known_until
        clock_was_wrong = known_until > clock.now() + _MAX_CLOCK_AHEAD_MS
        if last_success_at is not None and (last_success_at > known_until or clock_was_wrong):
            owed = self._incidents.close(key, notify)
            if owed and failures < notify.failures:
                details = "it succeeded on another host"
                alert = self._alerts.create("recovery", f"{key} has recovered", details, task=key)
                self._send(owed, alert)
            state = _after_success(state, last_success_at)
        if failures >= notify.failures and not state.failure_reported:
            state = state._replace(failure_reported="elsewhere")
        self._notes.set_task_state(key, state)

    def remote_run_lost(self, key: str, details: str, failures: int) -> None:
        """A run was lost with its host, and this host was chosen to report it."""
        state, notify = self._notes.task_state(key), self._notify(key)
        # A report from `elsewhere` does not count: it may have been left to the host that is gone.
        if notify and failures >= notify.failures and state.failure_reported != "here":
            self._notes.set_task_state(key, state._replace(failure_reported="here"))
            incident = Incident("failure", f"{key} failed (lost)", details)
            self._incidents.report_now(key, notify, incident)

    def _notify(self, key: str) -> Notify | None:
        return self.tasks[key].notify if key in self.tasks else None


def _after_success(state: TaskAlertState, at: int) -> TaskAlertState:
    return TaskAlertState(
        last_overrun_id=state.last_overrun_id, successes_known_until=at, failures=state.failures
    )


def short_outcome(run: Run) -> str:
    """How a run ended, without any text that the job wrote."""
    return words.run_explanation(asdict(run) | {"detail": None}) or run.status


def _full_outcome(run: Run) -> str:
    outcome = words.run_explanation(asdict(run))[:_MAX_OUTCOME_CHARS] or f"it ended in {run.status}"
    remarks = []
    if run.attempt > 1:
        remarks.append(f"attempt {run.attempt}")
    if run.started_at and run.ended_at:
        remarks.append(f"after {words.short_duration(run.ended_at - run.started_at)}")
    return f"{outcome} ({', '.join(remarks)})" if remarks else outcome


def _tail(output: str) -> str:
    lines = output.rstrip("\n").rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]
    return "\n".join(lines)[-_MAX_TAIL_CHARS:]
