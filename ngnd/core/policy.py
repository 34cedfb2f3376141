"""The run policies. Each returns a decision; none reads the clock or changes anything."""

from __future__ import annotations

import zlib
from typing import Literal, NamedTuple

from ngnd.core.task import Breaker, Retry, Task
from ngnd.core.timing import Calendar, Instant, Millis

CLOCK_CORRECTION_MS = 3 * 3_600_000  # a step back by more than this is a correction
MAX_CATCH_UP_FIRES = 100
MAX_WAITING_FIRES = 200  # of one task
MIN_GRACE_MS = 500  # no start is exactly on time
NEVER = 1 << 62  # later than any time
FIRST_RETRY_DELAY_MS = 2000
MAX_RETRY_DELAY_MS = 30_000
MAX_WIND_DOWN_MS = 5000
_MAX_DOUBLINGS = 32  # keeps the powers of two small; every limit is reached sooner
_FIBONACCI_HASH_MULTIPLIER = 0x9E3779B1


def jitter_of(task: Task, host: str) -> Millis:
    """The delay of each of a task's fires on one host: fixed, and below its `jitter`."""
    if not task.jitter:
        return 0
    checksum = zlib.crc32(f"{host}\0{task.key}".encode())
    # A checksum alone would give related delays to keys such as job-1 and job-2.
    hashed = checksum * _FIBONACCI_HASH_MULTIPLIER % 2**32
    return task.jitter * hashed // 2**32


def late_start_delay(task: Task, jitter: Millis, room: Millis) -> Millis:
    """The delay of a late fire, so that tasks with jitter stay spread after downtime.

    It is the task's usual `jitter`, scaled down if need be to stay within `room`.
    """
    return jitter * max(0, min(task.jitter, room)) // task.jitter if jitter else 0


class OverdueFires(NamedTuple):
    """What becomes of the fires that came due while the scheduler could not start them."""

    missed: int  # how many fires, from the first due, get one skipped row
    late: tuple[Instant, ...]  # the fires after those, which still run
    latest: Instant
    latest_missed: Instant  # meaningless if none is missed


def overdue_fires(task: Task, calendar: Calendar, cursor: Instant, now: Instant) -> OverdueFires:
    """What to do about the fires in (cursor, now]. There is at least one."""

    def fire_before(instant: Instant) -> Instant:
        fire = calendar.last_until(instant - 1)
        assert fire is not None
        return fire

    due, latest = calendar.count(cursor, now), fire_before(now + 1)
    if task.catch_up == "all":
        wanted = min(due, MAX_CATCH_UP_FIRES)
    elif task.catch_up == "last" or within_grace(task, latest, now):
        wanted = 1
    else:
        wanted = 0
    late = [latest] if wanted else []
    while len(late) < wanted:
        late.append(fire_before(late[-1]))
    missed = due - len(late)
    latest_missed = fire_before(late[-1]) if missed and late else latest
    return OverdueFires(missed, tuple(reversed(late)), latest, latest_missed)


def within_grace(task: Task, due: Instant, now: Instant) -> bool:
    return now - due <= max(task.grace, MIN_GRACE_MS)


def missed_after(task: Task) -> Millis | None:
    """How late the task's latest fire may be before it is missed. None if it always runs."""
    if task.timing.calendar is None or task.catch_up != "none":
        return None
    return max(task.grace, MIN_GRACE_MS)


def longest_stop(task: Task) -> Millis:
    """The longest time from a run's TERM to the end of its last process, `finally` included."""
    if task.final_step is None:
        return task.kill_after
    return task.kill_after + (task.final_step.timeout or 0) + task.kill_after


def on_overlap(mode: str, active: int, queued: int) -> Literal["run", "wait", "replace", "skip"]:
    """What becomes of a fire while earlier ones are `active`, or `queued` behind those."""
    if mode == "allow" or not (active or queued):
        return "run"
    if mode == "replace":
        return "replace"
    return "wait" if mode == "queue" and not queued else "skip"


def breaker_is_open(breaker: Breaker | None, failures: int, breaker_skips: int) -> bool:
    """After enough failures in a row, one fire is skipped; then two, four and so on."""
    if breaker is None or failures < breaker.after:
        return False
    doublings = min(failures - breaker.after, _MAX_DOUBLINGS)
    return breaker_skips < min(1 << doublings, breaker.max_skip)


def retry_delay(policy: Retry, attempt: int) -> Millis:
    """The wait after this attempt has failed. By default it doubles each time, up to a limit."""
    if policy.delay is not None:
        return policy.delay
    doublings = min(max(attempt - 1, 0), _MAX_DOUBLINGS)
    return min(FIRST_RETRY_DELAY_MS << doublings, MAX_RETRY_DELAY_MS)


def retry_until(policy: Retry, attempt: int, next_fire: Instant | None) -> Instant | None:
    """An attempt that fails before this is tried again; None if tries are spent."""
    if attempt >= policy.attempts:
        return None
    return NEVER if next_fire is None else next_fire - retry_delay(policy, attempt)


def next_retry(
    policy: Retry, attempt: int, now: Instant, next_fire: Instant | None
) -> Instant | None:
    """When to try again, or None if tries are spent or the next fire comes first."""
    until = retry_until(policy, attempt, next_fire)
    return None if until is None or now >= until else now + retry_delay(policy, attempt)


def slot_end(fire: Instant, next_fire: Instant | None) -> Instant | None:
    """When a cooperative task should wind down, to be done before its next fire."""
    if next_fire is None:
        return None
    tenth_of_period = max(0, next_fire - fire) // 10
    return next_fire - min(tenth_of_period, MAX_WIND_DOWN_MS)
