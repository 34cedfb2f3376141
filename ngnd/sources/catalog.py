"""All of a scheduler's sources, kept up to date as one set of tasks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ngnd.core.definitions.definition import Definition
from ngnd.core.definitions.reconcile import Reconciler, TaskChanges, as_disabled
from ngnd.core.problem import Problem
from ngnd.core.settings import Settings, SourceSettings
from ngnd.core.task import Task
from ngnd.sources.follow_folder import FolderFollower
from ngnd.sources.follow_list import LineFollower, ListFollower, SqliteFollower
from ngnd.sources.follower import Follower, Request, Step
from ngnd.sources.last_good import Kept, LastGood
from ngnd.sources.loader import Loader, Veto
from ngnd.sources.relay import Relay
from ngnd.system import threads

__all__ = ["Catalog", "TaskChanges"]

# Seconds that a start waits for each kind of source to answer. Then last good versions stand in.
_HEAD_START = {"folder": 30.0, "file": 2.0, "sqlite": 2.0}
# Building those takes time too, so it waits longer for each of them, and for each row to load.
_PER_KEPT, _PER_ROW = 0.000_03, 0.000_3
_OVERDUE = 20.0  # seconds past its timeout at which a reading counts as hung

T = TypeVar("T")


class Catalog:
    """Lives on the running loop, and calls `changed` there. All other work is done in threads."""

    def __init__(self, settings: Settings, *, veto: Veto):
        self._settings, self._veto = settings, veto
        self._relay = Relay(lambda change: self._changed(change))
        self._last_good = LastGood(settings.locations.state)
        self._followers: dict[str, Follower] = {}
        self._moving = False  # to other sources, so that keys are defined twice for a moment
        self._first_readings: dict[str, asyncio.Task[None]] = {}
        self._reloading = asyncio.Lock()
        self._lock = threading.RLock()  # over what follows; the loop never takes it
        self._reconciler = Reconciler()
        self._problems: Sequence[Problem] = []
        self._early: list[tuple[str, Step]] | None = []  # steps that came before the start's end

    async def start(self, changed: Callable[[TaskChanges], None]) -> None:
        self._changed = changed
        kept = await _in_thread(self._last_good.load)
        loaders = self._loaders()
        units: dict[str, list[str]] = {name: [] for name in loaders}
        for one in kept.values():
            units.get(one.source, []).append(one.unit)
        waits = []
        for name, loader in loaders.items():
            self._first_readings[name] = asyncio.create_task(self._read(loader, False, units[name]))
            waits.append(self._head_start(loader.source, len(units[name])))
        await asyncio.gather(*waits)
        self._changed(await _in_thread(lambda: self._resume(kept, loaders)))
        self._relay.open()

    async def reload(self, settings: Settings | None = None, allow_empty: bool = False) -> None:
        async with self._reloading:
            settings = settings or self._settings
            earlier, self._settings = self._settings, settings
            loaders = self._loaders()
            for source in earlier.sources:
                if source not in settings.sources:
                    if first := self._first_readings.pop(source.name, None):
                        first.cancel()
                    self._followers.pop(source.name).stop()
            dropped = [source.name for source in earlier.sources if source.name not in loaders]
            self._moving = bool(dropped)
            before, units = await _in_thread(lambda: self._stock(loaders.keys() - self._followers))
            await asyncio.gather(
                *(self._read(it, allow_empty, units.get(name, ())) for name, it in loaders.items())
            )

            def finish() -> None:
                for name in dropped:
                    self._apply(functools.partial(Reconciler.drop, source=name))
                self._moving = False
                if settings != earlier:
                    self._revise(before, loaders, earlier)
                self._apply(Reconciler.flush, always=True)

            await _in_thread(finish)
            self._relay.after((applied := asyncio.Event()).set)
            await applied.wait()

    def close(self) -> None:
        for reading in self._first_readings.values():
            reading.cancel()
        while self._followers:
            self._followers.popitem()[1].stop()
        self._relay.close()
        self._last_good.close()

    def _loaders(self) -> dict[str, Loader]:
        def loaded(key: str) -> Task | None:
            return self._reconciler.tasks.get(key)

        settings = self._settings
        return {one.name: Loader(settings, one, self._veto, loaded) for one in settings.sources}

    async def _head_start(self, source: SourceSettings, kept: int) -> None:
        reading = self._first_readings[source.name]
        await asyncio.wait([reading], timeout=_HEAD_START.get(source.type, 0) + kept * _PER_KEPT)
        if follower := self._followers.get(source.name):
            await asyncio.wait([reading], timeout=follower.rows * _PER_ROW)

    async def _read(self, loader: Loader, allow_empty: bool, known: Iterable[str]) -> None:
        """Have a source read afresh, and followed from then on."""
        name, done = loader.source.name, asyncio.Event()
        if name not in self._followers:

            def post(step: Step) -> None:
                with self._lock:
                    if self._followers.get(name) is follower:
                        self._take(name, step)

            kinds = {"file": LineFollower, "sqlite": SqliteFollower}
            follower = self._followers[name] = (
                FolderFollower(loader, post, known)
                if loader.source.type == "folder"
                else kinds.get(loader.source.type, ListFollower)(loader, post)
            )
        answer = functools.partial(threads.post, asyncio.get_running_loop(), done.set)
        self._followers[name].ask(Request(loader, allow_empty, answer))
        seconds = loader.source.timeout / 1000 + _OVERDUE
        try:
            await asyncio.wait_for(done.wait(), seconds)
        except TimeoutError:
            message = f"is still being read after {seconds:g}s"

            def complain(reconciler: Reconciler) -> TaskChanges:
                return reconciler.flush() if done.is_set() else reconciler.fail(name, message)

            await _in_thread(lambda: self._take(name, complain))

    # In threads

    def _resume(self, kept: Mapping[str, Kept], loaders: Mapping[str, Loader]) -> TaskChanges:
        with self._lock:
            order = list(loaders)  # of two new definitions of a key, the earlier source's stays
            early = sorted(self._early or [], key=lambda pair: order.index(pair[0]))
            self._reconciler, self._early = (
                _replay(kept, loaders, [step for _, step in early]),
                None,
            )
            tasks, self._problems = self._reconciler.tasks, self._reconciler.problems()
            unsaved: dict[str, Kept | None] = dict.fromkeys(kept.keys() - tasks.keys())
            unsaved |= {key: now for key in tasks if (now := self._kept(key)) != kept.get(key)}
            self._last_good.save(unsaved)
            return TaskChanges(list(tasks.values()), (), self._problems)

    def _stock(self, sources: Iterable[str]) -> tuple[dict[str, Task], dict[str, list[str]]]:
        """The tasks, and the units of these sources."""
        with self._lock:
            units = {name: [unit for _, unit in self._reconciler.units(name)] for name in sources}
            return dict(self._reconciler.tasks), units

    def _revise(
        self, before: Mapping[str, Task], loaders: Mapping[str, Loader], earlier: Settings
    ) -> None:
        """Last good versions take on the new settings, and go if their source lost the right."""
        tasks = self._reconciler.tasks
        with self._lock:
            stale = {key: self._kept(key) for key, task in before.items() if tasks.get(key) is task}
        built = _build_again(stale, loaders)
        with self._lock:
            changes = {
                key: task
                for key, task in built.items()
                if tasks.get(key) is before[key] != task
                and (task or loaders[stale[key].source].source not in earlier.sources)
            }
            self._apply(lambda it: it.replace_last_good(changes))

    def _take(self, name: str, step: Step) -> None:
        with self._lock:
            if self._early is None:
                self._apply(step)
            else:
                self._early.append((name, step))

    def _apply(self, step: Step, always: bool = False) -> None:
        with self._lock:
            change = step(self._reconciler)
            if self._moving:
                change = change._replace(problems=self._problems)
            if always or change.updated or change.removed or change.problems != self._problems:
                self._problems = change.problems
                saved: dict[str, Kept | None] = dict.fromkeys(change.removed)
                self._last_good.save(saved | {it.key: self._kept(it.key) for it in change.updated})
                self._relay.send(change)

    def _kept(self, key: str) -> Kept:
        task = self._reconciler.tasks[key]
        return Kept(*self._reconciler.owner(key), task.enabled, task.written)


async def _in_thread(work: Callable[[], T]) -> T:
    with contextlib.closing(threads.ThreadPool("catalog")) as workers:
        return await workers.call(work)


def _replay(
    kept: Mapping[str, Kept], loaders: Mapping[str, Loader], steps: Sequence[Step]
) -> Reconciler:
    """The first readings, on top of what was loaded at the last stop."""

    def replay(remembered: Mapping[str, Kept], tasks: Mapping[str, Task | None]) -> Reconciler:
        reconciler = Reconciler()
        for key, one in remembered.items():
            reconciler.remember(key, (one.source, one.unit), tasks.get(key))
        for step in steps:
            step(reconciler)
        reconciler.flush()
        return reconciler

    # Building every last good version would double the cost of a start, and few are ever needed.
    kept = {key: one for key, one in kept.items() if one.source in loaders}
    trial = replay({}, {})
    needed = {
        key: one for key, one in kept.items() if trial.needs_last_good(key, (one.source, one.unit))
    }
    return replay(kept, _build_again(needed, loaders)) if needed else trial


def _build_again(kept: Mapping[str, Kept], loaders: Mapping[str, Loader]) -> dict[str, Task | None]:
    tasks: dict[str, Task | None] = {}
    for key, one in kept.items():
        try:
            task = loaders[one.source].build(Definition.unpack(one.written), again=True)
            tasks[key] = task if one.enabled or not task.enabled else as_disabled(task)
        except (ValueError, KeyError, TypeError):
            tasks[key] = None
    return tasks
