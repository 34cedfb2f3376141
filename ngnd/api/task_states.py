"""The facts that core/health.py judges, gathered from the history. It needs no scheduler."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from ngnd.api.definitions import fire_after
from ngnd.api.history import History, Row, delegated
from ngnd.core.faults import (
    BEHIND,
    BEHIND_AFTER_MS,
    REJECTED,
    Fault,
    behind_at,
    decode_faults,
    encode_fault,
)
from ngnd.core.health import TASK_STATES, TaskFacts, TaskHealth, present_faults, task_health

# A scheduler that is alive gets this much longer to write down that it has dealt with a fire.
_WRITE_ALLOWANCE_MS = 30_000

# The first line of each inner query looks redundant, but lets SQLite use an index:
# tasks_with_faults for the first, and tasks_by_next_fire for the second.
_POSSIBLY_FAULTY = """
    SELECT key, enabled, failures_in_row, faults, next_at, grace_ms, schedule, timezone, blackout
    FROM tasks WHERE defined AND key IN (
        SELECT key FROM tasks WHERE (failures_in_row > 0 OR fault_at IS NOT NULL)
            AND (failures_in_row > 0 OR fault_at <= :now)
        UNION ALL
        SELECT key FROM tasks WHERE defined = 1 AND enabled IN (0, 1) AND next_at < :expected_by
            AND next_at + coalesce(grace_ms, :catch_up_grace_ms) < :expected_by
    ) ORDER BY last_ended_at DESC
"""
_OPEN_RUNS_BY_TASK = """
    SELECT task, max(status = 'running'), max(attempt > 1) FROM task_runs INDEXED BY runs_by_status
    WHERE status IN ('pending', 'running') GROUP BY task
