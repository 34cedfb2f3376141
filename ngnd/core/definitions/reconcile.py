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
from ngnd.core.definitions.dependencies import NO_SUCH_KEY, refusals, unknown_key
from ngnd.core.definitions.redaction import shown_as_disabled
from ngnd.core.definitions.values import flag
from ngnd.core.problem import SOURCE_KEY, InvalidError, Problem
from ngnd.core.suggest import did_you_mean
from ngnd.core.task import Task
from ngnd.core.text import printable

MAX_PROBLEMS = 200  # listed for one unit
_MAX_REPEATS = 10  # of one key in one unit
_MAX_GUESSES = 500  # comparisons, since the scheduler waits for them


class Rejected(NamedTuple):
    problems: Sequence[Problem]
    key: str | None = None
    disabled: bool = False  # it has a readable `enabled: false`
    sure: bool = False  # of its key, so it cannot be a slip in some other task


Entry = Task | Rejected
Unit = tuple[str, str]  # a source's name, and the unit's within it


class Change(NamedTuple):
    updated: Sequence[Task]
    removed: Sequence[str]
    problems: Sequence[Problem]  # all that there are now


def judge(definition: Definition, build: Callable[[Definition], Task]) -> Entry:
    try:
        return build(definition)
    except DefinitionError as error:
        sure = not definition.typed and error.problems[0].key is not None
        return rejection(DefinitionError(error.problems, definition.fields, sure))


def rejection(error: DefinitionError) -> Rejected:
    disabled = False
    with contextlib.suppress(InvalidError):
        disabled = not flag(error.fields.get("enabled", True))
    return Rejected(error.problems, error.problems[0].key, disabled, error.sure)


def require_list(answer: object) -> list[Any]:
    if not isinstance(answer, list | tuple):
        raise InvalidError("the source did not answer with a list")
    return list(answer)


def disabled(task: Task) -> Task:
    return replace(task, enabled=False, shown=shown_as_disabled(task.shown))


