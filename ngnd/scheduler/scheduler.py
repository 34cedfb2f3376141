"""The scheduler: an engine joined to its store, sources, executor and fleet."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ngnd.core.audit import AuditEvent
from ngnd.core.backfill import Backfill
from ngnd.core.definitions.reconcile import TaskChanges
from ngnd.core.events import EventListener
from ngnd.core.faults import Fault
from ngnd.core.problem import Problem, RefusedError, refuse_if_rejected
from ngnd.core.queues import QueueCount
from ngnd.core.run import Pause, Run, RunRequest
from ngnd.core.settings import Retention, Settings
from ngnd.core.suggest import did_you_mean_task
from ngnd.core.task import Task
from ngnd.core.timers import TimerQueue
from ngnd.core.timing import Instant
from ngnd.engine.clock_driver import ClockDriver
from ngnd.engine.dead_jobs import find_queue
from ngnd.engine.engine import Engine
from ngnd.engine.ports import ClaimCoordinator
from ngnd.engine.side_runs import is_other_work
from ngnd.engine.state import EngineContext, ScheduledTask
from ngnd.scheduler.config import SchedulerConfig, SchedulerObserver
from ngnd.scheduler.ended_runs import EndedRuns
from ngnd.scheduler.except_files import ExceptFileMonitor
from ngnd.scheduler.file_watches import FileWatches
from ngnd.scheduler.host_probe import HostProbe
from ngnd.scheduler.null_store import NullStore
from ngnd.scheduler.storage import open_store
from ngnd.sources.catalog import Catalog
from ngnd.store.sqlite_store import SqliteStore
from ngnd.system import clock
from ngnd.system.identity import booted_with_systemd, host_name
from ngnd.system.sqlite import MEMORY

if TYPE_CHECKING:
    from ngnd.fleet.coordinator import DatabaseCoordinator
    from ngnd.scheduler.fleet_link import FleetLink


class Scheduler:
    """Runs tasks. The daemon and `Schedule` each own one, and every request is served by it.

    Its owner first sets `observer`, and calls `add_listener` and `join_fleet` as needed. Then it
    calls `load_sources` or `load_tasks`, `recover` and `start`, and in the end `halt` and `close`.
    It lives on the running asyncio loop. Other threads may call only `tasks` and `health_errors`.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.observer = SchedulerObserver()  # the owner may put its own here
        self.host_name = host_name()
        self.problems: list[Problem] = []  # with the settings, the sources and their definitions
        self._config = config
        self._settings_problems: Sequence[Problem] = ()
        self._health_checks: list[Callable[[], Sequence[str]]] = []
        self._ended_runs = EndedRuns()
        self._store: SqliteStore | None = None
        self._fleet: DatabaseCoordinator | None = None
        self._fleet_link: FleetLink | None = None
        self._catalog: Catalog | None = None
        self._clock_driver: ClockDriver | None = None
        self._probe = HostProbe()
        self._context = EngineContext(
            now=clock.now,
            executor=config.executor,
            store=NullStore(),
            host=self.host_name,
            listeners=[self._ended_runs],
            labels=config.labels,
            probe=self._probe,
            has_systemd=booted_with_systemd(),
            max_running=config.max_running,
            timers=TimerQueue(config.tick_step_ms),
        )
        if config.storage:
            self._store = open_store(
                config.storage, config.retention, self._context, lambda: self.observer
            )
        self._engine = Engine(self._context, config.is_scheduled)
        self._engine.on_idle = lambda: self.observer.became_idle()
        self._except_files = ExceptFileMonitor(self.sync_sources)
        self.add_listener(self._except_files)
        self._watches: FileWatches | None = None
        if config.storage:
            self._watches = FileWatches(self._engine, config.storage.state_dir.path)
            self.add_listener(self._watches)
            self.add_health_check(self._watches.health_errors)

    # Starting

    def add_listener(self, listener: EventListener) -> None:
        """Listeners hear of each of the engine's events in the order in which they were added."""
        self._context.listeners = [*self._context.listeners, listener]

    def add_health_check(self, check: Callable[[], Sequence[str]]) -> None:
        """Include the errors of a part that the owner runs in `health_errors`."""
        self._health_checks.append(check)

    def join_fleet(self, url: str) -> None:
        """Share the tasks with the other schedulers that use the coordinator at this URL."""
        # Imported here because few schedulers are in a fleet, and it adds to memory at rest.
        from ngnd.fleet.coordinator import DatabaseCoordinator
        from ngnd.scheduler.fleet_link import FleetLink
        from ngnd.scheduler.key_mover import KeyMover

        storage = self._config.storage
        fleet = DatabaseCoordinator(
            url,
            host=self.host_name,
            state_dir=storage.state_dir.path if storage else None,
            retention=self._config.retention,
            labels=self._config.labels,
        )
        key_mover = None
        if storage and storage.history_path != MEMORY:
            key_mover = KeyMover(fleet, storage.history_path, self.flush)
        self._fleet_link = link = FleetLink(fleet, self._engine, self.observer, key_mover)
        self.add_listener(link)
        self.add_health_check(link.health_errors)
        self._context.coordinator = self._context.shared = self._fleet = fleet

    def use_coordinator(self, coordinator: ClaimCoordinator) -> None:
        """In place of `join_fleet`: have a program's own coordinator decide each claim."""
        self._context.coordinator = coordinator

    def use_one_off_coordinator(self, coordinator: ClaimCoordinator) -> None:
        """Have this decide the claims of the tasks that have `one_off_times`."""
        self._context.one_off_coordinator = coordinator

    @property
    def fleet(self) -> DatabaseCoordinator | None:
        return self._fleet

    async def load_sources(self, catalog: Catalog) -> None:
        """Load a catalog's tasks, and follow its changes until `close`."""
        self._catalog = catalog
        await catalog.start(self._apply_change)
        if self._store:
            self._store.complete_start(self.problems)

    def load_tasks(self, tasks: Sequence[Task]) -> None:
        """In place of `load_sources`: run only these tasks."""
        self._engine.update(tasks)

    async def recover(self) -> None:
        """Take over the runs that the last scheduler left open."""
        if self._store:
            executor = self._config.executor
            self._engine.recover(self._store.recovered.runs, executor)
            self._store.recovered.runs.clear()
            await executor.wait_for_adoption(self._config.adoption_timeout_s)
        if self._fleet:
            self._fleet.resume(attempt.fire_id for attempt in self._engine.open_attempts)

    def start(self) -> None:
        """Begin to fire tasks."""
        engine = self._engine
        self._clock_driver = ClockDriver(engine, busy_wait=self._config.busy_wait)
        last_boot = self._store.recovered.boot if self._store else ""
        engine.start(new_boot=last_boot not in ("", self._context.boot))
        if self._watches:
            self._watches.start()
        if self._fleet:
            self._fleet.read_offers()

    # Queries

    def tasks(self) -> dict[str, ScheduledTask]:
        """The tasks that are defined now, by key."""
        snapshot = self._engine.tasks.copy()  # in one step, as the caller may be another thread
        return {key: scheduled for key, scheduled in snapshot.items() if scheduled.defined}

    def task(self, key: str) -> Task | None:
        scheduled = self._engine.tasks.get(key)
        return scheduled.task if scheduled and scheduled.defined else None

    async def require_task(self, key: str) -> Task:
        """The task with this key. Raises RefusedError, with the reason, if there is none."""
        if self.task(key) is None:
            await self.sync_sources()  # it may have been saved a moment ago
        if task := self.task(key):
            return task
        refuse_if_rejected(key, self.problems)
        hint = did_you_mean_task(key, sorted(self.tasks()))
        raise RefusedError(f"there is no task {key}{hint}")

    async def require_runnable_task(self, key: str) -> Task:
        """As `require_task`. One for other hosts is refused: its rights were not checked here."""
        task = await self.require_task(key)
        self._engine.refuse_unless_here(task)
        return task

    @property
    def pauses(self) -> Mapping[str, Pause]:
        """By task key, or `ALL_TASKS`."""
        return self._context.pauses

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        """The time of the next tick, and its task's key."""
        return self._engine.next_due

    def open_runs(self) -> list[Run]:
        """The latest run of each fire that is past its tick and not over."""
        return [attempt.run for attempt in self._engine.open_attempts]

    def tasks_of_open_runs(self, *, key: str | None, run_id: int | None) -> list[Task]:
        """The version that each open run has, of a task's or of one run's fire."""
        return [
            each.task
            for each in self._engine.open_attempts
            if key in (None, each.run.task) and run_id in (None, each.run.id, each.fire_id)
        ]

    @property
    def history_path(self) -> str | None:
        return self._config.storage.history_path if self._config.storage else None

    def is_other_work(self, key: str, for_time: Instant | None, params: Mapping[str, str]) -> bool:
        """Whether a run for this time and with these values would be a side run."""
        return is_other_work(self._engine.tasks[key], for_time, params, clock.now())

    def chain_status(self, fire_ids: Collection[int]) -> tuple[bool, list[str]]:
        """Whether more is to come of these fires, and which followers still need other tasks."""
        return self._engine.chain_status(fire_ids)

    def backfill_of(self, key: str) -> Backfill | None:
        """A task's latest backfill."""
        return self._engine.tasks[key].task_state.backfill

    def health_errors(self) -> list[str]:
        """What is wrong with the scheduler itself, as opposed to its tasks."""
        errors: list[str] = []
        if self._store:
            self._store.check_ledger()
            errors += self._store.health.all_errors()
        if self._catalog:
            errors += self._catalog.health_errors()
        if error := self._context.internal_error:
            errors.append(
                f"an internal error may have cost a run or an alert: {error}; see the log"
            )
        if self._context.held_until > clock.now():
            until = time.strftime("%H:%M %Z", time.localtime(self._context.held_until // 1000))
            errors.append(f"the clock was set back, so some tasks do not fire until {until}")
        for check in self._health_checks:
            errors += check()
        if self._fleet:
            errors += self._fleet.health_errors()
        return errors

    # Requests

    def record_events(self, events: Sequence[AuditEvent]) -> None:
        """Note who asked for what."""
        if self._store:
            self._store.save_events(events)
        self.observer.events_recorded(events)

    def trigger(self, key: str, request: RunRequest) -> Run:
        """Fire a task now."""
        return self._engine.trigger(key, request)

    def plan_again(self, key: str) -> bool:
        """Plan a task as if it had just been loaded. False if it is paused or has a fire open."""
        return self._engine.plan_again(key)

    def start_backfill(self, key: str, backfill: Backfill) -> None:
        self._engine.start_backfill(key, backfill)

    async def cancel_backfill(self, key: str) -> None:
        """Returns once its runs are over."""
        await self.wait_for_runs(set(self._engine.cancel_backfill(key)))

    def run_draft(self, task: Task) -> Run:
        """Fire a task that no source holds."""
        return self._engine.run_draft(task)

    async def kill(
        self,
        *,
        key: str | None = None,
        run_id: int | None = None,
        detail: str,
        on_kill: Callable[[Sequence[Run]], None] = lambda runs: None,
        wait: bool = True,
    ) -> list[int]:
        """Kill a task's runs, or one run, or all. Returns their ids; with `wait`, once they end.

        `on_kill` gets the runs at once.
        """
        # A removed task can still have runs, so the engine's knowing the key is enough.
        if key is not None and key not in self._engine.tasks:
            await self.require_task(key)
        open_runs = {run.id: run for run in self.open_runs()}
        killed = self._engine.kill(key=key, run_id=run_id, detail=detail)
        on_kill([open_runs[each] for each in killed])
        if wait:
            await self.wait_for_runs(set(killed))
        await self.flush()
        return killed

    def kill_all(self, detail: str) -> None:
        """Kill every open run, without waiting for it."""
        self._engine.kill(detail=detail)

    async def pause(self, keys: Sequence[str], pause: Pause) -> None:
        """Pause some tasks, or `ALL_TASKS`, on every host of the fleet."""
        for key in keys:
            self._engine.pause(key, pause)
        await self._publish_pause(keys, pause)

    async def resume(self, keys: Sequence[str]) -> None:
        self._engine.resume(keys)
        await self._publish_pause(keys, None)

    async def _publish_pause(self, keys: Sequence[str], pause: Pause | None) -> None:
        self.observer.pauses_changed()
        if self._fleet:
            for key in keys:
                self._fleet.pause(key, pause)
        await self.flush()

    async def acknowledge(self, keys: Iterable[str], reason: str) -> dict[str, list[Fault]]:
        """Clear these tasks' faults until new ones arise. Returns the faults, by task key."""
        engine = self._engine
        faults = {key: engine.faults.acknowledge(engine.tasks[key], reason) for key in keys}
        for key, acknowledged in faults.items():
            if shared := self._context.shared_state_of(engine.tasks[key].task):
                shared.acknowledge(key, acknowledged)
        await self.flush()
        return {key: cleared for key, cleared in faults.items() if cleared}

    def has_queue(self, key: str, queue: QueueCount) -> bool:
        """Whether a run of the task has opened the queue."""
        scheduled = self._engine.tasks.get(key)
        return scheduled is not None and find_queue(scheduled, queue) is not None

    async def queue_counted(self, key: str, queue: QueueCount, at: Instant) -> None:
        if scheduled := self._engine.tasks.get(key):
            self._engine.dead_jobs.counted(scheduled, queue, at)
        await self.flush()

    async def forget_queue(self, key: str, queue: QueueCount) -> None:
        if scheduled := self._engine.tasks.get(key):
            self._engine.dead_jobs.forget(scheduled, queue)
        await self.flush()

    # Waiting

    def watch_ended_runs(self) -> contextlib.AbstractContextManager[asyncio.Queue[Run]]:
        """A queue that gets each run that ends while the block lasts."""
        return self._ended_runs.watch()

    async def wait_for_runs(
        self, run_ids: Collection[int] | None = None, *, lingering: bool = False
    ) -> None:
        """Wait until these runs, or all, have an outcome.

        A handler's thread that has outlived its timeout has one, so only `lingering` waits for it.
        """

        def is_awaited(run: Run) -> bool:
            return (lingering or not run.over) and (run_ids is None or run.id in run_ids)

        await self._ended_runs.wait_while(lambda: any(map(is_awaited, self.open_runs())))

    async def flush(self) -> None:
        """Wait until the history has all that has happened, unless it cannot be written."""
        if self._store:
            await self._store.flush()

    async def exchange_with_fleet(self) -> None:
        """Send the fleet what is pending, and apply its changes, if that can be done soon."""
        if self._fleet:
            await self._fleet.flush(leaving=False)

    # Changes to definitions and settings

    async def sync_sources(
        self, settings: Settings | None = None, *, allow_empty: bool = False
    ) -> None:
        """Read every source again, under new settings if any are given.

        With `allow_empty`, a source that is empty loses its tasks.
        """
        if self._catalog:
            await self._catalog.reload(settings, allow_empty)

    def reconfigure(self, *, retention: Retention, max_running: int | None) -> None:
        self._context.internal_error = None  # a reload is how an operator clears it
        if self._store:
            self._store.set_retention(retention)
        if self._fleet:
            self._fleet.pruner.retention = retention
        self._engine.set_max_running(max_running)

    def set_settings_problems(self, problems: Sequence[Problem]) -> None:
        """These head `problems` from the end of the next reading of the sources."""
        self._settings_problems = problems

    def _apply_change(self, change: TaskChanges) -> None:
        self._engine.faults.set_rejections(change.rejections, self._engine.tasks)
        self._engine.update(change.updated, change.removed)
        previous = self.problems
        self.problems = [*self._settings_problems, *change.problems]
        if self._store and self.problems != previous:
            self._store.save_problems(self.problems)
        self.observer.problems_reported(self.problems, previous)

    # Stopping

    def halt(self, *, cancel_waiting: bool) -> None:
        """Fire no more. Fires that wait are cancelled, or else left for the next scheduler."""
        if self._watches:
            self._watches.stop()
        self._engine.stop(cancel_waiting=cancel_waiting)

    async def close(self) -> None:
        """Write out what is pending, and release all but the executor, which is the owner's."""
        async with contextlib.AsyncExitStack() as cleanup:  # runs from the bottom up
            if self._store:
                cleanup.push_async_callback(self._store.close)
            if self._fleet:
                cleanup.callback(self._fleet.close)
                cleanup.push_async_callback(self._fleet.flush)
            if self._fleet_link:
                cleanup.callback(self._fleet_link.close)
            if self._catalog:
                cleanup.callback(self._catalog.close)
            if self._clock_driver:
                cleanup.callback(self._clock_driver.close)
            cleanup.callback(self._probe.close)
            if self._watches:
                cleanup.callback(self._watches.stop)
            cleanup.callback(self._except_files.close)
