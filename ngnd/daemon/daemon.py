"""The scheduler as a process: its control socket, metrics, journal entries and alerts."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ngnd
from ngnd.api.caller import Caller
from ngnd.api.handlers import RequestDispatcher
from ngnd.api.messages import (
    EmptyReply,
    HandOverRequest,
    JobSetupReply,
    JobSetupRequest,
    QueueReply,
    QueueRequest,
    ReloadReply,
    ReloadRequest,
    RunCodeRequest,
    RunCreatedReply,
    StatusReply,
    StatusRequest,
    StopRequest,
)
from ngnd.core import words
from ngnd.core.events import EventListener
from ngnd.core.problem import Problem, RefusedError
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.daemon import live, setup
from ngnd.daemon.control import ControlServer
from ngnd.daemon.draft import draft_task
from ngnd.daemon.health_file import HealthErrorFile
from ngnd.daemon.job_setup import describe_job
from ngnd.daemon.journal_entries import JournalEntries
from ngnd.daemon.metrics_endpoint import MetricsEndpoint
from ngnd.daemon.queue_requests import serve_queue_request
from ngnd.daemon.reporting import DaemonReporter
from ngnd.daemon.status_line import StatusLine
from ngnd.executor.host import HostCapabilities
from ngnd.executor.pool import SupervisorPool
from ngnd.executor.supervised import SupervisedExecutor
from ngnd.notify.notifier import Notifier
from ngnd.scheduler.config import SchedulerConfig
from ngnd.scheduler.scheduler import Scheduler
from ngnd.scheduler.selection import task_matcher
from ngnd.scheduler.state_dir import StateDir
from ngnd.sources.catalog import Catalog
from ngnd.sources.grants import folders_by_uid
from ngnd.sources.last_good_settings import save_last_good, settings_problem
from ngnd.sources.settings_file import load_settings
from ngnd.system import clock, memory, service

log = logging.getLogger("ngnd")

DEFAULT_MAX_RUNNING = 2000  # each run costs a supervisor process
ADOPTION_TIMEOUT_S = 5  # for the last scheduler's runs to report
IDLE_EXIT_S = 2  # an on-demand scheduler exits when it has been idle for this long
SETTINGS_THAT_NEED_RESTART = ("db_path", "executor", "coordinator", "labels", "port")


@dataclass(frozen=True, slots=True, kw_only=True)
class DaemonMode:
    """What the command that started the daemon wants of it."""

    schedule: str | bool = True  # all tasks, those that match a pattern, or none (on demand)
    fixed_tasks: Sequence[Task] = ()  # if there are any, no source is read
    listeners: Sequence[EventListener] = ()
    on_ready: Callable[[StatusReply, str | None], None] | None = None  # also gets the live URL

    @property
    def on_demand(self) -> bool:
        return self.schedule is False


class Daemon:
    """Owns a `Scheduler`, and connects it to systemd, the settings file and other processes."""

    def __init__(
        self,
        settings: Settings,
        mode: DaemonMode,
        state_dir: StateDir,
        host: HostCapabilities,
        pool: SupervisorPool,
    ) -> None:
        self.settings = settings
        self.host = host
        self._mode = mode
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._started_at = self._settings_read_at = clock.now()
        self._stop_requested = asyncio.Event()
        self._draining = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._reload_lock = asyncio.Lock()
        self._executor = SupervisedExecutor(host, setup.executor_config(settings), pool)
        storage = setup.storage_config(settings, state_dir, host.executor)
        self.scheduler = scheduler = Scheduler(
            SchedulerConfig(
                executor=self._executor,
                storage=storage,
                adoption_timeout_s=ADOPTION_TIMEOUT_S,
                retention=settings.retention,
                max_running=settings.max_running or DEFAULT_MAX_RUNNING,
                is_scheduled=_scheduled_tasks(mode, settings),
                labels=settings.labels,
            )
        )
        self._notifier = Notifier(settings, scheduler.host_name, scheduler.task)
        scheduler.add_health_check(self._notifier.health_errors)
        error_file = HealthErrorFile(settings, scheduler, storage.reader_gid)
        self._status_line = StatusLine(scheduler, error_file.refresh)
        self._metrics = MetricsEndpoint(scheduler.health_errors, self._status_line.send_soon)
        scheduler.add_health_check(self._metrics.health_errors)
        self._dispatcher = self._request_dispatcher()
        self._dispatcher.grants.folders_by_uid = folders_by_uid(settings)
        shared_history = settings.db_path if settings.locations.root is None else None
        self._control = ControlServer(
            settings.locations.socket, self._dispatcher, self.check_idle, shared_history
        )
        self._reporter = DaemonReporter(self._notifier, self._status_line, self.check_idle)
        scheduler.observer = self._reporter

    async def serve(self) -> None:
        """Run until `stop`, or until a drain has finished."""
        scheduler = self.scheduler
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(self._executor.close)
            cleanup.callback(self._notifier.close)
            self._add_listeners(cleanup)
            cleanup.push_async_callback(scheduler.close)
            if self.settings.coordinator:
                scheduler.join_fleet(self.settings.coordinator)
            live_url = self._start_http_servers(cleanup)
            await self._load_tasks()
            _keep_as_last_good(self.settings)
            await scheduler.recover()
            for run in scheduler.open_runs():
                if run.status == "running":
                    self._notifier.adopted(run)
            await scheduler.flush()
            self._control.bind()
            cleanup.callback(self._control.close)
            self._status_line.ready()  # before the first scope: systemd orders those after us
            scheduler.start()
            self._status_line.send()
            await scheduler.flush()
            self._control.start()
            if self._mode.on_ready:
                self._mode.on_ready(self._status(), live_url)
            self.check_idle()
            gc.freeze()  # what is loaded by now stays, so collections need not pause to scan it
            memory.release_free_memory()
            await self._stop_requested.wait()
            service.notify(STOPPING=1)
            scheduler.halt(cancel_waiting=False)
            self._executor.stop_listening()
            await scheduler.flush()

    def _add_listeners(self, cleanup: contextlib.AsyncExitStack) -> None:
        if self._executor.config.journal:
            entries = JournalEntries()
            self.scheduler.add_listener(entries)
            self._reporter.on_events = entries.add_events
            cleanup.callback(entries.close)
        for listener in (
            self._notifier,
            self._status_line,
            *self._mode.listeners,
        ):
            self.scheduler.add_listener(listener)

    def _start_http_servers(self, cleanup: contextlib.AsyncExitStack) -> str | None:
        """Serve the metrics and a project's live endpoint. Returns the latter's URL."""
        if self._mode.on_demand or self._mode.fixed_tasks:
            return None
        self._metrics.start(self.settings)
        cleanup.callback(self._metrics.close)
        if self.settings.port is None:
            return None
        url, stop_live = live.start(self.settings)
        cleanup.callback(stop_live)
        return url

    async def _load_tasks(self) -> None:
        if not self._mode.fixed_tasks:
            if self.settings.problem:
                self.scheduler.set_settings_problems([self.settings.problem])
            await self.scheduler.load_sources(
                Catalog(self.settings, why_cannot_run=self.host.why_cannot_run)
            )
            return
        for task in self._mode.fixed_tasks:
            if reason := self.host.why_cannot_run(task):
                raise RefusedError(reason)
        self.scheduler.load_tasks(self._mode.fixed_tasks)

    # Requests

    def _request_dispatcher(self) -> RequestDispatcher:
        """The requests of any scheduler, and those that only a daemon can serve."""
        dispatcher = RequestDispatcher(self.scheduler, self.settings.locations.root)
        dispatcher.register(StatusRequest, self._handle_status)
        dispatcher.register(ReloadRequest, self._handle_reload)
        dispatcher.register(RunCodeRequest, self._handle_run_code)
        dispatcher.register(JobSetupRequest, self._handle_job_setup)
        dispatcher.register(QueueRequest, self._handle_queue)
        dispatcher.register(StopRequest, self._handle_stop)
        dispatcher.register(HandOverRequest, self._handle_hand_over)
        return dispatcher

    async def _handle_status(self, request: StatusRequest, caller: Caller) -> StatusReply:
        return self._status()

    async def _handle_reload(self, request: ReloadRequest, caller: Caller) -> ReloadReply:
        await self.reload(allow_empty=request.allow_empty)
        return ReloadReply(task_count=len(self.scheduler.tasks()), problems=self.scheduler.problems)

    async def _handle_run_code(self, request: RunCodeRequest, caller: Caller) -> RunCreatedReply:
        task = await asyncio.to_thread(draft_task, request.code, self.settings)
        if reason := self.host.why_cannot_run(task):
            raise RefusedError(reason)
        run_id = self.scheduler.run_draft(task).id
        self.scheduler.record_events([caller.event("trigger", task.key, "unsaved code", run_id)])
        await self.scheduler.flush()
        return RunCreatedReply(run_id=run_id)

    async def _handle_job_setup(self, request: JobSetupRequest, caller: Caller) -> JobSetupReply:
        await self.scheduler.sync_sources()  # whoever is debugging a task has often just edited it
        return describe_job(
            await self.scheduler.require_runnable_task(request.task),
            request.step,
            self._executor.config,
            self.host,
            open_files=self._pool.open_files_limit,
            on_demand=self._mode.on_demand,
        )

    async def _handle_queue(self, request: QueueRequest, caller: Caller) -> QueueReply:
        setup = await self._handle_job_setup(JobSetupRequest(task=request.task), caller)
        return await serve_queue_request(request, self.scheduler, setup)

    async def _handle_stop(self, request: StopRequest, caller: Caller) -> EmptyReply:
        self.drain()
        return EmptyReply()

    async def _handle_hand_over(self, request: HandOverRequest, caller: Caller) -> EmptyReply:
        self.stop()
        return EmptyReply()

    def _status(self) -> StatusReply:
        return StatusReply(
            pid=os.getpid(),
            host=self.scheduler.host_name,
            executor=self.host.executor,
            started_at=self._started_at,
            settings_read_at=self._settings_read_at,
            version=ngnd.__version__,
            schedule=self._mode.schedule,
            health_errors=self.scheduler.health_errors(),
        )

    async def reload(self, *, allow_empty: bool = False) -> None:
        """Read the settings file and every source again."""
        if not self._mode.fixed_tasks:
            async with self._reload_lock:
                self.scheduler.set_settings_problems(await self._reload_settings())
                await self.scheduler.sync_sources(self.settings, allow_empty=allow_empty)
        await self.scheduler.flush()
        self._status_line.send()

    async def _reload_settings(self) -> list[Problem]:
        """Apply as much of the settings file as can be, and return what could not."""
        old, path = self.settings, self.settings.locations.settings
        self._settings_read_at = clock.now()
        try:
            new = await asyncio.to_thread(load_settings, old.locations)
            if new.metrics_listen != old.metrics_listen and self._mode.schedule:
                self._metrics.move(new)
        except RefusedError as error:
            return [settings_problem(old.locations, "the old settings stay", error)]
        await asyncio.to_thread(_keep_as_last_good, new)
        self._dispatcher.grants.folders_by_uid = await asyncio.to_thread(folders_by_uid, new)
        held_back = {
            name: getattr(old, name)
            for name in SETTINGS_THAT_NEED_RESTART
            if getattr(old, name) != getattr(new, name)
        }
        self.settings = new = replace(new, **held_back)
        self._executor.config = setup.executor_config(new)
        self._notifier.configure(new)
        self.scheduler.reconfigure(
            retention=new.retention, max_running=new.max_running or DEFAULT_MAX_RUNNING
        )
        return [Problem(path, None, name, "this change needs a restart") for name in held_back]

    # Stopping

    def stop(self) -> None:
        """Stop now. Runs go on, for the next scheduler to adopt."""
        self._stop_requested.set()

    def drain(self, *, kill: bool = False) -> None:
        """Stop once the runs are over. Asked a second time, kill them."""
        running = sum(run.status == "running" for run in self.scheduler.open_runs())
        if self._draining or kill:
            self.scheduler.kill_all("the scheduler was interrupted")
        elif running:
            log.info("waiting for %s to end; interrupt again to kill", words.count(running, "run"))
        self._draining = True
        self.scheduler.halt(cancel_waiting=True)
        self.check_idle()

    def check_idle(self) -> None:
        """A run or a request has ended: a draining or on-demand daemon may now be done."""
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._draining:
            self._stop_if_idle()
        elif self._mode.on_demand:
            self._idle_timer = self._loop.call_later(IDLE_EXIT_S, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if self.scheduler.open_runs():
            return
        if self._draining or not self._control.client_count:
            self.stop()


def _keep_as_last_good(settings: Settings) -> None:
    try:
        save_last_good(settings)
    except OSError as error:  # a full disk must stop no job
        log.error("cannot keep a last good version of the settings: %s", error.strerror)


def _scheduled_tasks(mode: DaemonMode, settings: Settings) -> Callable[[Task], bool]:
    """The test of whether a task fires by itself in this mode."""
    if isinstance(mode.schedule, str):
        return task_matcher(mode.schedule, settings.locations.root)
    return lambda task: not mode.on_demand
