"""Which tasks are loaded, given what the sources say now and what they said before.

A source is made of units that are read whole: a folder's files, or a table as one unit. The cost
of an edit is that of its unit, however many others there are.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from ngnd.core.definitions.definition import Definition, DefinitionError
from ngnd.core.definitions.dependencies import NO_SUCH_KEY, missing_upstream, refused_edits
from ngnd.core.definitions.redaction import shown_as_disabled
from ngnd.core.definitions.values import flag
from ngnd.core.faults import rejection_detail
from ngnd.core.problem import SOURCE_KEY, InvalidError, Problem, ProblemIndex
from ngnd.core.suggest import did_you_mean
from ngnd.core.task import Task
from ngnd.core.text import printable

MAX_PROBLEMS = 200  # listed for one unit
_MAX_DUPLICATES = 10  # of one key in one unit
_MAX_SUGGESTION_COMPARISONS = 500  # the scheduler waits while they are made


class Rejected(NamedTuple):
    """A definition that could not be made a task, and why."""

    problems: Sequence[Problem]
    key: str | None = None
    disabled: bool = False  # it has a readable `enabled: false`
    key_is_certain: bool = False  # so it cannot be a mistyped edit of another task


Entry = Task | Rejected
SourceUnit = tuple[str, str]  # a source's name, and the unit's within it


class _Candidate(NamedTuple):
    """An entry that defines some key, and the unit that it is in."""

    unit: SourceUnit
    entry: Entry


class TaskChanges(NamedTuple):
    """What one step of the reconciler did to the set of loaded tasks."""

    updated: Sequence[Task]
    removed: Sequence[str]
    problems: Sequence[Problem]  # all that there are now
    rejections: Mapping[str, str] = {}  # all the tasks at their last good version, with the reason


def build_entry(definition: Definition, build: Callable[[Definition], Task]) -> Entry:
    """The task that `build` makes of a definition, or else its rejection."""
    try:
        return build(definition)
    except DefinitionError as error:
        key_is_certain = not definition.handwritten and error.problems[0].key is not None
        return rejected_entry(DefinitionError(error.problems, definition.fields, key_is_certain))


def rejected_entry(error: DefinitionError) -> Rejected:
    """The entry for a definition that raised `error`."""
    disabled = False
    with contextlib.suppress(InvalidError):
        disabled = not flag(error.fields.get("enabled", True))
    return Rejected(error.problems, error.problems[0].key, disabled, error.key_is_certain)


def require_list(answer: object) -> list[Any]:
    if not isinstance(answer, list | tuple):
        raise InvalidError("the source did not answer with a list")
    return list(answer)


def as_disabled(task: Task) -> Task:
    """The last good version of a task, disabled by an edit that was otherwise rejected."""
    return replace(task, enabled=False, redacted_fields=shown_as_disabled(task.redacted_fields))


class Reconciler:
    """Merges the entries of all sources into one set of tasks, and reports each change to it.

    A rejected edit leaves the task's last good version loaded. Of several entries with one key, one
    is used and the rest are reported.

    `anything_exists` assumes that every upstream key exists, for checking a file apart from the
    rest. `how_to_allow_empty` tells the user how to confirm that a source is meant to be empty.
    """

    def __init__(
        self,
        *,
        anything_exists: bool = False,
        how_to_allow_empty: str = "`ngn reload --allow-empty`",
    ) -> None:
        self.tasks: dict[str, Task] = {}
        self._how_to_allow_empty = how_to_allow_empty
        self._anything_exists = anything_exists
        self._units: dict[SourceUnit, tuple[Entry, ...]] = {}
        # Every entry that defines each key. The owner's comes first.
        self._candidates: dict[str, tuple[_Candidate, ...]] = {}
        self._owners: dict[str, SourceUnit] = {}  # the unit whose entry for a key is the one in use
        self._rejected: dict[SourceUnit, list[Rejected]] = {}
        # Keys that stay loaded without an entry, as they may be in a unit's unreadable text.
        self._retained: dict[SourceUnit, set[str]] = {}
        self._duplicated: set[str] = set()  # keys that are defined more than once
        self._followers: set[str] = set()  # loaded tasks that have an upstream
        self._pending_followers: dict[str, Task] = {}  # edits whose upstream is not yet valid
        self._refused: dict[str, str] = {}  # why each of those is not
        self._source_failures: dict[str, Problem] = {}
        self._previous_versions: dict[str, Task | None] = {}  # of what changed since `flush`

    def remember(self, key: str, unit: SourceUnit, task: Task | None) -> None:
        """Before the first read, restore the owner of a key and its last good version.

        The task is part of the next change.
        """
        self._owners[key] = unit
        self._retained.setdefault(unit, set()).add(key)
        if task:
            self._set_task(key, task)

    def replace(
        self, source: str, entries: Sequence[Entry], allow_empty: bool = False
    ) -> TaskChanges:
        """Take the entries of a whole source in place of those that it had."""
        if not entries and not allow_empty and self.has_tasks(source):
            return self.refuse_empty(source)
        self._source_failures.pop(source, None)
        return self.update({**dict.fromkeys(self.units(source), ()), (source, ""): entries})

    def refuse_empty(self, source: str) -> TaskChanges:
        """Report that a source which had tasks now has none."""
        advice = f"if that is meant, confirm it with {self._how_to_allow_empty}"
        return self.fail(source, f"the source is empty, so its tasks are kept; {advice}")

    def fail(self, source: str, message: str | None, file: str | None = None) -> TaskChanges:
        """Report that a source cannot be read, which changes no task. None clears the report."""
        self._source_failures.pop(source, None)
        if message:
            self._source_failures[source] = Problem(file or source, None, None, message, SOURCE_KEY)
        return self.flush()

    def drop(self, source: str) -> TaskChanges:
        """Remove a source, and its tasks."""
        self._source_failures.pop(source, None)
        return self.update(dict.fromkeys(self.units(source), ()))

    def update(self, units: Mapping[SourceUnit, Sequence[Entry]]) -> TaskChanges:
        """Take new entries for some units. A unit that is gone has none."""
        touched: dict[str, None] = {}
        for unit, entries in units.items():
            for key in self._record_unit(unit, tuple(entries)):
                touched[key] = None
        for key in touched:
            self._resolve(key)
        return self.flush()

    def replace_last_good(self, tasks: Mapping[str, Task | None]) -> TaskChanges:
        """Replace last good versions with ones built under new settings; None removes one."""
        for key, task in tasks.items():
            candidates = self._candidates.get(key, ())
            # If its source could not be read again, its entry is still the old version.
            if candidates and candidates[0].entry is self.tasks[key]:
                problem = _problem_in(self.tasks[key], "key", "not allowed")
                replacement = _Candidate(candidates[0].unit, task or Rejected([problem], key))
                self._candidates[key] = (replacement, *candidates[1:])
            self._set_task(key, task)
        return self.flush()

    def needs_last_good(self, key: str, unit: SourceUnit) -> bool:
        """Whether a remembered key's last good version may be needed, and so has to be built."""
        if key not in self.tasks or self._owners[key] != unit or key in self._duplicated:
            return True
        return bool(self._refused) and key in self._followers  # it may be the edit to blame

    def units(self, source: str) -> list[SourceUnit]:
        return [unit for unit in self._units.keys() | self._retained.keys() if unit[0] == source]

    def has_tasks(self, source: str) -> bool:
        return any(unit[0] == source and key in self.tasks for key, unit in self._owners.items())

    def failing(self, source: str) -> bool:
        return source in self._source_failures

    def owner(self, key: str) -> SourceUnit:
        return self._owners[key]

    def problems(self) -> list[Problem]:
        """All that is wrong now, in every source."""
        found = list(self._source_failures.values())
        for unit, rejections in self._rejected.items():
            sole_key = self._sole_retained_key(unit)
            found += _truncated(
                problem if problem.key else problem._replace(key=sole_key)
                for entry in rejections
                for problem in entry.problems
            )
        found += _truncated(
            problem for key in sorted(self._duplicated) for problem in self._duplicate_problems(key)
        )
        found += _truncated(self.dependency_problems())
        return [_printable_problem(problem) for problem in found]

    def rejections(self, problems: Sequence[Problem]) -> dict[str, str]:
        """Why each loaded task's latest edit is rejected. A second use of a key is no edit."""
        keys = set(self._refused)
        for unit, rejections in self._rejected.items():
            retained = self._retained.get(unit, ())
            keys.update(key for key in retained if self._owners.get(key) == unit)
            for entry in rejections:
                candidates = self._candidates.get(entry.key or "")
                if entry.key and candidates and isinstance(candidates[0].entry, Rejected):
                    keys.add(entry.key)
        index = ProblemIndex(problems)
        return {
            key: rejection_detail(index.of_task(key, self.tasks[key].origin.file))
            for key in keys
            if key in self.tasks
        }

    def _sole_retained_key(self, unit: SourceUnit) -> str | None:
        """The task that a unit's unreadable text must be about, if it held only one."""
        retained = self._retained.get(unit, ())
        return next(iter(retained)) if len(retained) == 1 and len(self._units[unit]) == 1 else None

    def dependency_problems(self) -> Iterator[Problem]:
        """Each `after` that names no task, or makes a cycle."""
        reasons = [(self._pending_followers[key], reason) for key, reason in self._refused.items()]
        for key in sorted(self._followers - self._refused.keys()):
            if unmet := missing_upstream(self.tasks[key], self._exists):
                reasons.append((self.tasks[key], unmet))
        can_suggest = len(reasons) * len(self.tasks) <= _MAX_SUGGESTION_COMPARISONS
        for task, reason in reasons:
            if can_suggest and reason.startswith(NO_SUCH_KEY):
                reason += did_you_mean(reason.removeprefix(NO_SUCH_KEY), self.tasks)
            yield _problem_in(task, "after", reason)

    def _record_unit(self, unit: SourceUnit, entries: tuple[Entry, ...]) -> list[str]:
        """Store a unit's entries, and return the keys that must be resolved again."""
        earlier = self._units.pop(unit, ())
        old = list(self._retained.get(unit, ()))
        # None, for a unit that is new, stands for all of its keys.
        changed = _changed_keys(earlier, entries).union(old) if earlier else None
        if changed:
            old = [entry.key for entry in earlier if entry.key and entry.key in changed] + old
        for key in old:
            others = tuple(each for each in self._candidates.pop(key, ()) if each.unit != unit)
            if others:
                self._candidates[key] = others
        new, rejections = [], []
        for entry in entries:
            if isinstance(entry, Rejected):
                rejections.append(entry)
            key = entry.key or ""
            if key and (changed is None or key in changed):
                new.append(key)
                candidates = self._candidates.get(key, ())
                in_this_unit = sum(each.unit == unit for each in candidates) if candidates else 0
                if in_this_unit < _MAX_DUPLICATES:
                    self._candidates[key] = (*candidates, _Candidate(unit, entry))
        if entries:
            self._units[unit] = entries
        self._retain_vanished_keys(unit, rejections, old, new)
        return new + old

    def _retain_vanished_keys(
        self, unit: SourceUnit, rejections: list[Rejected], old: list[str], new: list[str]
    ) -> None:
        """Keep the keys that vanish just as an entry turns unreadable, for as long as one is."""
        earlier = self._rejected.pop(unit, [])
        retained = self._retained.pop(unit, set())
        if not rejections:
            return
        self._rejected[unit] = rejections
        if unattributed := self._unattributed_rejections(unit, rejections):
            if unattributed - self._unattributed_rejections(unit, earlier):
                retained.update(key for key in old if self._owners.get(key) == unit)
            if retained := retained.difference(new):
                self._retained[unit] = retained

    def _unattributed_rejections(
        self, unit: SourceUnit, rejections: Iterable[Rejected]
    ) -> Counter[object]:
        """The rejections that are not known to be about one of the unit's loaded tasks."""
        return Counter(
            (entry.key, *(problem.message for problem in entry.problems))
            for entry in rejections
            if not entry.key_is_certain
            and not (entry.key in self.tasks and self._owners[entry.key] == unit)
        )

    def _resolve(self, key: str) -> None:
        """Decide which entry a key now stands for, and load, keep or remove its task."""
        candidates, owner = self._candidates.get(key, ()), self._owners.get(key)
        retained = owner in self._retained and key in self._retained[owner]
        self._pending_followers.pop(key, None)
        self._duplicated.discard(key)
        if len(candidates) > 1 or (candidates and retained):
            self._duplicated.add(key)
            candidates = tuple(sorted(candidates, key=lambda each: self._priority(key, *each)))
            self._candidates[key] = candidates
        if retained and not self._is_displaced(key):
            if owner and owner in self._rejected and self._sole_retained_key(owner):
                self._keep_last_good(key, self._rejected[owner][0].disabled)
            return
        if not candidates:
            self._set_task(key, None)
            self._owners.pop(key, None)
            return
        unit, entry = candidates[0]
        if owner and owner != unit:
            self._retained.get(owner, set()).discard(key)
            if owner[0] != unit[0]:
                # Another source's version must not serve as this one's last good version.
                self._set_task(key, None)
        self._owners[key] = unit
        if isinstance(entry, Rejected):
            self._keep_last_good(key, entry.disabled)
        elif entry.timing.upstream:
            self._pending_followers[key] = entry
        else:
            self._set_task(key, entry)

    def _priority(self, key: str, unit: SourceUnit, entry: Entry) -> tuple[bool, ...]:
        """Sort key for entries with the same key; the least wins.

        A trusted source comes first, so that no other can keep a key from root. Then comes the
        entry that is already loaded.
        """
        loaded = self.tasks.get(key)
        is_owner = self._owners.get(key) == unit
        if isinstance(entry, Task):
            version = entry
        elif is_owner and loaded is not None:
            version = loaded
        else:  # rejected, and with no last good version
            return (True,)
        unchanged = loaded is not None and _same_target_and_timing(version, loaded)
        return False, not version.origin.trusted, not is_owner, not unchanged

    def _is_displaced(self, key: str) -> bool:
        """Whether another unit's entry takes over a key that is only retained."""
        candidates = self._candidates.get(key)
        entry = candidates[0].entry if candidates else None
        if not isinstance(entry, Task):
            return False
        loaded = self.tasks.get(key)
        return loaded is None or (entry.origin.trusted and not loaded.origin.trusted)

    def _keep_last_good(self, key: str, disable: bool) -> None:
        if disable and (task := self.tasks.get(key)) and task.enabled:
            self._set_task(key, as_disabled(task))

    def _set_task(self, key: str, task: Task | None) -> None:
        self._previous_versions.setdefault(key, self.tasks.get(key))
        self._followers.discard(key)
        if task is None:
            self.tasks.pop(key, None)
            return
        self.tasks[key] = task
        if task.timing.upstream:
            self._followers.add(key)

    def _exists(self, key: str) -> bool:
        return self._anything_exists or key in self._owners

    def flush(self) -> TaskChanges:
        """Check the pending followers, and return what has changed since the last call."""
        self._refused = refused_edits(self._pending_followers, self.tasks, self._exists)
        for key, task in list(self._pending_followers.items()):
            if key in self._refused:
                self._keep_last_good(key, not task.enabled)
            else:
                self._set_task(key, self._pending_followers.pop(key))
        previous_versions, self._previous_versions = self._previous_versions, {}
        updated, removed = [], []
        for key, old in previous_versions.items():
            if (new := self.tasks.get(key)) is None:
                if old:
                    removed.append(key)
            elif new is not old and new != old:
                updated.append(new)
        problems = self.problems()
        return TaskChanges(updated, removed, problems, self.rejections(problems))

    def _duplicate_problems(self, key: str) -> list[Problem]:
        entries = [entry for _, entry in self._candidates[key]]
        retained = key in self._retained.get(self._owners[key], ())
        first = self.tasks.get(key, entries[0]) if retained else entries.pop(0)
        where = first.origin if isinstance(first, Task) else first.problems[0]
        place = where.file if where.line is None else f"{where.file}:{where.line}"
        message = f"{key} is already defined at {place}; give one of them another key"
        return [_problem_in(entry, "key", message) for entry in entries if isinstance(entry, Task)]


