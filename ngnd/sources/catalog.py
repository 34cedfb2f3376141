"""All of a scheduler's sources, kept up to date as one set of tasks."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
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

__all__ = ["Catalog", "Change"]

# Seconds to wait for a source at the start, or on top of its timeout at a reload.
PATIENCE = {"folder": 30.0, "file": 5.0, "sqlite": 3.0, "postgres": 2.0, "http": 2.0}
_REMOTE = ("postgres", "http")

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
        self._reloading = asyncio.Lock()

    async def start(self) -> None:
        kept = await self._in_thread(self._last_good.load)
        loaders = self._loaders()
        units: dict[str, set[str]] = {name: set() for name in loaders}
        for one in kept.values():
            units.get(one.source, set()).add(one.unit)
        asked = {name: self._ask(loader, False, units[name]) for name, loader in loaders.items()}
        local = [loader.source for loader in loaders.values() if loader.source.type not in _REMOTE]
        await asyncio.gather(*(self._await(asked[s.name], s.name, PATIENCE[s.type]) for s in local))
        early, self._early = self._early or [], []

        # A trial run shows which last good versions are needed, as building them all takes long.
        def rehearse() -> dict[str, Task | None]:
            trial = self._remembering(kept, {}, loaders)
            for _, step in early:
                step(trial)
            needed = {key: one for key, one in kept.items() if trial.lacks(key, one[:2])}
            return _build_again(needed, loaders)

        restored = await self._in_thread(rehearse) if kept else {}
        self._reconciler = self._remembering(kept, restored, loaders)
        order = list(loaders)  # of two new definitions of a key, the earlier source's stays
        steps = sorted(early + self._early, key=lambda pair: order.index(pair[0]))
        self._early = None
        for _, step in steps:
            step(self._reconciler)
        tasks, self.problems = self._reconciler.tasks, self._reconciler.flush().problems
        self._changed(Change(list(tasks.values()), (), self.problems))
        now = {key: self._kept(key) for key in tasks}
        self._last_good.save(
            {key: now.get(key) for key in now.keys() | kept if now.get(key) != kept.get(key)}
        )

    async def reload(self, settings: Settings, allow_empty: bool = False) -> None:
        async with self._reloading:
            earlier, self._settings = self._settings, settings
            before, loaders = dict(self._reconciler.tasks), self._loaders()
            for source in earlier.sources:
                if source not in settings.sources:
                    self._followers.pop(source.name).stop()
            waits = []
            for name, loader in loaders.items():
                known = [unit for _, unit in self._reconciler.units(name)]
                seconds = PATIENCE[loader.source.type] + loader.source.timeout / 1000
                waits.append(self._await(self._ask(loader, allow_empty, known), name, seconds))
            await asyncio.gather(*waits)
            for source in earlier.sources:
                if source.name not in loaders:
                    self._apply(self._reconciler.drop(source.name))
            if settings != earlier:
                await self._revise(before, loaders, earlier)
            self._apply(self._reconciler.flush(), always=True)

    def close(self) -> None:
        while self._followers:
            self._followers.popitem()[1].stop()
        self._last_good.close()

    def _loaders(self) -> dict[str, Loader]:
        sources = self._settings.sources
        return {source.name: Loader(self._settings, source, self._veto) for source in sources}

    @staticmethod
    def _remembering(
        kept: Mapping[str, Kept], tasks: Mapping[str, Task | None], loaders: Mapping[str, Loader]
    ) -> Reconciler:
        reconciler = Reconciler()
        for key, one in kept.items():
            if one.source in loaders:
                reconciler.remember(key, (one.source, one.unit), tasks.get(key))
        return reconciler

    async def _revise(
        self, before: Mapping[str, Task], loaders: Mapping[str, Loader], earlier: Settings
    ) -> None:
        """Last good versions take on the new settings, and go if their source lost the right."""
        tasks = self._reconciler.tasks
        stale = {key: self._kept(key) for key, task in before.items() if tasks.get(key) is task}
        built = await self._in_thread(lambda: _build_again(stale, loaders))
        changes = {
            key: task
            for key, task in built.items()
            if tasks.get(key) is before[key]
            and (task or loaders[stale[key].source].source not in earlier.sources)
        }
        self._apply(self._reconciler.revise(changes))

    def _ask(self, loader: Loader, allow_empty: bool, known: Iterable[str]) -> asyncio.Event:
        name, done, soon = loader.source.name, asyncio.Event(), _caller()
        if name not in self._followers:

            def post(step: Step) -> None:
                soon(lambda: self._followers.get(name) is follower and self._take(name, step))

            kinds = {"file": LineFollower, "sqlite": SqliteFollower}
            follower = self._followers[name] = (
                FolderFollower(loader, post, known)
                if loader.source.type == "folder"
                else kinds.get(loader.source.type, ListFollower)(loader, post)
            )
        self._followers[name].ask(Request(loader, allow_empty, lambda: soon(done.set)))
        return done

    async def _await(self, done: asyncio.Event, name: str, seconds: float) -> None:
        try:
            await asyncio.wait_for(done.wait(), seconds)
        except TimeoutError:
            self._take(name, lambda it: it.fail(name, f"is still being read after {seconds:g}s"))

    def _take(self, name: str, step: Step) -> bool:
        if self._early is None:
            self._apply(step(self._reconciler))
        else:
            self._early.append((name, step))
        return True

    def _apply(self, change: Change, always: bool = False) -> None:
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

    @staticmethod
    async def _in_thread(work: Callable[[], T]) -> T:
        """Unlike asyncio's own threads, this one cannot hold up the process's exit."""
        from concurrent.futures import Future

        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="catalog", daemon=True).start()
        return await asyncio.wrap_future(future)


def _caller() -> Callable[[Callable[[], object]], None]:
    """A way for any thread to call a function on the running loop, for as long as that lives."""
    loop = asyncio.get_running_loop()

    def soon(function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(function)

    return soon


def _build_again(kept: Mapping[str, Kept], loaders: Mapping[str, Loader]) -> dict[str, Task | None]:
    tasks: dict[str, Task | None] = {}
    for key, one in kept.items():
        try:
            task = loaders[one.source].build(Definition.unpack(one.written), again=True)
            tasks[key] = task if one.enabled or not task.enabled else disabled(task)
        except (ValueError, KeyError, TypeError):
            tasks[key] = None
    return tasks
