"""The alerts of a task that has not succeeded: the first, its reminders, and the recovery."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from ngnd.core import words
from ngnd.core.task import Notify, Task
from ngnd.core.timers import Timer, TimerQueue
from ngnd.notify.alert import Alert, AlertFactory, SendAlert, listing
from ngnd.notify.chains import ChainIndex
from ngnd.notify.notes import AlertNotes, Incident
from ngnd.notify.outbox import AlertOutbox

# What one cause does to several tasks arrives as several events. Their alerts wait until none has
# come for the first of these times, but no longer than the second.
_GATHER_PAUSE_MS = 2000
_MAX_GATHER_MS = 20_000


class Incidents:
    """Keeps at most one `Incident` for each task, and sends one alert for each cause.

    A follower is left to its upstream's alert on the channels that they share, and the tasks that
    lost fires to an outage share an alert. `tasks` has those that are defined and have `notify`.
    `told_of_outage` gives the channels that know of an outage that is still going on.
    """

    def __init__(
        self,
        outbox: AlertOutbox,
        alerts: AlertFactory,
        send: SendAlert,
        tasks: Mapping[str, Task],
        chains: ChainIndex,
        told_of_outage: Callable[[], Collection[str]],
    ) -> None:
        self._now = outbox.now
        self._notes = AlertNotes(outbox)
        self._alerts = alerts
        self._send = send
        self._tasks = tasks
        self._chains = chains
        self._told_of_outage = told_of_outage
        self._timers = TimerQueue()
        self._reminder_timers: dict[str, Timer] = {}
        self._gather_timer: Timer | None = None
        self._gather_deadline = 0
        self._unreported: set[str] = set()
        self._held_by_outage: set[str] = set()
        self._due: set[str] = set()
        self._in_shared_alert: dict[str, Sequence[str]] = {}  # by task: the channels that had it

    def get(self, key: str) -> Incident | None:
        return self._notes.incident(key)

    def live(self, key: str) -> Incident | None:
        """The task's incident, unless it has been acknowledged."""
        incident = self.get(key)
        return incident if incident and not incident.silenced else None

    def save(self, key: str, incident: Incident | None) -> None:
        """Store or end a task's incident, and plan its next alert."""
        self._notes.set_incident(key, incident)
        if timer := self._reminder_timers.pop(key, None):
            timer.cancel()
        self._in_shared_alert.pop(key, None)
        was_unreported = key in self._unreported
        self._unreported.discard(key)
        if incident is None or incident.reported_at is not None:
            self._held_by_outage.discard(key)
        task = self._tasks.get(key)
        if not (incident and task and task.notify and task.enabled):
            return
        if incident.shared:
            self._in_shared_alert[key] = incident.sent_to
        if incident.silenced:
            return
        if incident.reported_at is None:
            self._unreported.add(key)
            if not was_unreported:
                self._gather()
        elif task.notify.repeat:
            due_at = incident.reported_at + task.notify.repeat
            self._reminder_timers[key] = self._timers.add(due_at, partial(self._due.add, key))

    def open(self, key: str, incident: Incident) -> None:
        """Begin an incident in place of any other. Its alert waits for others of the same cause."""
        earlier = self.get(key)
        self.save(key, incident._replace(sent_to=earlier.sent_to if earlier else ()))

    def report_now(self, key: str, notify: Notify, incident: Incident, output: str = "") -> None:
        """Begin an incident that has a cause of its own."""
        self._send(notify.to, self._own_alert(key, incident, output))
        if key in self._tasks:
            self.save(key, incident._replace(reported_at=self._now(), sent_to=notify.to))

    def silence(self, key: str) -> None:
        """Send no more reminders. The recovery is still owed."""
        if incident := self.get(key):
            self.save(key, incident._replace(silenced=True))

    def close(self, key: str, notify: Notify) -> list[str]:
        """The task has succeeded. Returns the channels that are owed an alert of its recovery."""
        incident = self.get(key)
        self.save(key, None)
        if not (incident and notify.recovery):
            return []
        channels = [name for name in notify.to if name in incident.sent_to]
        if not incident.shared:
            return channels
        for name in channels:
            if not any(name in others for others in self._in_shared_alert.values()):
                summary = "the tasks that lost fires to an outage have recovered"
                self._send([name], self._alerts.create("recovery", summary))
        return []

    def outage_ended(self, delay_ms: int) -> None:
        """After a delay, send the alerts that have waited for this."""
        self._timers.add(self._now() + delay_ms, lambda: self._due.update(self._held_by_outage))

    def _gather(self) -> None:
        """Send the alerts of all new incidents soon."""
        now = self._now()
        if self._gather_timer and self._gather_timer.action:
            self._gather_timer.cancel()
        else:
            self._gather_deadline = now + _MAX_GATHER_MS
        due_at = min(now + _GATHER_PAUSE_MS, self._gather_deadline)
        self._gather_timer = self._timers.add(due_at, lambda: self._due.update(self._unreported))

    def check(self) -> int | None:
        """Send the first alerts and the reminders that are due. Returns when to check again."""
        self._timers.run(self._now())
        if due := sorted(self._due):
            self._due.clear()
            self._report(due)
        timer = self._timers.first()
        return timer.at if timer else None

    def _report(self, keys: Sequence[str]) -> None:
        now, told_of_outage = self._now(), set(self._told_of_outage())
        lost_to_outage: dict[str, dict[str, Incident]] = {}  # by channel, and then by task
        reported: dict[str, Incident] = {}
        for key in keys:
            if not (incident := self.live(key)):
                continue
            channels = self._uncovered_channels(key, incident)
            if incident.outage and channels and told_of_outage.issuperset(channels):
                self._held_by_outage.add(key)  # what it has cost is told when it is over
                continue
            if incident.outage:
                for name in channels:
                    lost_to_outage.setdefault(name, {})[key] = incident
            elif channels:
                self._send(channels, self._own_alert(key, incident))
            sent_to = tuple(dict.fromkeys([*incident.sent_to, *channels]))
            reported[key] = incident._replace(reported_at=now, sent_to=sent_to)
        for name, incidents in lost_to_outage.items():
            if len(incidents) == 1:
                [(key, incident)] = incidents.items()
                self._send([name], self._own_alert(key, incident))
                continue
            self._send([name], self._outage_alert(incidents))
            for key in incidents:
                reported[key] = reported[key]._replace(shared=True)
        for key, incident in reported.items():
            self.save(key, incident)

    def _uncovered_channels(self, key: str, incident: Incident) -> list[str]:
        """The task's channels, less those on which an upstream's alert names it."""
        channels = list(self._channels(key))
        for upstream in self._chains.before(key) if incident.upstream else ():
            cause = self.live(upstream)
            if (cause and cause.event != "stale") or self._is_reported_elsewhere(upstream):
                channels = [name for name in channels if name not in self._channels(upstream)]
            if not channels:
                break
        return channels

    def _is_reported_elsewhere(self, key: str) -> bool:
        return self._notes.task_state(key).failure_reported == "elsewhere"

    def _channels(self, key: str) -> Sequence[str]:
        task = self._tasks.get(key)
        return task.notify.to if task and task.notify else ()

    def _own_alert(self, key: str, incident: Incident, output: str = "") -> Alert:
        summary, lines = incident.summary, [incident.details]
        if incident.event != "stale":
            lines += self._followers_line([key])
        if incident.reported_at is not None:
            summary = f"reminder: {summary}"
            lines.append(f"To end these reminders: {self._alerts.command_line('ack', key)}")
        return self._alerts.create(
            incident.event,
            summary,
            "\n".join(lines),
            task=key,
            run_id=incident.run_id,
            output=output,
        )

    def _outage_alert(self, incidents: Mapping[str, Incident]) -> Alert:
        summary = f"{words.count(len(incidents), 'task')} are behind after an outage"
        lines = listing([f"{key}: {incident.details}" for key, incident in incidents.items()])
        lines += self._followers_line(incidents)
        if all(incident.reported_at is not None for incident in incidents.values()):
            summary = f"reminder: {summary}"
            lines.append(f"To end these reminders: {self._alerts.command_line('ack', 'TASK')}")
        return self._alerts.create("behind", summary, "\n".join(lines))

    def _followers_line(self, keys: Collection[str]) -> list[str]:
        followers = dict.fromkeys(
            follower for key in keys for follower in self._chains.after(key) if follower not in keys
        )
        names = ", ".join(listing(list(followers)))
        return [f"Followers that are held up: {names}"] if followers else []
