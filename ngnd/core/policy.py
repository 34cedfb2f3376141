"""The run policies. Each returns a decision; none reads the clock or changes anything."""

from __future__ import annotations

import zlib
from typing import Literal, NamedTuple

from ngnd.core.task import Breaker, Retry, Task
from ngnd.core.timing import Calendar, Instant, Millis

CLOCK_CORRECTION_MS = 3 * 3_600_000  # a step back by more than this is a correction
MAX_CATCH_UP = 100
MAX_WAITING = 200  # fires of one task
MIN_GRACE_MS = 500  # no start is exactly on time
NEVER = 1 << 62


def jitter_of(task: Task, host: str) -> Millis:
    if not task.jitter:
        return 0
    # Multiplied, since a checksum alone keeps keys such as job-1 and job-2 in step.
    spread = zlib.crc32(f"{host}\0{task.key}".encode()) * 0x9E3779B1 % (1 << 32)
    return spread * task.jitter >> 32


class Backlog(NamedTuple):
    missed: int  # how many fires, from the first due, get one skipped row
    late: tuple[Instant, ...]  # the fires after those, which still run
    latest: Instant


def backlog(task: Task, calendar: Calendar, cursor: Instant, now: Instant) -> Backlog:
    """What to do about the fires in (cursor, now]. There is at least one."""
    due, latest = calendar.count(cursor, now), calendar.last_until(now)
    if task.catch_up == "all":
        wanted = min(due, MAX_CATCH_UP)
    else:
        wanted = task.catch_up == "last" or within_grace(task, latest, now)
    late = [latest] if wanted else []
    while len(late) < wanted:
        late.append(calendar.last_until(late[-1] - 1))
    return Backlog(due - len(late), tuple(reversed(late)), latest)


def within_grace(task: Task, due: Instant, now: Instant) -> bool:
    return now - due <= max(task.grace, MIN_GRACE_MS)


def on_overlap(mode: str, going: int, waiting: int) -> Literal["run", "wait", "replace", "skip"]:
    """What becomes of a fire while earlier ones are `going`, or `waiting` for those to end."""
    if mode == "allow" or not (going or waiting):
        return "run"
    if mode == "replace":
        return "replace"
    return "wait" if mode == "queue" and not waiting else "skip"


def breaker_is_open(breaker: Breaker | None, failures: int, held_back: int) -> bool:
    """After enough failures in a row, one fire is held back; then two, four and so on."""
    if breaker is None or failures < breaker.after:
        return False
    return held_back < min(1 << min(failures - breaker.after, 32), breaker.max_skip)


def retry_delay(policy: Retry, attempt: int) -> Millis:
    return min(1000 << min(attempt, 5), 30_000) if policy.delay is None else policy.delay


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
    return None if next_fire is None else next_fire - min(5000, max(0, next_fire - fire) // 10)
