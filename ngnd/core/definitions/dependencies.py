"""Finding tasks whose `after` can never be met: it names no task, or makes a cycle."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ngnd.core.task import Task

MAX_CYCLES = 20  # reported at a time, since each costs a walk of the graph
NO_SUCH_KEY = "no task has the key "
_MAX_KEYS_SHOWN = 8  # of one cycle


def _upstream(task: Task | None) -> tuple[str, ...]:
    return task.timing.upstream if task else ()


def missing_upstream(task: Task, exists: Callable[[str], bool]) -> str | None:
    """A message about the first of the task's upstream keys that does not exist, if any."""
    for key in _upstream(task):
        if not exists(key):
            return f"{NO_SUCH_KEY}{key}"
    return None


def refused_edits(
    edits: Mapping[str, Task], loaded: Mapping[str, Task], exists: Callable[[str], bool]
) -> dict[str, str]:
    """The edits that cannot join the loaded tasks, each with the reason."""
    refused = {key: why for key, task in edits.items() if (why := missing_upstream(task, exists))}
    position = {key: index for index, key in enumerate(edits)}

    def is_accepted_edit(key: str) -> bool:
        return key in edits and key not in refused

    def upstream_of(key: str) -> tuple[str, ...]:
        return _upstream(edits[key] if is_accepted_edit(key) else loaded.get(key))

    def blame(key: str) -> tuple[bool, bool, int]:
        """Of the edits in a cycle, the one for which this is greatest is refused."""
        changes_upstream = _upstream(edits[key]) != _upstream(loaded.get(key))
        return changes_upstream, not edits[key].origin.trusted, position[key]

    checked: set[str] = set()
    cycles = 0
    for start in edits:
        while cycles < MAX_CYCLES and (cycle := _find_cycle(start, upstream_of, checked)):
            candidates = [key for key in cycle if is_accepted_edit(key)]
            if not candidates:  # it was there before these edits
                checked.update(cycle)
                continue
            culprit = max(candidates, key=blame)
            shown = _describe_cycle(cycle, culprit)
            refused[culprit] = f"makes a cycle ({shown}); give one of them a schedule"
            cycles += 1
    if cycles >= MAX_CYCLES:
        unchecked = (key for key, task in edits.items() if _upstream(task) and key not in checked)
        refused = dict.fromkeys(unchecked, "cannot be checked; fix the cycles first") | refused
    return refused


def _describe_cycle(cycle: list[str], start: str) -> str:
    """As in `a after b after a`."""
    index = cycle.index(start)
    keys = [*cycle[index:], *cycle[:index], start]
    if len(keys) > _MAX_KEYS_SHOWN:
        keys = [*keys[: _MAX_KEYS_SHOWN - 2], "...", start]
    return " after ".join(keys)


def _find_cycle(
    start: str, upstream_of: Callable[[str], tuple[str, ...]], checked: set[str]
) -> list[str]:
    """The keys of a cycle that `start` leads to, if any. Other keys are added to `checked`."""
    # A depth-first search without recursion: each key on the path, with its unvisited upstream.
    path = {start: iter(upstream_of(start))}
    while path:
        deepest = next(reversed(path))
        key = next(path[deepest], None)
        if key is None:
            path.popitem()
            checked.add(deepest)
        elif key in path:
            keys = list(path)
            return keys[keys.index(key) :]
        elif key not in checked:
            path[key] = iter(upstream_of(key))
    return []
