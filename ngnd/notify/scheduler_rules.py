"""The rules that decide when to alert about definitions, sources and the scheduler itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.core.task import Notify, Task
from ngnd.notify.alert import Alert, AlertFactory, SendAlert, listing
from ngnd.notify.notes import AlertNotes, Component, ProblemId
from ngnd.notify.outbox import AlertOutbox

_FIRST_POLL_WAIT_MS = 120_000  # after a start, a remote source may take this long to answer

# For each component: the summary when its outage begins, and when it ends.
_OUTAGE_SUMMARIES = {
    "history": ("the history cannot be written", "the history is being written again"),
    "coordinator": (
        "the coordinator cannot be reached, so no shared fire can start",
        "the coordinator answers again",
    ),
}


class SchedulerRules:
    """Alerts on rejected definitions, failing sources, and history or coordinator outages.

    Each is reported once, and again after the `repeat` of the `Notify` that comes with it.
    """

    def __init__(
        self, outbox: AlertOutbox, alerts: AlertFactory, send: SendAlert, settings_file: str
    ) -> None:
        self._now = outbox.now
        self._notes = AlertNotes(outbox)
        self._alerts = alerts
        self._send = send
        self._settings_file = settings_file
        self._sources_polled_by = outbox.now() + _FIRST_POLL_WAIT_MS
        self._problems: list[tuple[Problem, Notify]] = []
        self._outages: dict[Component, tuple[str, Notify]] = {}  # each with its error
        self._problems_due_at: int | None = None

    def check(self) -> int | None:
        """Send the reminders that are due. Returns when to check again."""
        if self._problems_due_at is not None and self._problems_due_at <= self._now():
            self._report_problems()
        wake_times = [self._problems_due_at, *map(self._remind_of_outage, self._outages)]
        return min((at for at in wake_times if at is not None), default=None)

    # Problems

    def problems_changed(
        self, problems: Sequence[Problem], notify_for: Callable[[Problem], Notify]
    ) -> None:
        """A problem is identified by its file and key, so a second bad edit sends no alert."""
        self._problems = [(problem, notify_for(problem)) for problem in problems]
        self._report_problems()

    def rejection_acknowledged(self, task: Task) -> None:
        reported = self._notes.reported_problems()
        for problem_id in reported:
            if _concerns(problem_id, task):
                reported[problem_id] = None
        self._notes.set_reported_problems(reported)

    def rejection_raised(self, task: Task) -> None:
        """After an acknowledgement, another bad edit is a new problem."""
        reported = self._notes.reported_problems()
        kept = {
            problem_id: at
            for problem_id, at in reported.items()
            if at is not None or not _concerns(problem_id, task)
        }
        if kept != reported:
            self._notes.set_reported_problems(kept)
            self._problems_due_at = self._now()

    def _report_problems(self) -> None:
        """Alert on those that are new or due for a reminder, and forget those that are gone."""
        now, earlier = self._now(), self._notes.reported_problems()
        reported: dict[ProblemId, int | None] = {}
        to_send: dict[tuple[str, bool], list[Problem]] = {}  # by channel, and whether a reminder
        due_times = []
        for problem, notify in self._problems:
            problem_id = problem.file, problem.key or ""
            is_known, reported_at = problem_id in earlier, earlier.get(problem_id)
            if not (is_known or notify.to):
                continue
            if not is_known or _is_due(reported_at, notify, now):
                for name in notify.to:
                    to_send.setdefault((name, is_known), []).append(problem)
                reported_at = now
            reported[problem_id] = reported_at
            if reported_at is not None and notify.repeat:
                due_times.append(reported_at + notify.repeat)
        # A source that was failing and is no longer listed may just not have been polled yet.
        for (file, key), reported_at in earlier.items() if now < self._sources_polled_by else ():
            if key == SOURCE_KEY and (file, key) not in reported:
                reported[file, key] = reported_at
                due_times.append(self._sources_polled_by)
        self._notes.set_reported_problems(reported)
        self._problems_due_at = min(due_times, default=None)
        for (name, is_reminder), problems in to_send.items():
            self._send([name], self._rejection_alert(problems, is_reminder))

    def _rejection_alert(self, problems: Sequence[Problem], is_reminder: bool) -> Alert:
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
        details = "\n".join(listing([str(problem) for problem in problems]))
        return self._alerts.create(
            "rejected",
            f"reminder: {summary}" if is_reminder else summary,
            details,
            task=keys.pop() if len(keys) == 1 else None,
            command=self._alerts.command_line("status"),
        )

    # Outages

    def health_changed(self, component: Component, error: str | None, notify: Notify) -> None:
        self._outages.pop(component, None)
        if not notify.to:
            return
        if error:
            self._outages[component] = error, notify
        if bool(error) == (self._notes.outage_reported_at(component) is not None):
            return
        self._notes.set_outage_reported_at(component, self._now() if error else None)
        outage, recovery = _OUTAGE_SUMMARIES[component]
        if error:
            self._send(notify.to, self._alerts.create(component, outage, error))
        else:
            self._send(notify.to, self._alerts.create("recovery", recovery))

    def told_of_coordinator_outage(self) -> Sequence[str]:
        """The channels that know that the coordinator is down, if it is."""
        return self._outages["coordinator"][1].to if "coordinator" in self._outages else ()

    def _remind_of_outage(self, component: Component) -> int | None:
        """Returns when the next reminder is due."""
        error, notify = self._outages[component]
        now, reported_at = self._now(), self._notes.outage_reported_at(component)
        if reported_at is None or not notify.repeat:
            return None
        if _is_due(reported_at, notify, now):
            summary = f"reminder: {_OUTAGE_SUMMARIES[component][0]}"
            self._send(notify.to, self._alerts.create(component, summary, error))
            self._notes.set_outage_reported_at(component, now)
            reported_at = now
        return reported_at + notify.repeat


def _is_due(reported_at: int | None, notify: Notify, now: int) -> bool:
    if reported_at is None or notify.repeat is None:
        return False
    return reported_at + notify.repeat <= now


def _concerns(problem_id: ProblemId, task: Task) -> bool:
    """A file that cannot be parsed gives no key."""
    file, key = problem_id
    return key == task.key or (not key and file == task.origin.file)