def _changed_keys(earlier: Sequence[Entry], later: Sequence[Entry]) -> set[str | None]:
    """The keys of the entries that are in only one of the lists, compared by identity.

    A reader that hands over the same objects for unchanged rows pays only for the others.
    """
    # Not a Counter, which holds the GIL for as long as it counts.
    surplus: dict[int, int] = {}
    for entries, sign in ((earlier, -1), (later, 1)):
        for entry in entries:
            count = surplus.pop(id(entry), 0) + sign
            if count:
                surplus[id(entry)] = count
    return {entry.key for entry in (*earlier, *later) if id(entry) in surplus}


def _printable_problem(problem: Problem) -> Problem:
    """The problem with lone surrogates escaped, which a file's name may have."""
    return problem._replace(file=printable(problem.file), message=printable(problem.message))


def _truncated(problems: Iterable[Problem]) -> list[Problem]:
    first = list(islice(problems, MAX_PROBLEMS + 1))
    if len(first) > MAX_PROBLEMS:
        first[-1] = Problem(first[-1].file, None, None, "has more faults; fix those shown first")
    return first


def _same_target_and_timing(one: Task, other: Task) -> bool:
    return one.target == other.target and one.timing == other.timing


def _problem_in(task: Task, field: str, message: str) -> Problem:
    return Problem(task.origin.file, task.origin.line, field, message, task.key)
