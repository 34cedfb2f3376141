"""A `Schedule` between its start and its stop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import Iterable

from ngnd.core import words
from ngnd.core.definitions.reconcile import Reconciler
from ngnd.core.problem import SOURCE_KEY, Problem, RefusedError
from ngnd.core.task import HandlerTarget
from ngnd.core.timing import Instant
from ngnd.embed.callbacks import BackgroundTasks, CallResult
from ngnd.embed.components import instantiate
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.control import ScheduleControl
from ngnd.embed.custom_coordinator import CustomCoordinator
from ngnd.embed.definitions import DefinitionWriter
from ngnd.embed.executor import EmbeddedExecutor
from ngnd.embed.one_offs import OneOffCoordinator
from ngnd.embed.poller import ProgramSourcePoller
from ngnd.embed.reporter import ProgramReporter
from ngnd.embed.source import ProgramSource
from ngnd.embed.table_poller import TablePoller
from ngnd.embed.types import ScheduleStatus, to_datetime
from ngnd.scheduler.config import SchedulerConfig, StorageConfig
from ngnd.scheduler.health import scheduled_task_facts, scheduler_health
from ngnd.scheduler.scheduler import Scheduler
from ngnd.scheduler.state_dir import StateDir
from ngnd.sources.catalog import Catalog
from ngnd.sources.loader import Loader
from ngnd.sources.poller import Publish, SourcePoller
from ngnd.system import clock

FIRST_READ_WAIT_S = 10.0  # after this, start() returns and the read goes on without it
ADOPTION_TIMEOUT_S = 3.0
STALLED_AFTER_MS = 30_000
_REPORT_WAIT_S = 1.0  # start() and sync() wait this long for `on_error` to hear of their read
_STOPPED_DETAIL = "the schedule was stopped"


class RunningSchedule:
    """Connects a `Scheduler` to a program's source, handlers, hooks and coordinator."""

    def __init__(self, options: ScheduleOptions, writer: DefinitionWriter | None) -> None:
        self.running = False
        self.pid = os.getpid()
        self._options = options
        self._cleanup = contextlib.AsyncExitStack()
        self._background = BackgroundTasks()
        self._executor = EmbeddedExecutor(options)
        self._source = ProgramSource(options, self._executor.why_cannot_run)
        self._writer = writer
        self._one_offs: OneOffCoordinator | None = None
        self._cleanup.callback(self._background.close)
        self._cleanup.callback(self._executor.close)
        self._cleanup.push_async_callback(self._source.close)
        self._last_sync: tuple[Instant, bool] | None = None  # when, and whether it succeeded
        self._reported_problems: set[Problem] = set()
        self._latest_report: asyncio.Task[None] | None = None

    # Starting

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException:
            await self._close()
            raise

    async def _start(self) -> None:
        options, source = self._options, self._source
        await source.open()
        self._executor.bind_handlers(vars(source.context))
        if options.executor == "scope" or options.history:
            await self._background.threads.call(self._executor.probe_host)
        hooks = options.hook(source.context).functions
        self._reporter = ProgramReporter(options, hooks, self._background)
        self._scheduler = scheduler = Scheduler(
            SchedulerConfig(
                executor=self._executor,
                storage=self._open_storage(options.history) if options.history else None,
                adoption_timeout_s=ADOPTION_TIMEOUT_S,
                tick_step_ms=options.tick_step_ms,
                busy_wait=False,  # the loop is the program's
            )
        )
        self._cleanup.push_async_callback(scheduler.close)
        scheduler.add_listener(self._reporter)
        if isinstance(options.coordinator, str):
            scheduler.join_fleet(options.coordinator)
            assert scheduler.fleet
            scheduler.fleet.runs_inside = lambda task: isinstance(task.target, HandlerTarget)
        elif options.coordinator is not None:
            own = instantiate(options.coordinator, source.context)
            scheduler.use_coordinator(CustomCoordinator(own, self._background, self._reporter))
        if self._writer:
            self._claim_one_offs(self._writer)
        url = options.coordinator if isinstance(options.coordinator, str) else None
        self.control = ScheduleControl(scheduler, self._reporter, url)
        self._catalog = Catalog(
            source.settings,
            why_cannot_run=self._executor.why_cannot_run,
            make_poller=self._make_poller,
            make_reconciler=lambda: Reconciler(how_to_allow_empty="sync(allow_empty=True)"),
            store_last_good=False,
            startup_wait_s=FIRST_READ_WAIT_S,
        )
        self.running = True
        await scheduler.load_sources(self._catalog)
        await self._wait_for_report()
        await scheduler.recover()
        scheduler.start()

    def _claim_one_offs(self, writer: DefinitionWriter) -> None:
        self._one_offs = one_offs = OneOffCoordinator(
            writer.table, lambda: self._table_poller, self._scheduler, self._reporter.report_lost
        )
        self._cleanup.callback(setattr, writer, "poller", None)
        self._cleanup.push_async_callback(self._background.threads.call, writer.table.close)
        self._cleanup.push_async_callback(one_offs.close)
        self._scheduler.use_one_off_coordinator(one_offs)
        self._scheduler.add_health_check(one_offs.health_errors)

    def _open_storage(self, history: str) -> StorageConfig:
        """The ledger and the spools go in a folder beside the history."""
        path = f"{history}.state"
        self._executor.spool_dir = os.path.join(path, "spools")
        state_dir = StateDir(path, spools=self._executor.spool_dir)
        self._cleanup.callback(state_dir.close)
        if not state_dir.try_lock():
            raise RefusedError(
                f"another schedule writes to {history}; give each its own, or for a server's"
                ' workers use .coordinator("sqlite:fleet.db") instead, and read it with runs()'
            )
        executor_name = self._executor.probe_host().executor
        return StorageConfig(state_dir=state_dir, history_path=history, executor_name=executor_name)

    # Reading the source

    def _make_poller(
        self, loader: Loader, publish: Publish, known_units: Iterable[str]
    ) -> SourcePoller:
        def start_read() -> asyncio.Task[CallResult]:
            return self._background.start(self._source.read(), finish_on_stop=False)

        def on_published(error: BaseException | None) -> None:
            self._catalog.call_when_reported(functools.partial(self._read_applied, error))

        options, source = self._options, self._source
        if self._writer is None:
            return ProgramSourcePoller(loader, publish, start_read, on_published, options)
        self._writer.poller = self._table_poller = TablePoller(
            loader, publish, options, source.new_row_loader(), source.read_table, on_published
        )
        return self._table_poller

    async def wait_for_changes(self) -> None:
        """Wait until the scheduler has every change that has been read or written so far."""
        applied = asyncio.Event()
        self._catalog.call_when_reported(applied.set)
        await applied.wait()

    async def sync(self, *, allow_empty: bool) -> None:
        # In a task of its own, so that the read is applied even if the caller is cancelled.
        reload = self._scheduler.sync_sources(allow_empty=allow_empty)
        await asyncio.wait([self._background.start(reload, finish_on_stop=False)])
        await self._wait_for_report()

    def _read_applied(self, error: BaseException | None) -> None:
        """The scheduler now has the result of a read. `error` is what the source raised."""
        if not self.running:
            return
        problems = self._scheduler.problems
        source_is_ok = all(problem.key != SOURCE_KEY for problem in problems)
        self._last_sync = clock.now(), source_is_ok
        # A bad entry is reported once, and a failing source after every read.
        to_report = [
            problem
            for problem in problems
            if problem.key == SOURCE_KEY or problem not in self._reported_problems
        ]
        self._reported_problems = set(problems)
        self._latest_report = None
        if to_report:
            self._latest_report = self._background.start(self._report(to_report, error))

    async def _report(self, problems: list[Problem], source_error: BaseException | None) -> None:
        for problem in problems:
            raw = source_error if problem.key == SOURCE_KEY else None
            await self._reporter.report_error(problem.key, str(problem), raw)

    async def _wait_for_report(self) -> None:
        if self._latest_report:
            await asyncio.wait([self._latest_report], timeout=_REPORT_WAIT_S)

    def status(self, *, with_tasks: bool) -> ScheduleStatus:
        """Any thread may call this."""
        scheduler, now = self._scheduler, clock.now()
        stalled = self._stalled(now)
        synced_at, sync_ok = self._last_sync or (None, None)
        return ScheduleStatus(
            running=self.running,
            ok=self.running and not stalled and scheduler_health(scheduler, now).ok,
            last_sync_at=to_datetime(synced_at) if synced_at else None,
            last_sync_ok=sync_ok,
            tasks=[
                self._reporter.task_status(
                    scheduled,
                    scheduled_task_facts(scheduled, scheduler.pauses),
                    now,
                    schedule_running=self.running,
                )
                for scheduled in (scheduler.tasks().values() if with_tasks else ())
            ],
            problems=[*map(str, scheduler.problems), *scheduler.health_errors(), *stalled],
        )

    def _stalled(self, now: Instant) -> list[str]:
        """Another thread can ask for the status while the program blocks the schedule's loop."""
        ticks = (scheduled.next_due for scheduled in self._scheduler.tasks().values())
        late_ms = now - min(filter(None, ticks), default=now)
        if late_ms <= STALLED_AFTER_MS:
            return []
        late = words.rough_duration(late_ms)
        return [f"the scheduler does not answer: a fire is {late} late; is its event loop blocked?"]

    # Stopping

    async def stop(self, timeout_s: float | None) -> None:
        """Wait for the runs in flight, kill those that outlast the timeout, and wait for hooks."""
        scheduler = self._scheduler
        self.running = False
        try:
            self._catalog.close()
            scheduler.halt(cancel_waiting=True)
            if self._one_offs:
                self._one_offs.stop_claiming()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(scheduler.wait_for_runs(lingering=True), timeout_s)
            scheduler.kill_all(_STOPPED_DETAIL)
            await scheduler.wait_for_runs()
            await self._background.finish()
        finally:
            scheduler.kill_all(_STOPPED_DETAIL)  # any are left only if stop() was cancelled
            await self._close()

    async def _close(self) -> None:
        self.running = False
        await self._cleanup.aclose()
