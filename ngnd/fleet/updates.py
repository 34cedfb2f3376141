"""Outcomes, skipped fires, pauses, acknowledgements and offers on their way to the database."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ngnd.core.faults import Fault
from ngnd.core.run import PAUSED, Pause, Run
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.fleet import offers, skipped_ranges
from ngnd.fleet import statements as sql
from ngnd.fleet.connections import Row
from ngnd.fleet.exchange import MAX_PAYLOAD_CHARS, Exchange
from ngnd.fleet.outbox import (
    FleetOutbox,
    encode_ack,
    encode_drop_cause,
    encode_end,
    encode_pause,
    truncate,
)
from ngnd.fleet.skipped_ranges import SkippedRange

_MAX_UPDATES = 2000  # of one kind in one exchange
_MAX_LONG_RANGES = 20  # ranges of several fires in one exchange; each needs a count of its rows


@dataclass(slots=True)
class UpdateBatch:
    """The updates that one exchange carries."""

    numbers: list[int] = field(default_factory=list)  # in the outbox
    long_ranges: list[SkippedRange] = field(default_factory=list)  # those of several fires
    keys: set[str] = field(default_factory=set)  # the tasks whose faults they may change
    ends_left: bool = False  # some outcomes did not fit
    ranges_deferred: bool = False


class PendingUpdates:
    """Queues updates in the outbox, and chooses those that go in each exchange."""

    def __init__(self, state_dir: str | None, settle_ms: Millis) -> None:
        self._outbox = FleetOutbox(state_dir and os.path.join(state_dir, "fleet.outbox"))
        self._settle_ms = settle_ms
        self._latest_range: dict[str, int] = {}  # by task: its number in the outbox
        # By task: the run that stands for its paused fires, and the last fire queued from it.
        self._paused_runs: dict[str, tuple[int, Instant]] = {}

    def __bool__(self) -> bool:
        return len(self._outbox) > 0

    def add_end(self, run: Run, output: str) -> None:
        self._outbox.add("end", encode_end(run, output))

    def add_ack(self, key: str, fault: Fault) -> None:
        self._outbox.add("ack", encode_ack(key, fault))

    def add_offer(self, run: Run) -> None:
        self._outbox.add("offer", offers.encode_offer(run))

    def withdraw_offer(self, run: Run) -> None:
        self._outbox.add("offer", offers.encode_withdrawal(run))

    def add_pause(self, key: str, pause: Pause | None, now: Instant) -> None:
        self._outbox.add("pause", encode_pause(key, pause, now))

    def add_skipped(self, task: Task, run: Run, *, merge: bool) -> None:
        """With `merge`, as in an outage, the fires may join the task's previous range."""
        first = run.scheduled_for
        skipped = SkippedRange(
            key=task.key,
            first=first,
            last=first,
            fires=1,
            trigger=run.trigger,
            skip_reason=truncate(run.skip_reason),
            detail=truncate(run.detail),
            schedule=task.timing.label,
            timezone=task.timezone,
            settle_ms=self._settle_ms + task.jitter,
            blackout=task.blackout.to_json() if task.blackout else None,
            drop_cause=encode_drop_cause(run),
            one_off_until=max(task.timing.one_off_times, default=None),
        )
        if run.fires > 1 and (calendar := task.calendar):
            last = skipped_ranges.last_fire(calendar, first, run.fires, run.ended_at or first)
            # One run stands for all the fires of a pause, and comes again each time that it grows.
            paused_run_id, queued_until = self._paused_runs.get(task.key, (0, 0))
            if paused_run_id == run.id:
                first = queued_until + 1
            if not (new_part := skipped._replace(last=last).between(first, last)):
                return
            skipped = new_part
        if run.skip_reason == PAUSED:
            self._paused_runs[task.key] = run.id, skipped.last
        number = self._latest_range.get(task.key, -1)
        previous = self._outbox.skipped.get(number) if merge else None
        if previous and (merged := skipped_ranges.merge(previous, skipped)):
            self._outbox.remove([number])
            skipped = merged
        self._latest_range[task.key] = self._outbox.add_skipped(skipped)

    def ended_run_ids(self) -> list[int]:
        return [end["run_id"] for end in self._outbox.ends.values()]

    def unsent_keys(self) -> set[str]:
        """The tasks of which this host knows more than the database."""
        outbox = self._outbox
        keys = {update["key"] for update in (*outbox.ends.values(), *outbox.acks.values())}
        return keys | {skipped.key for skipped in outbox.skipped.values()}

    def pause_keys(self) -> set[str]:
        """The tasks that have an unsent pause or resume."""
        return {pause["key"] for pause in self._outbox.pauses.values()}

    def add_to(self, exchange: Exchange, now: Instant, *, defer_ranges: bool) -> UpdateBatch:
        """No claim depends on skipped ranges, so `defer_ranges` gets waiting claims out sooner."""
        pauses = _oldest_per_task(self._outbox.pauses)
        ends = _oldest_per_task(self._outbox.ends)
        if pauses:
            exchange.values["pauses"] = list(pauses.values())
            exchange.writes.append(sql.SET_PAUSES)
        if ends:
            exchange.values["ends"] = list(ends.values())
            exchange.writes += sql.RELEASE
        if acks := _oldest_per_task(self._outbox.acks):
            exchange.values["acks"] = list(acks.values())
            exchange.writes.append(sql.SET_ACKS)
        if offered := _oldest_per_task(self._outbox.offers):
            exchange.values["offers"] = list(offered.values())
            exchange.writes += offers.UPDATE_OFFERS
        batch = UpdateBatch(
            numbers=[*pauses, *ends, *acks, *offered],
            ends_left=len(ends) < len(self._outbox.ends),
            ranges_deferred=defer_ranges,
        )
        if not defer_ranges:
            self._add_ranges(exchange, batch, now)
        return batch

    def acknowledge(
        self, batch: UpdateBatch, coverage: Iterable[Row], database_now: Instant
    ) -> bool:
        """The database has the batch. Returns whether to send another at once."""
        for row in coverage:
            sent = batch.long_ranges[row["nth"]]
            for part in skipped_ranges.uncovered_parts(sent, row, database_now):
                self._outbox.add_skipped(part)
        self._outbox.remove(batch.numbers)
        # If nothing could be sent, all that is left is waiting to settle.
        return bool(self) and (bool(batch.numbers) or batch.ranges_deferred)

    def close(self) -> None:
        self._outbox.close()

    def _add_ranges(self, exchange: Exchange, batch: UpdateBatch, now: Instant) -> None:
        rows: list[Row] = []
        added_until: dict[str, Instant] = {}  # by task; one exchange's ranges must not overlap
        for number, skipped in self._outbox.skipped.items():
            is_long = skipped.fires > 1
            # One that ends in the future was written before the clock was set back: do not wait.
            settling = is_long and skipped.last <= now < skipped.last + skipped.settle_ms
            if settling or skipped.first <= added_until.get(skipped.key, -1):
                continue
            added_until[skipped.key] = skipped.last
            batch.numbers.append(number)
            batch.keys.add(skipped.key)
            rows.append(_range_row(skipped, nth=len(batch.long_ranges)))
            if is_long:
                batch.long_ranges.append(skipped)
            if len(rows) == _MAX_UPDATES or len(batch.long_ranges) == _MAX_LONG_RANGES:
                break
        if rows:
            exchange.values |= {"ranges": rows, "page": skipped_ranges.COVERAGE_PAGE_ROWS}
            exchange.writes += sql.ADD_SKIPPED
            exchange.reads["coverage"] = sql.COVERAGE


def _oldest_per_task(updates: Mapping[int, Row]) -> dict[int, Row]:
    """One statement cannot update a row twice, so each task gets one update in an exchange."""
    number_by_key: dict[str, int] = {}
    size = 0
    for number, update in updates.items():
        number_by_key.setdefault(update["key"], number)
        size += update.get("report_bytes", 0)
        if len(number_by_key) == _MAX_UPDATES or size > MAX_PAYLOAD_CHARS:
            break
    return {number: updates[number] for number in number_by_key.values()}


def _range_row(skipped: SkippedRange, nth: int) -> Row:
    """The parameters of `statements.ADD_SKIPPED`. `nth` comes back with a long range's coverage."""
    return {
        "nth": nth,
        "key": skipped.key,
        "first": skipped.first,
        "last": skipped.last,
        "fires": skipped.fires,
        "trigger": skipped.trigger,
        "skip_reason": skipped.skip_reason,
        "detail": skipped.detail,
        "drop_cause": skipped.drop_cause,
        "one_off_until": skipped.one_off_until,
    }
