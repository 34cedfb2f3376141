"""Which skipped fires are dropped, which means that nobody asked for them to be skipped."""

from __future__ import annotations

from ngnd.core.run import (
    CANCELLED,
    EXCEPTED,
    MISSED,
    NOT_STARTED,
    PAUSED,
    STILL_RUNNING,
    UNCLAIMED,
    Run,
)

NOTHING_TO_DO = frozenset({"condition not met", "should_skip returned true"})
# Any other reason counts as dropped, so that a new one cannot hide lost work.
ASKED_FOR = NOTHING_TO_DO | {PAUSED, CANCELLED, EXCEPTED}
OUTAGE_REASONS = frozenset({MISSED, UNCLAIMED})

# The details of the fires that are called off without anybody asking for it.
SCHEDULER_STOPPING = "the scheduler is stopping"
REPLACED_BY_RUN = "replaced by run"

KILLED_BY_HAND = "killed"  # how the detail begins if somebody did ask
# The details of the fires that are called off here because they are another host's to run.
TAKEN_BY_OTHER_HOST = "another scheduler took this fire"
LEFT_TO_OTHER_HOSTS = "it is left to other hosts"


def went_to_other_host(run: Run) -> bool:
    """Whether a fire that has closed here has its outcome on another host.

    It has a skipped row here only if it had been waiting with a pending one.
    """
    if run.skip_reason == CANCELLED:
        return run.detail in (TAKEN_BY_OTHER_HOST, LEFT_TO_OTHER_HOSTS)
    return not run.over


def had_nothing_to_do(run: Run) -> bool:
    """Whether a run was skipped by its task's own code, or by that of a task that it follows."""
    blocker = run.request.blocked_by
    return (blocker.skip_reason if blocker else run.skip_reason) in NOTHING_TO_DO


def is_dropped(run: Run) -> bool:
    """Whether a run was skipped unasked."""
    if run.status != "skipped" or run.started_at is not None:  # a job may skip its own fire
        return False
    if (blocker := run.request.blocked_by) and run.skip_reason != PAUSED:
        return not blocker.asked_for
    if run.skip_reason == CANCELLED:
        return (run.detail or "").startswith((SCHEDULER_STOPPING, REPLACED_BY_RUN))
    overlapped = run.skip_reason in (STILL_RUNNING, NOT_STARTED)
    if overlapped and run.trigger in ("manual", "once", "rerun"):
        return False  # a run is under way, as was wanted, and no due time has gone by
    return run.skip_reason not in ASKED_FOR
