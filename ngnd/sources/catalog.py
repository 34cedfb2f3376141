"""All of a scheduler's sources, kept up to date as one set of tasks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ngnd.core.definition import Definition
from ngnd.core.problem import Problem
from ngnd.core.reconcile import Change, Reconciler, disabled
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.sources.follow_folder import FolderFollower
from ngnd.sources.follow_list import LineFollower, ListFollower, SqliteFollower
from ngnd.sources.follower import Follower, Request, Step
from ngnd.sources.last_good import Kept, LastGood
from ngnd.sources.loader import Loader, Veto
from ngnd.system import threads

__all__ = ["Catalog", "Change"]

# Seconds that a start waits for each kind of source. After that, last good versions stand in.
_HEAD_START = {"folder": 30.0, "file": 2.0, "sqlite": 2.0}
_OVERDUE = 20.0  # seconds past its timeout at which a reading counts as hung

T = TypeVar("T")


class Catalog:
    """Lives on the running loop, and calls `changed` there. All reading is done in threads."""

    def __init__(self, settings: Settings, *, changed: Callable[[Change], None], veto: Veto):
        self.problems: list[Problem] = []
        self._settings, self._changed, self._veto = settings, changed, veto
        self._reconciler = Reconciler()
        self._last_good = LastGood(settings.place.state)
        self._followers: dict[str, Follower] = {}
        self._early: list[tuple[str, Step]] | None = []  # steps that came before the start's end
        self._moving = False  # to other sources, so that keys are defined twice for a moment
        self._first_readings: dict[str, asyncio.Task[None]] = {}
        self._reloading = asyncio.Lock()

    async def start(self) -> None:
        kept = await _in_thread(self._last_good.load)
        loaders = self._loaders()
        units: dict[str, set[str]] = {name: set() for name in loaders}
        for one in kept.values():
            units.get(one.source, set()).add(one.unit)
        for name, loader in loaders.items():
            self._first_readings[name] = asyncio.create_task(self._read(loader, False, units[name]))
        await asyncio.gather(
            *(
                asyncio.wait([self._first_readings[source.name]], timeout=_HEAD_START[source.type])
                for source in self._settings.sources
                if source.type in _HEAD_START
            )
        )
        order = list(loaders)  # of two new definitions of a key, the earlier source's stays
        early = sorted(self._early or [], key=lambda pair: order.index(pair[0]))
        self._early = []
        steps = [step for _, step in early]
        self._reconciler = await _in_thread(lambda: _resume(kept, loaders, steps))
        late, self._early = self._early, None
        for _, step in late:
            step(self._reconciler)
        tasks, self.problems = self._reconciler.tasks, self._reconciler.problems()
        self._changed(Change(list(tasks.values()), (), self.problems))
        unsaved: dict[str, Kept | None] = dict.fromkeys(kept.keys() - tasks.keys())
        unsaved |= {key: now for key in tasks if (now := self._kept(key)) != kept.get(key)}
        self._last_good.save(unsaved)

    async def reload(self, settings: Settings, allow_empty: bool = False) -> None:
        async with self._reloading:
            earlier, self._settings = self._settings, settings
            before, loaders = dict(self._reconciler.tasks), self._loaders()
            for source in earlier.sources:
                if source not in settings.sources:
                    if first := self._first_readings.pop(source.name, None):
                        first.cancel()
                    self._followers.pop(source.name).stop()
            dropped = [source.name for source in earlier.sources if source.name not in loaders]
            self._moving, waits = bool(dropped), []
            for name, loader in loaders.items():
                known = [unit for _, unit in self._reconciler.units(name)]
                waits.append(self._read(loader, allow_empty, known))
            await asyncio.gather(*waits)
            for name in dropped:
                self._apply(self._reconciler.drop(name))
            self._moving = False
            if settings != earlier:
                await self._revise(before, loaders, earlier)
            self._apply(self._reconciler.flush(), always=True)

    def close(self) -> None:
        for reading in self._first_readings.values():
            reading.cancel()
        while self._followers:
            self._followers.popitem()[1].stop()
        self._last_good.close()

    def _loaders(self) -> dict[str, Loader]:
        sources = self._settings.sources
        return {source.name: Loader(self._settings, source, self._veto) for source in sources}

    async def _revise(
        self, before: Mapping[str, Task], loaders: Mapping[str, Loader], earlier: Settings
    ) -> None:
        """Last good versions take on the new settings, and go if their source lost the right."""
        tasks = self._reconciler.tasks
        stale = {key: self._kept(key) for key, task in before.items() if tasks.get(key) is task}
        built = await _in_thread(lambda: _build_again(stale, loaders))
        changes = {
            key: task
            for key, task in built.items()
            if tasks.get(key) is before[key]
            and (task or loaders[stale[key].source].source not in earlier.sources)
        }
        self._apply(self._reconciler.revise(changes))

    async def _read(self, loader: Loader, allow_empty: bool, known: Iterable[str]) -> None:
        """Have a source read afresh, and followed from then on."""
        name, done = loader.source.name, asyncio.Event()
        soon = functools.partial(threads.post, asyncio.get_running_loop())
        if name not in self._followers:

            def post(step: Step) -> None:
                soon(lambda: take(step))

            def take(step: Step) -> None:
                if self._followers.get(name) is follower:
                    self._take(name, step)

            kinds = {"file": LineFollower, "sqlite": SqliteFollower}
            follower = self._followers[name] = (
                FolderFollower(loader, post, known)
                if loader.source.type == "folder"
                else kinds.get(loader.source.type, ListFollower)(loader, post)
            )
        self._followers[name].ask(Request(loader, allow_empty, lambda: soon(done.set)))
        seconds = loader.source.timeout / 1000 + _OVERDUE
        try:
            await asyncio.wait_for(done.wait(), seconds)
        except TimeoutError:
            self._take(name, lambda it: it.fail(name, f"is still being read after {seconds:g}s"))

    def _take(self, name: str, step: Step) -> None:
        if self._early is None:
            self._apply(step(self._reconciler))
        else:
            self._early.append((name, step))

    def _apply(self, change: Change, always: bool = False) -> None:
        if self._moving:
            change = change._replace(problems=self.problems)
        if always or change.updated or change.removed or change.problems != self.problems:
            self.problems = list(change.problems)
            self._changed(change)
            saved: dict[str, Kept | None] = dict.fromkeys(change.removed)
            self._last_good.save(
                saved | {task.key: self._kept(task.key) for task in change.updated}
            )

    def _kept(self, key: str) -> Kept:
        task = self._reconciler.tasks[key]
        return Kept(*self._reconciler.owner(key), task.enabled, task.written)


async def _in_thread(work: Callable[[], T]) -> T:
    with contextlib.closing(threads.Workers("catalog")) as workers:
        return await workers.call(work)


def _resume(
    kept: Mapping[str, Kept], loaders: Mapping[str, Loader], steps: Sequence[Step]
) -> Reconciler:
    """The first readings, on top of what was loaded at the last stop."""

    def replay(tasks: Mapping[str, Task | None]) -> Reconciler:
        reconciler = Reconciler()
        for key, one in kept.items():
            if one.source in loaders:
                reconciler.remember(key, (one.source, one.unit), tasks.get(key))
        for step in steps:
            step(reconciler)
        reconciler.flush()
        return reconciler

    # Building every last good version would double the cost of a start, and few are ever needed.
    trial = replay({})
    needed = {key: one for key, one in kept.items() if trial.lacks(key, (one.source, one.unit))}
    return replay(_build_again(needed, loaders)) if needed else trial


def _build_again(kept: Mapping[str, Kept], loaders: Mapping[str, Loader]) -> dict[str, Task | None]:
    tasks: dict[str, Task | None] = {}
    for key, one in kept.items():
        try:
            task = loaders[one.source].build(Definition.unpack(one.written), again=True)
            tasks[key] = task if one.enabled or not task.enabled else disabled(task)
        except (ValueError, KeyError, TypeError):
            tasks[key] = None
    return tasks
