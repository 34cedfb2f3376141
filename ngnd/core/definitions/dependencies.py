"""Whether tasks that run `after` others can ever run."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ngnd.core.task import Task

MAX_CYCLES = 20
NO_SUCH_KEY = "no task has the key "


def _needs(task: Task | None) -> tuple[str, ...]:
    return task.timing.upstream if task else ()


def unknown_key(task: Task, exists: Callable[[str], bool]) -> str | None:
    return next((f"{NO_SUCH_KEY}{key}" for key in _needs(task) if not exists(key)), None)


def refusals(
    edits: Mapping[str, Task], loaded: Mapping[str, Task], exists: Callable[[str], bool]
) -> dict[str, str]:
    """The edits that cannot join the loaded tasks, each with the reason."""
    refused = {key: why for key, task in edits.items() if (why := unknown_key(task, exists))}
    order = {key: at for at, key in enumerate(edits)}

    def is_edit(key: str) -> bool:
        return key in edits and key not in refused

    def needs(key: str) -> tuple[str, ...]:
        return _needs(edits[key] if is_edit(key) else loaded.get(key))

    def blame(key: str) -> tuple[bool, bool, int]:
        return (
            _needs(edits[key]) != _needs(loaded.get(key)),
            not edits[key].origin.trusted,
            order[key],
        )

    sound: set[str] = set()
    cycles = 0
    for start in edits:
        while cycles < MAX_CYCLES and (cycle := _cycle_from(start, needs, sound)):
            suspects = list(filter(is_edit, cycle))
            if not suspects:
                sound.update(cycle)
                continue
            at = cycle.index(max(suspects, key=blame))
            ring = [*cycle[at:], *cycle[: at + 1]]
            shown = " after ".join(ring if len(ring) <= 8 else [*ring[:6], "...", ring[-1]])
            refused[ring[0]] = f"makes a cycle ({shown}); give one of them a schedule"
            cycles += 1
    if cycles >= MAX_CYCLES:  # each costs a walk
        unproven = (key for key, task in edits.items() if _needs(task) and key not in sound)
        refused = dict.fromkeys(unproven, "cannot be checked; mend the cycles first") | refused
    return refused


def _cycle_from(start: str, needs: Callable[[str], tuple[str, ...]], sound: set[str]) -> list[str]:
    path = {start: iter(needs(start))}
    while path:
        key = next(path[next(reversed(path))], None)
        if key is None:
            sound.add(path.popitem()[0])
        elif key in path:
            keys = list(path)
            return keys[keys.index(key) :]
        elif key not in sound:
            path[key] = iter(needs(key))
    return []
