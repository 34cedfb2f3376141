"""Which tasks come `after` which, so that one alert can stand for a whole chain."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from ngnd.core.task import Task


class ChainIndex:
    """Holds only the enabled tasks that have upstreams.

    The engine's thread changes it while the alerts thread reads it, so each read of a collection
    copies it in one step.
    """

    def __init__(self) -> None:
        self._upstreams: dict[str, tuple[str, ...]] = {}
        self._followers: dict[str, set[str]] = {}

    def add(self, task: Task) -> None:
        self.remove(task.key)
        if task.enabled and task.timing.upstream:
            self._upstreams[task.key] = task.timing.upstream
            for upstream in task.timing.upstream:
                self._followers.setdefault(upstream, set()).add(task.key)

    def remove(self, key: str) -> None:
        for upstream in set(self._upstreams.pop(key, ())):
            self._followers[upstream].discard(key)
            if not self._followers[upstream]:
                del self._followers[upstream]

    def before(self, key: str) -> Iterator[str]:
        """Every task that this one follows, nearest first."""
        return _reachable(key, lambda each: self._upstreams.get(each, ()))

    def after(self, key: str) -> Iterator[str]:
        """Every task that follows this one, nearest first."""
        return _reachable(key, lambda each: sorted(self._followers.get(each, set()).copy()))


def _reachable(start: str, neighbours: Callable[[str], Iterable[str]]) -> Iterator[str]:
    seen, queue = {start}, deque([start])
    while queue:
        for key in neighbours(queue.popleft()):
            if key not in seen:
                seen.add(key)
                queue.append(key)
                yield key