"""


class OfflineEdits(NamedTuple):
    """What the definitions say now, which a stopped scheduler has not put in the history."""

    enabled: Mapping[str, bool]  # for every task
    rejections: Mapping[str, str]  # the reason, for those at their last good version


class TaskStates:
    """Every task's state at one moment.

    Only the tasks that have a fault, a pause of their own or an open run are read one by one.
    """

    def __init__(
        self, history: History | None, now: int, edits: OfflineEdits | None = None
    ) -> None:
        self.now = now
        self._history = history
        self._facts: dict[str, TaskFacts] = {}
        # Expired pauses too, which stay in the history while the scheduler is down.
        self._pause_ends: dict[str, int | None] = {}
        self._open_runs: dict[str, tuple[bool, bool]] = {}  # whether running, and retrying
        if history:
            self._pause_ends = _pause_ends(history)
            for key, running, retrying in _open_runs_by_task(history):
                self._open_runs[key] = bool(running), bool(retrying)
            self._facts = {facts.key: facts for facts in self._read_possibly_faulty(history)}
        if edits:
            self._apply(edits)
        self.possibly_faulty = list(self._facts.values())  # the latest to have run first
        for key in self._pause_ends.keys() | self._open_runs.keys():
            if key not in self._facts:
                self._facts[key] = self._make_facts(key)
        self._usual_state = task_health(self._make_facts(""), now)
        self._disabled_state = task_health(TaskFacts("", False, 0), now)

    def state(self, key: str, enabled: object) -> TaskHealth:
        if not enabled:
            return self._disabled_state
        facts = self._facts.get(key)
        return task_health(facts, self.now) if facts else self._usual_state

    def faults(self, key: str) -> list[Fault]:
        """The task's present faults, acknowledged or not."""
        facts = self._facts.get(key)
        return present_faults(facts, self.now) if facts else []

    def annotate(self, task: Row) -> Row:
        """Give a row of `tasks` its `state`, and as `faults` a list of the present ones."""
        # Those of a disabled task count for nothing, but `is_rejected` must still see them.
        facts = self._facts.get(task["key"])
        faults = present_faults(facts._replace(enabled=True), self.now) if facts else []
        task.pop("_state", None)  # the scheduler's own
        task["faults"] = [encode_fault(fault) for fault in faults]
        task["state"] = self.state(task["key"], task["enabled"])
        return task

    def is_usual(self, key: str) -> bool:
        """Whether the task has no fault, no pause of its own and no open run."""
        return key not in self._facts

    @cached_property
    def unusual(self) -> dict[str, TaskHealth]:
        """The state of each enabled task that has a fault, a pause of its own or an open run."""
        if self._history is None:
            return {}
        keys = _enabled_keys(self._history, list(self._facts))
        return {key: self.state(key, True) for key in keys}

    def counts(self, defined: int, disabled: int) -> dict[TaskHealth, int]:
        """How many tasks are in each state."""
        counts = dict.fromkeys(TASK_STATES, 0)
        for state in self.unusual.values():
            counts[state] += 1
        counts[self._disabled_state] += disabled
        counts[self._usual_state] += defined - disabled - len(self.unusual)
        return counts

    def _make_facts(
        self, key: str, enabled: bool = True, failures: int = 0, faults: tuple[Fault, ...] = ()
    ) -> TaskFacts:
        paused_until = self._paused_until(key)
        paused = paused_until is None or paused_until > self.now
        running, retrying = self._open_runs.get(key, (False, False))
        return TaskFacts(key, enabled, failures, paused, running, retrying, faults)

    def _paused_until(self, key: str) -> int | None:
        """None if it is paused until resumed, and 0 if it has no pause."""
        own, general = self._pause_ends.get(key, 0), self._pause_ends.get("*", 0)
        return None if own is None or general is None else max(own, general)

    def _read_possibly_faulty(self, history: History) -> Iterator[TaskFacts]:
        daemon = history.daemon()
        is_alive = daemon and daemon["alive"]
        expected_by = self.now - (_WRITE_ALLOWANCE_MS if is_alive else 0)
        # A fire that runs however late it is counts only while there is no scheduler to run it.
        catch_up_grace_ms = None if is_alive else BEHIND_AFTER_MS
        values = {
            "now": self.now,
            "expected_by": expected_by,
            "catch_up_grace_ms": catch_up_grace_ms,
        }
        for task in _possibly_faulty(history, values):
            faults = decode_faults(json.loads(task["faults"])) if task["faults"] else ()
            is_behind = any(each.kind == BEHIND and each.is_active(self.now) for each in faults)
            missed = (
                None if is_behind else self._unrecorded_miss(task, expected_by, catch_up_grace_ms)
            )
            if missed and missed.is_active(self.now):
                faults = (*(each for each in faults if each.kind != BEHIND), missed)
            yield self._make_facts(
                task["key"], bool(task["enabled"]), task["failures_in_row"], faults
            )

    def _unrecorded_miss(
        self, task: Row, expected_by: int, catch_up_grace_ms: int | None
    ) -> Fault | None:
        """The fault for a fire that is past its grace, and that no scheduler has dealt with."""
        due, paused_until = task["next_at"], self._paused_until(task["key"])
        grace_ms = catch_up_grace_ms if task["grace_ms"] is None else task["grace_ms"]
        if due is None or grace_ms is None or paused_until is None:
            return None
        if paused_until > due:
            due = fire_after(task, paused_until - 1)
        if due is None or due + grace_ms >= expected_by:
            return None
        if task["grace_ms"] is None:
            detail = "a fire is overdue, and will run once the scheduler is started"
            return Fault(BEHIND, due, due + grace_ms, detail, latest_fire=due, outage=True)
        at = behind_at(due, due, due, self.now)
        if at > self.now:  # only then does the next fire matter, and it is slow to work out
            at = behind_at(due, due, fire_after(task, due), self.now)
        detail = "missed: the scheduler is stopped or held up"
        return Fault(BEHIND, due, at, detail, fires=1, latest_fire=due, outage=True)

    def _apply(self, edits: OfflineEdits) -> None:
        for key in self._facts.keys() | edits.rejections.keys():
            facts = self._facts.get(key) or self._make_facts(key)
            detail = edits.rejections.get(key)
            faults = [
                each for each in facts.faults if each.kind != REJECTED or each.detail == detail
            ]
            if detail is not None and all(each.kind != REJECTED for each in faults):
                faults.append(Fault(REJECTED, self.now, self.now, detail))
            self._facts[key] = facts._replace(enabled=bool(edits.enabled.get(key)), faults=faults)


@delegated
def _pause_ends(history: History) -> dict[str, int | None]:
    return dict(history.db.execute("SELECT task, until FROM pauses"))


@delegated
def _open_runs_by_task(history: History) -> list[tuple[str, int, int]]:
    return history.db.execute(_OPEN_RUNS_BY_TASK).fetchall()


@delegated
def _possibly_faulty(history: History, values: dict[str, int | None]) -> list[Row]:
    return history.select(_POSSIBLY_FAULTY, values)


@delegated
def _enabled_keys(history: History, keys: list[str]) -> list[str]:
    sql = """SELECT key FROM tasks
        WHERE key IN (SELECT value FROM json_each(?)) AND defined AND enabled"""
    return [key for (key,) in history.db.execute(sql, [json.dumps(keys)])]


def is_rejected(task: Row) -> bool:
    """Whether a row from `TaskStates.annotate` is at its last good version."""
    return any(fault["kind"] == REJECTED for fault in task["faults"])
