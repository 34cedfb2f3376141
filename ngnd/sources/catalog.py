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
from ngnd.sources.change_queue import ChangeQueue
from ngnd.sources.folder_poller import FolderPoller
from ngnd.sources.last_good import LastGoodStore, LastGoodVersion
from ngnd.sources.list_pollers import LineFilePoller, ListPoller, SqlitePoller
from ngnd.sources.loader import HostCheck, Loader
from ngnd.sources.poller import Publish, SourcePoller, SourceReload, SourceUpdate
from ngnd.system import threads

# How long a start waits for each type of source, before it runs on last good versions instead.
_STARTUP_WAIT_S = {"folder": 30.0, "file": 2.0, "sqlite": 2.0}
# Building last good versions takes time too, so a large source is worth a longer wait.
_STARTUP_WAIT_PER_LAST_GOOD_S = 0.000_03
_STARTUP_WAIT_PER_ROW_S = 0.000_3
_HUNG_AFTER_S = 20.0  # a read that is this far past its source's timeout is reported

T = TypeVar("T")
# The last argument is the source's units (a folder's files) whose tasks are loaded already.
PollerFactory = Callable[[Loader, Publish, Iterable[str]], SourcePoller]


def poller_for_type(loader: Loader, publish: Publish, known_units: Iterable[str]) -> SourcePoller:
    match loader.source.type:
        case "folder":
            return FolderPoller(loader, publish, known_units)
        case "file":
            return LineFilePoller(loader, publish)
        case "sqlite":
            return SqlitePoller(loader, publish)
        case _:
            return ListPoller(loader, publish)


