"""The scheduler's parts, put together."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import ngnd
from ngnd.core.definitions.reconcile import Change
from ngnd.core.events import EventListener
from ngnd.core.problem import Problem, RefusedError
from ngnd.core.run import Pause
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.daemon import state_dir
from ngnd.daemon.control import Control, task_matcher
from ngnd.daemon.journal_entries import JournalEntries
from ngnd.daemon.status_line import StatusLine
from ngnd.engine.engine import Engine
from ngnd.engine.loop import Loop
from ngnd.engine.state import EngineContext
from ngnd.executor.host import HostCapabilities
from ngnd.executor.pool import SupervisorPool
from ngnd.executor.supervised import SupervisedExecutor
from ngnd.notify.notifier import Notifier
from ngnd.sources.catalog import Catalog
from ngnd.sources.settings_file import load_settings
from ngnd.store.sqlite_store import SqliteStore
from ngnd.system import clock, memory, service
from ngnd.system.identity import boot_id

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.fleet.coordinator import DatabaseCoordinator

log = logging.getLogger("ngnd")

MAX_RUNNING = 2000  # unless the settings say otherwise: each run costs a supervisor
ADOPTION = 5  # seconds for the last scheduler's runs to report
IDLE = 2  # seconds after which an on-demand scheduler exits
NEED_RESTART = ("db_path", "executor", "coordinator", "port")


@dataclass(frozen=True, slots=True, kw_only=True)
class DaemonMode:
    schedule: str | bool = True  # all tasks, those that match a pattern, or none
    extra: Sequence[Task] = ()  # in place of the sources' tasks
    listeners: Sequence[EventListener] = ()
    on_ready: Callable[[Message], None] | None = None


class Daemon:
    def __init__(
        self, settings: Settings, role: DaemonMode, host: HostCapabilities, pool: SupervisorPool
    ) -> None:
        self.settings, self.host, self._role = settings, host, role
        self.problems: list[Problem] = []
        self._loop = asyncio.get_running_loop()
        self._started_at, self._name, boot = clock.now(), socket.gethostname(), boot_id()
        self._settings_read_at = self._started_at
        self._finished = asyncio.Event()
        self._draining = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._settings_problems: list[Problem] = []
        self._reloading = asyncio.Lock()
        self._stop_metrics: Callable[[], None] = lambda: None
        self._coordinator: DatabaseCoordinator | None = None
        self.store = SqliteStore(
            os.path.join(settings.locations.state, "ledger.sqlite"),
            state_dir.history_file(settings, self._name, host.executor),
            settings.retention,
            boot,
        )
        self.store.on_health_error = self._storage_health_error
        self._executor = SupervisedExecutor(host, state_dir.executor_config(settings), pool)
        left, pattern = self.store.memory, role.schedule
        context = EngineContext(
            now=clock.now,
            executor=self._executor,
            store=self.store,
            host=self._name,
            max_running=settings.max_running or MAX_RUNNING,
            boot=boot,
            last_id=left.last_id,
            task_states=left.task_states,
            pauses=left.pauses,
        )
        chosen = (
            task_matcher(pattern, settings.locations.root) if isinstance(pattern, str) else None
        )
        self.engine = Engine(context, chosen or (lambda task: bool(pattern)))
        self.engine.on_idle = self.idle
        self._notifier = Notifier(settings, self._name)
        self._status = StatusLine(self.engine, state_dir.posting(settings, self.health_errors))
        self._control = Control(self)
        self._catalog = Catalog(settings, changed=self._changed, veto=host.veto)
        notifier = cast(EventListener, self._notifier)
        context.listeners = [notifier, self._status, self._control, *role.listeners]

    async def serve(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._executor.close)
            stack.callback(self._notifier.close)
            stack.push_async_callback(self.store.close)
            live_url = self._open_doors(stack)
            await self._take_over(stack)
            await self.store.settled()
            self._control.bind()
            stack.callback(self._control.close)
            self._status.ready()  # before the first scope: systemd orders those after us
            stack.callback(Loop(self.engine).close)
            left, context = self.store.memory, self.engine.context
            self.engine.begin(new_boot=left.boot not in ("", context.boot))
            left.runs.clear()
            self._status.send()
            await self.store.settled()
            await self._control.open()
            if self._role.on_ready:
                self._role.on_ready(self.status() | {"live_url": live_url})
            self.idle()
            gc.freeze()  # what is loaded by now stays, and no collection need stop to look at it
            memory.release_free_memory()
            await self._finished.wait()
            service.notify(STOPPING=1)
            self.engine.halt(call_off=False)
            self._executor.stop_listening()
            await self.store.settled()

    def _open_doors(self, stack: contextlib.AsyncExitStack) -> str | None:
        context = self.engine.context
        if self._executor.config.journal:
            entries = JournalEntries()
            context.listeners = [entries, *context.listeners]
            self._executor.on_wake = entries.flush  # so that a start comes before its output
            stack.callback(entries.close)
        if self.settings.coordinator:
            self._join_fleet(self.settings.coordinator, stack)
        if self._role.schedule is False or self._role.extra:
            return None
        self._serve_metrics(self.settings)
        stack.callback(lambda: self._stop_metrics())
        if self.settings.port is None:
            return None
        from ngnd.daemon import live

        url, stop = live.start(self.settings)
        stack.callback(stop)
        return url

    def _serve_metrics(self, settings: Settings) -> None:
        stop = self._stop_metrics
        if settings.metrics_listen:
            from ngnd.daemon import metrics_server

            self._stop_metrics = metrics_server.start(settings, self.health_errors)
        else:
            self._stop_metrics = lambda: None
        stop()

    def _join_fleet(self, url: str, stack: contextlib.AsyncExitStack) -> None:
        from ngnd.fleet import open_coordinator

        settings, engine = self.settings, self.engine

        def learn(key: str, failures: int, last_success_at: int | None) -> None:
            if task_state := engine.learn(key, failures, last_success_at):
                self._notifier.learned(key, task_state)

        def kill(run_id: int) -> None:
            engine.kill(run_id=run_id, detail="killed from another host")

        coordinator = engine.context.coordinator = self._coordinator = open_coordinator(
            url, host=self._name, state=settings.locations.state, retention=settings.retention
        )
        coordinator.on_task_state, coordinator.on_kill = learn, kill
        coordinator.on_lost = self._notifier.lost
        coordinator.on_health_error = lambda text: self._notifier.health_error(text, "coordinator")
        coordinator.on_pause = lambda key, pause: self._apply_pauses([key], pause)
        stack.callback(coordinator.close)
        stack.push_async_callback(coordinator.flush)

    async def _take_over(self, stack: contextlib.AsyncExitStack) -> None:
        """Load the tasks, and find the runs that the last scheduler left."""
        if self._role.extra:
            vetoes = [reason for task in self._role.extra if (reason := self.host.veto(task))]
            if vetoes:
                raise RefusedError(vetoes[0])
            self.engine.update(self._role.extra)
        else:
            stack.callback(self._catalog.close)
            await self._catalog.start()
        self.engine.recover(self.store.memory.runs, self._executor)
        await self._executor.adopted(ADOPTION)
        if self._coordinator:
            self._coordinator.resume(attempt.fire_id for attempt in self.engine.open)

    # What changes while it runs

    def _changed(self, change: Change) -> None:
        self.engine.update(change.updated, change.removed)
        self._report([*self._settings_problems, *change.problems])

    def _report(self, problems: list[Problem]) -> None:
        self._notifier.problems(problems)
        if problems == self.problems:
            self._status.stale()
            return
        known = set(self.problems)
        for problem in problems:
            if problem not in known:
                log.error("%s", problem)
        for file in sorted({old.file for old in known} - {new.file for new in problems}):
            log.info("%s: the problem is gone", file)
        self.problems = self._status.problems = problems
        self.store.problems(problems)
        self._status.send()

    def _storage_health_error(self) -> None:
        text = "; ".join(self.store.health_errors.values()) or None
        log.log(logging.ERROR if text else logging.INFO, text or "the history can be written again")
        self._notifier.health_error(text)
        self._status.send()

    async def reload(self, *, allow_empty: bool = False) -> None:
        async with self._reloading:
            if not self._role.extra:
                await self._reload_settings()
                await self._catalog.reload(self.settings, allow_empty)
        await self.store.settled()
        self._status.send()

    async def reload_sources(self) -> None:
        async with self._reloading:
            if not self._role.extra:
                await self._catalog.reload(self.settings)

    async def _reload_settings(self) -> None:
        old, self._settings_read_at = self.settings, clock.now()
        try:
            new = await asyncio.to_thread(load_settings, old.locations)
            if new.metrics_listen != old.metrics_listen and self._role.schedule:
                self._serve_metrics(new)
        except RefusedError as error:
            why = str(error).removeprefix(old.locations.settings).lstrip(": ")
            self._settings_problems = [
                Problem(old.locations.settings, None, None, f"the old settings stay: {why}")
            ]
            return
        fixed = {
            name: was for name in NEED_RESTART if (was := getattr(old, name)) != getattr(new, name)
        }
        self._settings_problems = [
            Problem(old.locations.settings, None, name, "this change takes a restart")
            for name in fixed
        ]
        self.settings = new = replace(new, **fixed)
        self._executor.config = state_dir.executor_config(new)
        self.store.history.policy = new.retention
        if self._coordinator:
            self._coordinator.pruning.policy = new.retention
        self._notifier.configure(new)
        self.engine.limit(new.max_running or MAX_RUNNING)

    async def set_pauses(self, keys: Sequence[str], pause: Pause | None) -> None:
        self._apply_pauses(keys, pause)
        for key in keys if self._coordinator else ():
            assert self._coordinator
            self._coordinator.pause(key, pause)
        await self.store.settled()

    def _apply_pauses(self, keys: Sequence[str], pause: Pause | None) -> None:
        if pause is None:
            self.engine.resume(keys)
        else:
            for key in keys:
                self.engine.pause(key, pause)
        self._status.send()

    def health_errors(self) -> list[str]:
        fleet = self._coordinator.health_errors() if self._coordinator else []
        return [*self.store.health_errors.values(), *self._notifier.health_errors(), *fleet]

    def status(self) -> Message:
        return {
            "pid": os.getpid(),
            "host": self._name,
            "executor": self.host.executor,
            "started_at": self._started_at,
            "settings_read_at": self._settings_read_at,
            "version": ngnd.__version__,
            "schedule": self._role.schedule,
            "troubles": self.health_errors(),
        }

    # Stopping

    def leave(self) -> None:
        """Stop now. Runs go on, for the next scheduler to adopt."""
        self._finished.set()

    def drain(self, *, kill: bool = False) -> None:
        """Stop once the runs are over. Asked a second time, kill them."""
        if self._draining or kill:
            self.engine.kill(detail="the scheduler was interrupted")
        elif running := sum(attempt.run.status == "running" for attempt in self.engine.open):
            log.info("waiting for %d running; interrupt again to kill", running)
        self._draining = True
        self.engine.halt(call_off=True)
        self.idle()

    def idle(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._draining:
            self._leave_if_idle()
        elif self._role.schedule is False:
            self._idle_timer = self._loop.call_later(IDLE, self._leave_if_idle)

    def _leave_if_idle(self) -> None:
        if not self.engine.open and (self._draining or not self._control.clients):
            self.leave()