class Reconciler:
    """`anything_exists` takes `after` keys on trust, for checking a file apart from the rest."""

    def __init__(
        self, *, anything_exists: bool = False, to_empty: str = "`ngn reload --allow-empty`"
    ) -> None:
        self._to_empty = to_empty  # how a user confirms an emptying
        self.tasks: dict[str, Task] = {}
        self._anything_exists = anything_exists
        self._units: dict[Unit, tuple[Entry, ...]] = {}
        self._claims: dict[str, tuple[tuple[Unit, Entry], ...]] = {}  # the owner's comes first
        self._owners: dict[str, Unit] = {}
        self._rejected: dict[Unit, list[Rejected]] = {}
        self._held: dict[Unit, set[str]] = {}  # keys that may be hidden in a unit's faults
        self._contested: set[str] = set()
        self._waiting: dict[str, Task] = {}  # edits with `after`, until their chain is sound
        self._refused: dict[str, str] = {}
        self._chained: set[str] = set()  # loaded tasks with `after`
        self._failures: dict[str, Problem] = {}
        self._before: dict[str, Task | None] = {}  # what the step under way has changed

    def remember(self, key: str, unit: Unit, task: Task | None) -> None:
        """Before the first reading: who owned a key at the last stop, and its last good version.

        The task is part of the next change.
        """
        self._owners[key] = unit
        self._held.setdefault(unit, set()).add(key)
        if task:
            self._set(key, task)

    def replace(self, source: str, entries: Sequence[Entry], allow_empty: bool = False) -> Change:
        """A whole source has been read."""
        if not entries and not allow_empty and self.has_tasks(source):
            advice = f"if that is meant, confirm it with {self._to_empty}"
            return self.fail(source, f"the source is empty, so its tasks are kept; {advice}")
        self._failures.pop(source, None)
        return self.update({**dict.fromkeys(self.units(source), ()), (source, ""): entries})

    def fail(self, source: str, message: str | None, file: str | None = None) -> Change:
        """A source cannot be read, which changes no task; with None, it can again."""
        self._failures.pop(source, None)
        if message:
            self._failures[source] = Problem(file or source, None, None, message, SOURCE_KEY)
        return self.flush()

    def drop(self, source: str) -> Change:
        """A source is no longer wanted."""
        self._failures.pop(source, None)
        return self.update(dict.fromkeys(self.units(source), ()))

    def update(self, units: Mapping[Unit, Sequence[Entry]]) -> Change:
        """Some units have been read. One that is gone has no entries."""
        touched: dict[str, None] = {}
        for unit, entries in units.items():
            for key in self._record(unit, tuple(entries)):
                touched[key] = None
        for key in touched:
            self._settle(key)
        return self.flush()

    def revise(self, tasks: Mapping[str, Task | None]) -> Change:
        """Last good versions, built again under new settings. None: it is no longer allowed."""
        for key, task in tasks.items():
            claims = self._claims.get(key, ())
            if claims and claims[0][1] is self.tasks[key]:  # its source could not be read again
                stand_in = task or Rejected([_about(self.tasks[key], "key", "not allowed")], key)
                self._claims[key] = ((claims[0][0], stand_in), *claims[1:])
            self._set(key, task)
        return self.flush()

    def lacks(self, key: str, unit: Unit) -> bool:
        """Whether a remembered key's last good version could matter."""
        if key not in self.tasks or self._owners[key] != unit or key in self._contested:
            return True
        return bool(self._refused) and key in self._chained  # it may be the edit to blame

    def units(self, source: str) -> list[Unit]:
        return [unit for unit in self._units.keys() | self._held.keys() if unit[0] == source]

    def has_tasks(self, source: str) -> bool:
        return any(unit[0] == source and key in self.tasks for key, unit in self._owners.items())

    def failing(self, source: str) -> bool:
        return source in self._failures

    def owner(self, key: str) -> Unit:
        return self._owners[key]

    def problems(self) -> list[Problem]:
        found = list(self._failures.values())
        for unit, rejections in self._rejected.items():
            hidden = self._hidden(unit)
            problems = (problem for entry in rejections for problem in entry.problems)
            found += _first(p if p.key else p._replace(key=hidden) for p in problems)
        found += _first(p for key in sorted(self._contested) for p in self._duplicates(key))
        return [_storable(problem) for problem in found + _first(self._broken_chains())]

    def _hidden(self, unit: Unit) -> str | None:
        """The task that a unit's unreadable text must be about, if it held only one."""
        held = self._held.get(unit, ())
        return next(iter(held)) if len(held) == 1 and len(self._units[unit]) == 1 else None

    def _broken_chains(self) -> Iterator[Problem]:
        reasons = [(self._waiting[key], reason) for key, reason in self._refused.items()]
        for key in sorted(self._chained - self._refused.keys()):
            if unmet := unknown_key(self.tasks[key], self._exists):
                reasons.append((self.tasks[key], unmet))
        for task, reason in reasons:
            if reason.startswith(NO_SUCH_KEY) and len(reasons) * len(self.tasks) <= _MAX_GUESSES:
                reason += did_you_mean(reason.removeprefix(NO_SUCH_KEY), self.tasks)
            yield _about(task, "after", reason)

    def _record(self, unit: Unit, entries: tuple[Entry, ...]) -> list[str]:
        """Note a unit's claims, and return the keys that need another look."""
        earlier = self._units.pop(unit, ())
        old = list(self._held.get(unit, ()))
        changed = _changed_keys(earlier, entries).union(old) if earlier else None
        if changed:
            old[:0] = [entry.key for entry in earlier if entry.key and entry.key in changed]
        for key in old:
            others = tuple(claim for claim in self._claims.pop(key, ()) if claim[0] != unit)
            if others:
                self._claims[key] = others
        new, rejections = [], []
        for entry in entries:
            if isinstance(entry, Rejected):
                rejections.append(entry)
            if (key := entry.key or "") and (changed is None or key in changed):
                new.append(key)
                claims = self._claims.get(key, ())
                if not claims or sum(claim[0] == unit for claim in claims) < _MAX_REPEATS:
                    self._claims[key] = (*claims, (unit, entry))
        if entries:
            self._units[unit] = entries
        self._hold(unit, rejections, old, new)
        return new + old

    def _hold(self, unit: Unit, rejections: list[Rejected], old: list[str], new: list[str]) -> None:
        """Keys that vanish just as an entry turns unreadable are kept while there is one."""
        earlier = self._rejected.pop(unit, [])
        held = self._held.pop(unit, set())
        if not rejections:
            return
        self._rejected[unit] = rejections
        if strangers := self._strangers(unit, rejections):
            if strangers - self._strangers(unit, earlier):
                held.update(key for key in old if self._owners.get(key) == unit)
            if held := held.difference(new):
                self._held[unit] = held

    def _strangers(self, unit: Unit, rejections: Iterable[Rejected]) -> Counter[object]:
        return Counter(
            (entry.key, *(problem.message for problem in entry.problems))
            for entry in rejections
            if not entry.sure and not (entry.key in self.tasks and self._owners[entry.key] == unit)
        )

    def _settle(self, key: str) -> None:
        claims, owner = self._claims.get(key, ()), self._owners.get(key)
        held = owner in self._held and key in self._held[owner]
        self._waiting.pop(key, None)
        self._contested.discard(key)
        if len(claims) + held > 1:
            self._contested.add(key)
            claims = self._claims[key] = tuple(sorted(claims, key=lambda c: self._rank(key, *c)))
        if held and not (claims and self._outranks(claims[0][1], self.tasks.get(key))):
            if owner and owner in self._rejected and self._hidden(owner):
                self._keep(key, self._rejected[owner][0].disabled)
            return
        if not claims:
            self._set(key, None)
            self._owners.pop(key, None)
            return
        unit, entry = claims[0]
        if owner and owner != unit:
            self._held.get(owner, set()).discard(key)
            if owner[0] != unit[0]:
                self._set(key, None)  # another source's version is not this one's last good one
        self._owners[key] = unit
        if isinstance(entry, Rejected):
            self._keep(key, entry.disabled)
        elif entry.timing.upstream:
            self._waiting[key] = entry
        else:
            self._set(key, entry)

    def _rank(self, key: str, unit: Unit, entry: Entry) -> tuple[bool, ...]:
        """The one already loaded stays, but no less trusted source can keep a key from root."""
        loaded = self.tasks.get(key)
        is_owner = self._owners.get(key) == unit
        version = entry if isinstance(entry, Task) else loaded if is_owner else None
        if version is None:
            return (True,)
        unchanged = loaded is not None and _same_work(version, loaded)
        return False, not version.origin.trusted, not is_owner, not unchanged

    @staticmethod
    def _outranks(entry: Entry, loaded: Task | None) -> bool:
        return isinstance(entry, Task) and (
            loaded is None or entry.origin.trusted > loaded.origin.trusted
        )

    def _keep(self, key: str, disable: bool) -> None:
        if disable and (task := self.tasks.get(key)) and task.enabled:
            self._set(key, disabled(task))

    def _set(self, key: str, task: Task | None) -> None:
        self._before.setdefault(key, self.tasks.get(key))
        self._chained.discard(key)
        if task is None:
            self.tasks.pop(key, None)
            return
        self.tasks[key] = task
        if task.timing.upstream:
            self._chained.add(key)

    def _exists(self, key: str) -> bool:
        return self._anything_exists or key in self._owners

    def flush(self) -> Change:
        """What has changed since the last step."""
        self._refused = refusals(self._waiting, self.tasks, self._exists) if self._waiting else {}
        for key, task in list(self._waiting.items()):
            if key in self._refused:
                self._keep(key, not task.enabled)
            else:
                self._set(key, self._waiting.pop(key))
        before, self._before = self._before, {}
        updated, removed = [], []
        for key, old in before.items():
            if (new := self.tasks.get(key)) is None:
                removed += [key] if old else []
            elif new is not old and new != old:
                updated.append(new)
        return Change(updated, removed, self.problems())

    def _duplicates(self, key: str) -> list[Problem]:
        entries = [entry for _, entry in self._claims[key]]
        held = key in self._held.get(self._owners[key], ())
        first = self.tasks.get(key, entries[0]) if held else entries.pop(0)
        where = first.origin if isinstance(first, Task) else first.problems[0]
        place = where.file if where.line is None else f"{where.file}:{where.line}"
        message = f"{key} is already defined at {place}; give one of them another key"
        return [_about(entry, "key", message) for entry in entries if isinstance(entry, Task)]


def _changed_keys(earlier: Sequence[Entry], later: Sequence[Entry]) -> set[str | None]:
    """A reader that hands over the same objects for unchanged rows pays only for the others."""
    # Not a Counter, which would keep other threads waiting while it counted.
    surplus: dict[int, int] = {}
    for entries, sign in ((earlier, -1), (later, 1)):
        for entry in entries:
            if count := surplus.pop(mark := id(entry), 0) + sign:
                surplus[mark] = count
    return {entry.key for entry in (*earlier, *later) if id(entry) in surplus}


def _storable(problem: Problem) -> Problem:
    """A file's name may be bytes that are no text."""
    return problem._replace(file=printable(problem.file), message=printable(problem.message))


def _first(problems: Iterable[Problem]) -> list[Problem]:
    first = list(islice(problems, MAX_PROBLEMS + 1))
    if len(first) > MAX_PROBLEMS:
        first[-1] = Problem(first[-1].file, None, None, "has more faults; mend those shown first")
    return first


def _same_work(one: Task, other: Task) -> bool:
    return one.target == other.target and one.timing == other.timing


def _about(task: Task, field: str, message: str) -> Problem:
    return Problem(task.origin.file, task.origin.line, field, message, task.key)