class Catalog:
    """Runs a poller for each source, and merges what they read into changes to one set of tasks.

    Its methods are called on the running loop, and it reports changes there. Reading and
    reconciling are done in threads.

    The arguments after `why_cannot_run` are for an embedding program, which has a poller of its
    own, writes no file and confirms an empty source in another way.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        why_cannot_run: HostCheck,
        make_poller: PollerFactory = poller_for_type,
        make_reconciler: Callable[[], Reconciler] = Reconciler,
        store_last_good: bool = True,
        startup_wait_s: float | None = None,
    ) -> None:
        self._settings = settings
        self._why_cannot_run = why_cannot_run
        self._make_poller = make_poller
        self._make_reconciler = make_reconciler
        self._startup_wait_s = startup_wait_s
        self._last_good = LastGoodStore(settings.locations.state) if store_last_good else None
        self._changes = ChangeQueue()
        self._pollers: dict[str, SourcePoller] = {}
        self._first_reads: dict[str, asyncio.Task[None]] = {}
        self._reload_lock = asyncio.Lock()
        self._closed = False
        # While a reload replaces a source, its keys can be defined twice, which is no problem.
        self._replacing_sources = False
        self._lock = threading.RLock()  # guards what follows; the loop never takes it
        self._reconciler = make_reconciler()
        self._problems: Sequence[Problem] = []
        # By source name: the updates that arrive during `start`. None afterwards.
        self._startup_updates: list[tuple[str, SourceUpdate]] | None = []

    async def start(self, on_change: Callable[[TaskChanges], None]) -> None:
        """Call `on_change` with all the tasks before returning, and then with each change."""
        last_good = await _in_thread(self._last_good.load) if self._last_good else {}
        loaders = self._new_loaders()
        units: dict[str, list[str]] = {name: [] for name in loaders}
        for version in last_good.values():
            if version.source in units:
                units[version.source].append(version.unit)
        waits = []
        for name, loader in loaders.items():
            self._first_reads[name] = asyncio.create_task(self._read(loader, False, units[name]))
            waits.append(self._wait_for_first_read(loader.source, len(units[name])))
        await asyncio.gather(*waits)
        on_change(await _in_thread(lambda: self._finish_start(last_good, loaders)))
        self._changes.open(on_change)

    async def reload(self, settings: Settings | None = None, allow_empty: bool = False) -> None:
        """Read every source again, and return once the changes have been reported."""
        async with self._reload_lock:
            if self._closed:
                return
            old = self._settings
            new = self._settings = settings or old
            loaders = self._new_loaders()
            for source in old.sources:
                if source not in new.sources:
                    self._stop_polling(source.name)
            removed = [source.name for source in old.sources if source.name not in loaders]
            self._replacing_sources = bool(removed)
            unpolled = loaders.keys() - self._pollers.keys()
            old_tasks, units = await _in_thread(lambda: self._snapshot(unpolled))
            reads = [
                self._read(loader, allow_empty, units.get(name, ()))
                for name, loader in loaders.items()
            ]
            await asyncio.gather(*reads)

            def finish() -> None:
                for name in removed:
                    self._apply(functools.partial(Reconciler.drop, source=name))
                self._replacing_sources = False
                if new != old:
                    self._rebuild_unread_tasks(old_tasks, loaders, old)
                self._apply(Reconciler.flush, always_report=True)

            await _in_thread(finish)
            reported = asyncio.Event()
            self.call_when_reported(reported.set)
            await reported.wait()

    def call_when_reported(self, callback: Callable[[], None]) -> None:
        """Call this on the loop once every change so far has been reported. Any thread may ask."""
        self._changes.call_when_delivered(callback)

    def health_errors(self) -> list[str]:
        return self._last_good.health_errors if self._last_good else []

    def close(self) -> None:
        """Stop polling, and report nothing more. A second call changes nothing."""
        self._closed = True
        for name in self._pollers.keys() | self._first_reads.keys():
            self._stop_polling(name)
        self._changes.close()
        if self._last_good:
            self._last_good.close()

    def _new_loaders(self) -> dict[str, Loader]:
        def loaded_task(key: str) -> Task | None:
            return self._reconciler.tasks.get(key)

        return {
            source.name: Loader(self._settings, source, self._why_cannot_run, loaded_task)
            for source in self._settings.sources
        }

    async def _wait_for_first_read(self, source: SourceSettings, last_good_count: int) -> None:
        read = self._first_reads[source.name]
        wait_s = self._startup_wait_s or _STARTUP_WAIT_S.get(source.type, 0)
        await asyncio.wait([read], timeout=wait_s + last_good_count * _STARTUP_WAIT_PER_LAST_GOOD_S)
        if poller := self._pollers.get(source.name):
            await asyncio.wait([read], timeout=poller.row_count * _STARTUP_WAIT_PER_ROW_S)

    async def _read(self, loader: Loader, allow_empty: bool, known_units: Iterable[str]) -> None:
        """Have a source read in full, and polled from then on."""
        if self._closed:
            return
        name = loader.source.name
        poller = self._pollers.get(name) or self._add_poller(loader, known_units)
        done = asyncio.Event()
        set_done = functools.partial(threads.post, asyncio.get_running_loop(), done.set)
        poller.request_reload(SourceReload(loader, allow_empty, set_done))
        timeout_s = loader.source.timeout / 1000 + _HUNG_AFTER_S

        def report_hung(reconciler: Reconciler) -> TaskChanges:
            if done.is_set():
                return reconciler.flush()
            return reconciler.fail(name, f"is still being read after {timeout_s:g}s")

        try:
            await asyncio.wait_for(done.wait(), timeout_s)
        except TimeoutError:
            await _in_thread(lambda: self._receive(name, report_hung))

    def _add_poller(self, loader: Loader, known_units: Iterable[str]) -> SourcePoller:
        name = loader.source.name

        def publish(update: SourceUpdate) -> None:
            with self._lock:
                if self._pollers.get(name) is poller:  # a stopped one may still finish a read
                    self._receive(name, update)

        poller = self._pollers[name] = self._make_poller(loader, publish, known_units)
        return poller

    def _stop_polling(self, name: str) -> None:
        if first_read := self._first_reads.pop(name, None):
            first_read.cancel()
        if poller := self._pollers.pop(name, None):
            poller.stop()

    # The methods below are called in threads.

    def _finish_start(
        self, last_good: Mapping[str, LastGoodVersion], loaders: Mapping[str, Loader]
    ) -> TaskChanges:
        """Merge the first reads with the last good versions, and return all the tasks."""
        with self._lock:
            # Of two new definitions of one key, the one in the earlier source is loaded.
            source_order = list(loaders)
            received = self._startup_updates or []
            received.sort(key=lambda pair: source_order.index(pair[0]))
            self._reconciler = self._replay(last_good, loaders, [update for _, update in received])
            self._startup_updates = None
            self._problems = self._reconciler.problems()
            tasks = self._reconciler.tasks
            if self._last_good:
                unsaved: dict[str, LastGoodVersion | None] = dict.fromkeys(
                    last_good.keys() - tasks.keys()
                )
                for key in tasks:
                    if (version := self._version_of(key)) != last_good.get(key):
                        unsaved[key] = version
                self._last_good.save(unsaved)
            rejections = self._reconciler.rejections(self._problems)
            return TaskChanges(list(tasks.values()), (), self._problems, rejections)

    def _replay(
        self,
        last_good: Mapping[str, LastGoodVersion],
        loaders: Mapping[str, Loader],
        updates: Sequence[SourceUpdate],
    ) -> Reconciler:
        """A reconciler that has these updates on top of what was loaded at the last stop."""

        def replay(
            versions: Mapping[str, LastGoodVersion], tasks: Mapping[str, Task | None]
        ) -> Reconciler:
            reconciler = self._make_reconciler()
            for key, version in versions.items():
                reconciler.remember(key, (version.source, version.unit), tasks.get(key))
            for update in updates:
                update(reconciler)
            reconciler.flush()
            return reconciler

        # Building every last good version would double the cost of a start, and few are ever
        # needed. A trial without them shows which.
        trial = replay({}, {})
        usable = {key: version for key, version in last_good.items() if version.source in loaders}
        needed = {
            key: version
            for key, version in usable.items()
            if trial.needs_last_good(key, (version.source, version.unit))
        }
        return replay(usable, _build_tasks(needed, loaders)) if needed else trial

    def _snapshot(self, sources: Iterable[str]) -> tuple[dict[str, Task], dict[str, list[str]]]:
        """A copy of all the tasks, and the units of these sources."""
        with self._lock:
            units = {name: [unit for _, unit in self._reconciler.units(name)] for name in sources}
            return dict(self._reconciler.tasks), units

    def _rebuild_unread_tasks(
        self, old_tasks: Mapping[str, Task], loaders: Mapping[str, Loader], old_settings: Settings
    ) -> None:
        """Apply new settings to the last good versions that a reload did not replace.

        One that can no longer be built is removed only if its own source's settings changed, as
        the source may have lost the right to define it.
        """
        tasks = self._reconciler.tasks
        with self._lock:
            unread = {
                key: self._version_of(key)
                for key, task in old_tasks.items()
                if tasks.get(key) is task
            }
        rebuilt = _build_tasks(unread, loaders)
        with self._lock:
            revised = {}
            for key, task in rebuilt.items():
                if tasks.get(key) is not old_tasks[key] or task == old_tasks[key]:
                    continue
                if task or loaders[unread[key].source].source not in old_settings.sources:
                    revised[key] = task
            self._apply(lambda reconciler: reconciler.replace_last_good(revised))

    def _receive(self, source_name: str, update: SourceUpdate) -> None:
        with self._lock:
            if self._startup_updates is None:
                self._apply(update)
            else:
                self._startup_updates.append((source_name, update))

    def _apply(self, update: SourceUpdate, always_report: bool = False) -> None:
        with self._lock:
            change = update(self._reconciler)
            if self._replacing_sources:
                change = change._replace(problems=self._problems)
            differs = change.updated or change.removed or change.problems != self._problems
            if not (differs or always_report):
                return
            self._problems = change.problems
            if self._last_good:
                versions: dict[str, LastGoodVersion | None] = dict.fromkeys(change.removed)
                versions |= {task.key: self._version_of(task.key) for task in change.updated}
                self._last_good.save(versions)
            self._changes.put(change)

    def _version_of(self, key: str) -> LastGoodVersion:
        """A loaded task, in the form in which last good versions are stored."""
        task = self._reconciler.tasks[key]
        source, unit = self._reconciler.owner(key)
        return LastGoodVersion(source, unit, task.enabled, task.packed_definition)


async def _in_thread(function: Callable[[], T]) -> T:
    with contextlib.closing(threads.ThreadPool("catalog")) as pool:
        return await pool.call(function)


def _build_tasks(
    versions: Mapping[str, LastGoodVersion], loaders: Mapping[str, Loader]
) -> dict[str, Task | None]:
    """Tasks from last good versions, with None for those that the settings no longer allow."""
    tasks: dict[str, Task | None] = {}
    for key, version in versions.items():
        try:
            task = loaders[version.source].build(Definition.unpack(version.written), last_good=True)
            tasks[key] = as_disabled(task) if task.enabled and not version.enabled else task
        except (ValueError, KeyError, TypeError):
            tasks[key] = None
    return tasks
