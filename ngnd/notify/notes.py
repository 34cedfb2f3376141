"""What has been alerted on, so that each thing is reported once, even across restarts.

The keys and values written here are a stored format. Add to the end of a list; never reorder it.
Times are by the outbox's clock, unless a comment says otherwise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ngnd.notify.outbox import AlertOutbox

Component = Literal["history", "coordinator"]  # also the key of the note on its outage
ProblemId = tuple[str, str]  # a problem's file, and its task's key or ""

_TASK_PREFIX = "task "
_INCIDENT_PREFIX = "incident "
_FAULT_PREFIX = "fault "
_PROBLEMS_KEY = "problems"


class TaskAlertState(NamedTuple):
    """What has been reported about one task since its last success."""

    failure_reported: Literal["", "here", "elsewhere"] = ""  # `elsewhere` is another host
    stale_reported: bool = False
    last_overrun_id: int = 0  # the latest run in a series of overruns; 0 outside a series
    successes_known_until: int = 0  # by the wall clock
    failures: int = 0  # fires that have failed in a row


class Incident(NamedTuple):
    """A task's fault that people are told of, from its first alert until the task succeeds."""

    event: Literal["failure", "behind", "stale"]
    summary: str
    details: str = ""
    run_id: int | None = None
    upstream: str | None = None  # the task whose fault has caused it
    outage: bool = False  # whether an outage has caused it
    reported_at: int | None = None  # of its latest alert; None until the first
    sent_to: tuple[str, ...] = ()  # the channels that are owed its recovery
    shared: bool = False  # it was reported together with other tasks'
    silenced: bool = False  # acknowledged, or over without a success


class ReportedFault(NamedTuple):
    """A fault that outlasts a success, and that people have been told of."""

    since: int  # the fault's own, which tells it from a later one
    at: int  # of its latest alert


class AlertNotes:
    """Reads and writes the outbox's notes as typed values."""

    def __init__(self, outbox: AlertOutbox) -> None:
        self._outbox = outbox

    def has_scheduler_faults(self) -> bool:
        """Whether a rejected definition or an outage may still need a reminder or a recovery."""
        return any(map(self._outbox.get_note, (_PROBLEMS_KEY, "history", "coordinator")))

    def task_state(self, key: str) -> TaskAlertState:
        stored = self._outbox.get_note(_TASK_PREFIX + key)
        if stored is None:
            return TaskAlertState()
        return TaskAlertState(
            failure_reported=stored[1],
            stale_reported=stored[2],
            last_overrun_id=stored[3],
            successes_known_until=stored[4],
            failures=stored[5] if len(stored) > 5 else 0,
        )

    def set_task_state(self, key: str, state: TaskAlertState) -> None:
        stored = [
            None,  # release 0.1.0 counted toward `stale` from a time that it kept here
            state.failure_reported,
            state.stale_reported,
            state.last_overrun_id,
            state.successes_known_until,
            state.failures,
        ]
        self._outbox.set_note(_TASK_PREFIX + key, None if state == TaskAlertState() else stored)

    def keys_with_incidents(self) -> set[str]:
        names = (name for name in self._outbox.note_keys() if name.startswith(_INCIDENT_PREFIX))
        return {name.removeprefix(_INCIDENT_PREFIX) for name in names}

    def incident(self, key: str) -> Incident | None:
        stored = self._outbox.get_note(_INCIDENT_PREFIX + key)
        if stored is None:
            return None
        return Incident(
            event=stored["event"],
            summary=stored["summary"],
            details=stored["details"],
            run_id=stored["run_id"],
            upstream=stored["upstream"],
            outage=stored["outage"],
            reported_at=stored["reported_at"],
            sent_to=tuple(stored["sent_to"]),
            shared=stored["shared"],
            silenced=stored["silenced"],
        )

    def set_incident(self, key: str, incident: Incident | None) -> None:
        stored = incident and {
            "event": incident.event,
            "summary": incident.summary,
            "details": incident.details,
            "run_id": incident.run_id,
            "upstream": incident.upstream,
            "outage": incident.outage,
            "reported_at": incident.reported_at,
            "sent_to": list(incident.sent_to),
            "shared": incident.shared,
            "silenced": incident.silenced,
        }
        self._outbox.set_note(_INCIDENT_PREFIX + key, stored)

    def reported_fault(self, key: str, kind: str) -> ReportedFault | None:
        stored = self._outbox.get_note(f"{_FAULT_PREFIX}{kind} {key}")
        return ReportedFault(stored[0], stored[1]) if stored else None

    def set_reported_fault(self, key: str, kind: str, fault: ReportedFault | None) -> None:
        stored = [fault.since, fault.at] if fault else None
        self._outbox.set_note(f"{_FAULT_PREFIX}{kind} {key}", stored)

    def reported_problems(self) -> dict[ProblemId, int | None]:
        """Each with the time of its latest alert, or None if it has been acknowledged."""
        return {
            (stored[0], stored[1]): stored[2] if len(stored) > 2 else self._outbox.now()
            for stored in self._outbox.get_note(_PROBLEMS_KEY) or ()
        }

    def set_reported_problems(self, problems: Mapping[ProblemId, int | None]) -> None:
        stored = [[file, key, problems[file, key]] for file, key in sorted(problems)]
        self._outbox.set_note(_PROBLEMS_KEY, stored or None)

    def outage_reported_at(self, component: Component) -> int | None:
        stored = self._outbox.get_note(component)
        if stored is True:  # release 0.1.0 kept no time
            stored = [self._outbox.now()]
            self._outbox.set_note(component, stored)
        return stored[0] if stored else None

    def set_outage_reported_at(self, component: Component, at: int | None) -> None:
        self._outbox.set_note(component, None if at is None else [at])
