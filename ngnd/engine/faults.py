"""Keeps each task's faults up to date, and tells the listeners when one takes effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from ngnd.core import drops, words
from ngnd.core.faults import BEHIND, FAILING, INCOMPLETE, OVERDUE, REJECTED, STALE, Fault, behind_at
from ngnd.core.fleet import CLAIM_ALLOWANCE_MS
from ngnd.core.health import TaskFacts, active_faults
from ngnd.core.run import Run
from ngnd.core.timers import Timer
from ngnd.core.timing import Instant, Millis
from ngnd.engine.state import EngineContext, ScheduledTask

# Until the coordinator has a skipped fire, it may turn out to have run on another host. Several
# fires in one row are sent only once no host can still be claiming them.
FLEET_SHARING_DELAY_MS = CLAIM_ALLOWANCE_MS + 5000

_ACK_ADVICE = (
    "; a later fire had nothing to do, which is no success: if no work was lost, use `ngn ack`"
)


class FaultTracker:
    """The only writer of `TaskState.faults`. core/health.py makes a task's state of them.

    A failure needs no entry, since `TaskState.failures` counts it. It gets one when it is
    acknowledged.
    """

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._started = False
        self.find_task: Callable[[str], ScheduledTask | None] = lambda key: None
        self._rejections: Mapping[str, str] = {}
        self._timers: dict[tuple[str, str], Timer] = {}  # by task key and kind

    # Any kind of fault

    def put(self, scheduled: ScheduledTask, fault: Fault) -> None:
        """Give a task a fault, in place of any that it has of that kind."""
        replaced = find_fault(scheduled, fault.kind)
        self._store(scheduled, fault.kind, fault)
        if replaced and fault.at > self._context.now():
            self._announce_cleared(scheduled, replaced)
        self._announce_when_due(scheduled, fault.kind)

    def clear(self, scheduled: ScheduledTask, kind: str) -> None:
        if fault := find_fault(scheduled, kind):
            self._store(scheduled, kind, None)
            if timer := self._timers.pop((scheduled.task.key, kind), None):
                timer.cancel()
            self._announce_cleared(scheduled, fault)

    def acknowledge(self, scheduled: ScheduledTask, reason: str) -> list[Fault]:
        """Have the task's present faults count no more. Returns them."""
        task, state, now = scheduled.task, scheduled.task_state, self._context.now()
        facts = TaskFacts(task.key, task.enabled, state.failures, faults=state.faults)
        return self._acknowledge(scheduled, active_faults(facts, now), now, reason)

    def apply_acknowledgement(
        self, scheduled: ScheduledTask, kind: str, at: Instant, reason: str
    ) -> None:
        """Acknowledge one fault, as was done on another host."""
        fault = find_fault(scheduled, kind) or Fault(kind, since=0, at=0)  # `failing` has no entry
        self._acknowledge(scheduled, [fault], at if kind == STALE else max(at, fault.at), reason)

    def _acknowledge(
        self, scheduled: ScheduledTask, faults: Iterable[Fault], at: Instant, reason: str
    ) -> list[Fault]:
        acknowledged = [fault._replace(acked_at=at, ack_reason=reason) for fault in faults]
        for fault in acknowledged:
            if fault.kind == STALE:  # or a task that never runs again would stay quiet for good
                self._store(scheduled, STALE, _moved(fault, at))
                self._announce_when_due(scheduled, STALE)
            else:
                self._store(scheduled, fault.kind, fault)
        if acknowledged:
            task = scheduled.task
            self._context.publish(lambda listener: listener.acknowledged(task, acknowledged))
        return acknowledged

    def _store(self, scheduled: ScheduledTask, kind: str, fault: Fault | None) -> None:
        state = scheduled.task_state
        others = tuple(other for other in state.faults if other.kind != kind)
        state.faults = (*others, fault) if fault else others
        self._context.save_task_state(scheduled)

    def _announce_when_due(self, scheduled: ScheduledTask, kind: str) -> None:
        task, fault = scheduled.task, find_fault(scheduled, kind)
        is_scheduled = self._started and scheduled.defined and task.enabled
        if fault is None or fault.is_acknowledged or not is_scheduled:
            return
        timer = self._timers.get((task.key, kind))
        # Each success puts `stale` off. The earlier timer is kept, and then sets a later one.
        if timer and timer.at <= fault.at and fault.at > self._context.now():
            return
        if timer:
            self._timers.pop((task.key, kind)).cancel()
        if fault.at > self._context.now():
            on_timer = partial(self._on_timer, scheduled, kind)
            self._timers[task.key, kind] = self._context.timers.add(fault.at, on_timer)
        else:
            self._context.publish(lambda listener: listener.fault_raised(task, fault))

    def _on_timer(self, scheduled: ScheduledTask, kind: str) -> None:
        del self._timers[scheduled.task.key, kind]
        self._announce_when_due(scheduled, kind)

    def _announce_cleared(self, scheduled: ScheduledTask, fault: Fault) -> None:
        if fault.kind != FAILING and fault.at <= self._context.now():
            self._context.publish(lambda listener: listener.fault_cleared(scheduled.task, fault))

    def _announce_all(self, scheduled: ScheduledTask) -> None:
        for fault in scheduled.task_state.faults:
            self._announce_when_due(scheduled, fault.kind)

    # The scheduler and its clock

    def start(self, tasks: Iterable[ScheduledTask]) -> None:
        """Announce the faults that the last scheduler left."""
        self._started = True
        for scheduled in tasks:
            if scheduled.task_state.faults:
                self.fire_closed(scheduled)
                self._follow_clock(scheduled, 0)
                self._announce_all(scheduled)

    def clock_stepped(self, tasks: Iterable[ScheduledTask], step: Millis) -> None:
        for scheduled in tasks:
            self._follow_clock(scheduled, step)

    def _follow_clock(self, scheduled: ScheduledTask, step: Millis) -> None:
        """Setting the clock hides no fault, and does not count toward `stale`."""
        now = self._context.now()
        for fault in scheduled.task_state.faults:
            was_in_force = fault.at <= now - step
            if fault.kind == STALE:
                corrected = _moved(fault, min(fault.since + step, now))._replace(acked_at=None)
            elif was_in_force:
                corrected = fault._replace(since=min(fault.since, now), at=min(fault.at, now))
            else:
                corrected = _moved(fault, min(fault.since, now))
            if corrected.at != fault.at:
                self._store(scheduled, fault.kind, corrected)
                if not was_in_force:
                    self._announce_when_due(scheduled, fault.kind)

    # Definitions

    def task_defined(self, scheduled: ScheduledTask, *, was_enabled: bool) -> None:
        if not was_enabled:
            self._announce_all(scheduled)
        self._update_rejected(scheduled)
        task, state = scheduled.task, scheduled.task_state
        is_watched = task.enabled and (not task.each_host or self._context.may_run_here(task))
        period = task.notify.stale if task.notify and is_watched else None
        fault = find_fault(scheduled, STALE)
        if not period:
            self.clear(scheduled, STALE)
        elif fault is None:
            # With no stored count, as after an upgrade, the time before this start counts too.
            is_carried_over = not self._started and state.timing
            since = state.last_success_at if is_carried_over else None
            self.put(scheduled, _stale_fault(since or self._context.now(), period))
        elif fault.at - fault.since != period:
            self.put(scheduled, _stale_fault(fault.since, period))

    def task_removed(self, scheduled: ScheduledTask) -> None:
        self.clear(scheduled, STALE)
        self.clear(scheduled, REJECTED)

    def set_rejections(
        self, rejections: Mapping[str, str], tasks: Mapping[str, ScheduledTask]
    ) -> None:
        """`rejections` has the tasks that are at their last good version, each with the reason."""
        if rejections is self._rejections:  # a later batch of the same change
            return
        affected = self._rejections.keys() | rejections.keys()
        self._rejections = rejections
        for key in affected:
            if (scheduled := tasks.get(key)) and scheduled.defined:
                self._update_rejected(scheduled)

    def _update_rejected(self, scheduled: ScheduledTask) -> None:
        detail, fault = self._rejections.get(scheduled.task.key), find_fault(scheduled, REJECTED)
        if detail is None:
            self.clear(scheduled, REJECTED)
        elif fault is None or fault.detail != detail:
            now = self._context.now()
            self.put(scheduled, Fault(REJECTED, now, now, detail))

    # Fires

    def fire_ended(self, scheduled: ScheduledTask, run: Run, latest_fire: Instant) -> None:
        """Count a fire's outcome. `latest_fire` is the last fire that the run stands for."""
        if run.status == "success":
            self.clear(scheduled, FAILING)
            self._succeeded(scheduled, run.ended_at or self._context.now())
        elif run.status == "failure":
            self.clear(scheduled, FAILING)  # an acknowledgement was for the earlier failures
        elif drops.is_dropped(run):
            self._dropped(scheduled, run, latest_fire)
        elif drops.had_nothing_to_do(run):
            self._suggest_acknowledging(scheduled)

    def _suggest_acknowledging(self, scheduled: ScheduledTask) -> None:
        """A task that usually skips its own fires may wait long for a success to end `behind`."""
        behind = find_fault(scheduled, BEHIND)
        if behind and behind.fires and not behind.detail.endswith(_ACK_ADVICE):
            self._store(scheduled, BEHIND, behind._replace(detail=behind.detail + _ACK_ADVICE))

    def work_checked(self, scheduled: ScheduledTask, run: Run, undone: str | None) -> None:
        """A run has succeeded, and `undone` is what it has left undone, if anything."""
        if undone is None:
            self.clear(scheduled, INCOMPLETE)
            return
        fault, now = find_fault(scheduled, INCOMPLETE), self._context.now()
        since = fault.since if fault and not fault.is_acknowledged else now
        self.put(scheduled, Fault(INCOMPLETE, since, now, f"run {run.id}: {undone}", run.id))

    def remote_fire_ended(
        self, scheduled: ScheduledTask, failures: int, last_success_at: Instant | None
    ) -> None:
        """Call it with another host's counts, before they replace those in the task's state."""
        state = scheduled.task_state
        if (failures, last_success_at) != (state.failures, state.last_success_at):
            self.clear(scheduled, FAILING)
        if last_success_at is not None:
            self._succeeded(scheduled, last_success_at)
            incomplete = find_fault(scheduled, INCOMPLETE)
            if incomplete and incomplete.at < last_success_at:  # it was about an earlier success
                self.clear(scheduled, INCOMPLETE)

    def _succeeded(self, scheduled: ScheduledTask, at: Instant) -> None:
        # An adopted run, or one on another host, may have ended before the dropped fire was due.
        behind = find_fault(scheduled, BEHIND)
        if behind and behind.fires and not self._is_before(at, behind.latest_fire):
            self.clear(scheduled, BEHIND)
        if (stale := find_fault(scheduled, STALE)) and at > stale.since:
            since = min(at, self._context.now())
            self.put(scheduled, _stale_fault(since, stale.at - stale.since))

    def _is_before(self, at: Instant, fire: Instant) -> bool:
        """A fire in the future was dropped under a wrong clock, and nothing counts as before it."""
        return at < fire <= self._context.now()

    def _dropped(self, scheduled: ScheduledTask, run: Run, latest_fire: Instant) -> None:
        context, task = self._context, scheduled.task
        now = since = context.now()
        blocker = run.request.blocked_by
        is_outage = (blocker.skip_reason if blocker else run.skip_reason) in drops.OUTAGE_REASONS
        if is_outage:  # its row may be written long after the fires
            last_success = scheduled.task_state.last_success_at or 0
            if latest_fire <= last_success <= now:
                return
            since = min(max(run.due_at, last_success), now)
        # It is behind no sooner than the task that it lacks.
        timed_by = blocker.task if blocker and blocker.skip_reason else None
        at = behind_at(since, latest_fire, self.fire_after(scheduled, latest_fire, timed_by), now)
        if context.shared_state_of(task, run.trigger):
            at = max(at, now + FLEET_SHARING_DELAY_MS + task.jitter)
        elif is_outage and context.coordinator_of(task, run.trigger):
            at = max(at, now + CLAIM_ALLOWANCE_MS)
        self._add_drop(scheduled, _behind_fault(run, since, at, latest_fire, outage=is_outage))

    def fire_after(
        self, scheduled: ScheduledTask, fire: Instant, timed_by: str | None
    ) -> Instant | None:
        """When a task gets its next chance, by its own trigger or by that of `timed_by`."""
        upstream = self.find_task(timed_by) if timed_by else None
        task = (upstream or scheduled).task
        if task.timing.file_watch:  # the file goes back to waiting, and is soon offered again
            return fire
        if calendar := task.calendar:
            # A follower's fire can be 1 ms before its upstream's: see Ticker.new_unscheduled_run.
            return calendar.first_after(fire + 1 if timed_by else fire)
        gap = task.timing.gap_after_run_ms
        return None if gap is None else fire + gap

    def _add_drop(self, scheduled: ScheduledTask, fault: Fault) -> None:
        earlier = find_fault(scheduled, BEHIND)
        if earlier and not earlier.is_acknowledged:
            fault = fault._replace(
                since=min(earlier.since, fault.since),
                at=min(earlier.at, fault.at),
                fires=earlier.fires + fault.fires,
                latest_fire=max(earlier.latest_fire, fault.latest_fire),
            )
        self.put(scheduled, fault)

    def run_overdue(self, scheduled: ScheduledTask, run: Run) -> None:
        """The task's next fire has come, and this run is still going or has yet to start."""
        fault = find_fault(scheduled, OVERDUE)
        if fault is None or run.id > (fault.run_id or 0):
            now = self._context.now()
            since = fault.since if fault and not fault.is_acknowledged else now
            self.put(scheduled, Fault(OVERDUE, since, now, run_id=run.id))

    def fire_closed(self, scheduled: ScheduledTask) -> None:
        """`overdue` covers the open runs up to the one that it names, and ends with the last."""
        if fault := find_fault(scheduled, OVERDUE):
            newest_id = fault.run_id or 0
            if all(attempt.run.id > newest_id for attempt in scheduled.fires):
                self.clear(scheduled, OVERDUE)


def find_fault(scheduled: ScheduledTask, kind: str) -> Fault | None:
    for fault in scheduled.task_state.faults:
        if fault.kind == kind:
            return fault
    return None


def _moved(fault: Fault, since: Instant) -> Fault:
    """The same fault with its cause beginning at another time."""
    return fault._replace(since=since, at=since + fault.at - fault.since)


def _stale_fault(since: Instant, period: Millis) -> Fault:
    return Fault(STALE, since, since + period)


def _behind_fault(
    run: Run, since: Instant, at: Instant, latest_fire: Instant, *, outage: bool = False
) -> Fault:
    detail = words.skip_explanation(run.skip_reason, run.detail)
    upstream = run.request.blocked_by and run.request.blocked_by.task
    return Fault(BEHIND, since, at, detail, run.id, run.fires, latest_fire, upstream, outage)
