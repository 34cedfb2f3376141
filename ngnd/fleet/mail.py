"""Outcomes, skipped fires and pauses on their way to the database."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ngnd.core.run import PAUSED, Pause, Run
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.fleet import passes
from ngnd.fleet import statements as sql
from ngnd.fleet.links import Row
from ngnd.fleet.outbox import Kind, Outbox
from ngnd.fleet.passes import Pass

MAX_MESSAGES = 2000  # of one kind in one exchange
MAX_STRETCHES = 20
MAX_DETAIL = 1000  # characters


@dataclass(slots=True)
class Parcel:
    numbers: dict[Kind, list[int]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    writes: list[str] = field(default_factory=list)
    reads: dict[str, str] = field(default_factory=dict)
    stretches: list[Pass] = field(default_factory=list)
    ends_left: bool = False


class Mail:
    def __init__(self, state: str | None, settle: Millis) -> None:
        self._outbox = Outbox(state and os.path.join(state, "fleet.outbox"))
        self._waiting = self._outbox.waiting
        self._waiting["pass"] = {n: Pass(*each) for n, each in self._waiting["pass"].items()}
        self._settle = settle
        self._latest: dict[str, int] = {}  # by key: the number of its latest pass
        self._paused: dict[str, tuple[int, Instant]] = {}  # the shared row's id, and its last fire

    def __bool__(self) -> bool:
        return len(self._outbox) > 0

    def ended(self, run: Run) -> None:
        end = {
            "key": run.task,
            "at": run.scheduled_for,
            "run_id": run.retry_of or run.id,
            "status": run.status,
            "reason": run.reason,
            "detail": _short(run.detail),
            "skip_reason": _short(run.skip_reason),
            "attempt": run.attempt,
            "started_at": run.started_at,
            "ended_at": run.ended_at,
            "exit_code": run.exit_code,
            "signal": run.signal,
        }
        self._outbox.add("end", {name: value for name, value in end.items() if value is not None})

    def ending(self) -> Iterator[int]:
        return (end["run_id"] for end in self._waiting["end"].values())

    def paused(self, key: str, pause: Pause | None, now: Instant) -> None:
        facts = pause and {"since": pause.since, "until": pause.until, "reason": pause.reason}
        self._outbox.add("pause", {"key": key, "at": now, **(facts or {})})

    def pausing(self) -> set[str]:
        return {message["key"] for message in self._waiting["pause"].values()}

    def passed(self, task: Task, run: Run, *, merge: bool) -> None:
        """With `merge`, as in an outage, a fire may join the stretch before it."""
        at, timing = run.scheduled_for, task.timing
        why = run.trigger, _short(run.skip_reason), _short(run.detail)
        new = Pass(
            task.key, at, at, 1, *why, timing.label, task.timezone, self._settle + task.jitter
        )
        if run.fires > 1 and timing.calendar:
            last = passes.last_of(timing.calendar, at, run.fires, run.ended_at or at)
            # The row that paused fires share comes again each time that it grows.
            row, told = self._paused.get(task.key, (0, 0))
            parts = new._replace(last=last).between(told + 1 if row == run.id else at, last)
            if not parts:
                return
            new = parts[0]
        if run.skip_reason == PAUSED:
            self._paused[task.key] = run.id, new.last
        number = self._latest.get(task.key, -1)
        earlier = self._waiting["pass"].get(number) if merge else None
        if earlier and (both := passes.merged(earlier, new)):
            self._outbox.remove("pass", [number])
            new = both
        self._latest[task.key] = self._outbox.add("pass", new)

    def pack(self, now: Instant, *, hurried: bool) -> Parcel:
        """When `hurried`, what no bid depends on is left for later."""
        parcel = Parcel()
        if pauses := self._one_a_key("pause", parcel):
            parcel.values["pauses"] = pauses
            parcel.writes.append(sql.SET_PAUSES)
        if ends := self._one_a_key("end", parcel):
            parcel.values["ends"] = ends
            parcel.writes += sql.RELEASE
        parcel.ends_left = len(ends) < len(self._waiting["end"])
        if not hurried:
            self._pack_passes(parcel, now)
        return parcel

    def _one_a_key(self, kind: Kind, parcel: Parcel) -> list[Row]:
        chosen: dict[str, int] = {}
        for number, message in self._waiting[kind].items():
            chosen.setdefault(message["key"], number)
            if len(chosen) == MAX_MESSAGES:
                break
        parcel.numbers[kind] = list(chosen.values())
        return [self._waiting[kind][number] for number in chosen.values()]

    def _pack_passes(self, parcel: Parcel, now: Instant) -> None:
        rows: list[Row] = []
        numbers = parcel.numbers["pass"] = []
        reach: dict[str, Instant] = {}  # those of one exchange must not overlap
        for number, each in self._waiting["pass"].items():
            # One that ends in the future was written before the clock was set back.
            unsettled = each.fires > 1 and each.last <= now < each.last + each.settle
            if unsettled or each.first <= reach.get(each.key, -1):
                continue
            reach[each.key] = each.last
            numbers.append(number)
            rows.append({**each._asdict(), "nth": len(parcel.stretches)})
            parcel.stretches += [each] * (each.fires > 1)
            if len(rows) == MAX_MESSAGES or len(parcel.stretches) == MAX_STRETCHES:
                break
        if rows:
            parcel.values |= {"passes": rows, "page": passes.PAGE}
            parcel.writes += sql.PASS
            parcel.reads["coverage"] = sql.COVERAGE

    def delivered(self, parcel: Parcel, coverage: Iterable[Row], now: Instant) -> bool:
        """Returns whether to pack another at once."""
        for row in coverage:
            for part in passes.remainder(parcel.stretches[row["nth"]], row, now):
                self._outbox.add("pass", part)
        for kind, numbers in parcel.numbers.items():
            self._outbox.remove(kind, numbers)
        return bool(self) and (any(parcel.numbers.values()) or "pass" not in parcel.numbers)

    def close(self) -> None:
        self._outbox.close()


def _short(text: str | None) -> str | None:
    return text and text[:MAX_DETAIL]
