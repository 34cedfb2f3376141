"""One started schedule: the engine, with a program's parts at its ports."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import socket
from typing import TYPE_CHECKING

from ngnd.core.definitions.reconcile import Reconciler
from ngnd.core.problem import SOURCE_KEY, InvalidError, Problem, RefusedError
from ngnd.core.settings import Retention
from ngnd.core.timers import TimerQueue
from ngnd.core.timing import Instant
from ngnd.embed import parts
from ngnd.embed.custom_coordinator import CustomCoordinator
from ngnd.embed.plan import Plan
from ngnd.embed.reading import Reader
from ngnd.embed.reporter import Reporter
from ngnd.embed.targets import Targets
from ngnd.embed.types import ScheduleStatus, moment
from ngnd.engine.engine import Engine
from ngnd.engine.loop import Loop
from ngnd.engine.state import EngineContext
from ngnd.runtime.results import describe
from ngnd.scheduler.null_store import NullStore
from ngnd.system import clock
from ngnd.system.identity import boot_id

if TYPE_CHECKING:
    from ngnd.fleet.coordinator import DatabaseCoordinator
    from ngnd.store.sqlite_store import SqliteStore

FIRST_READ = 10.0  # seconds that start() waits for the source; the read goes on without it
ADOPTION = 3.0
POLL = 0.02  # seconds between looks at the runs in flight, while stopping


class Assembly:
    @classmethod
    async def begin(cls, plan: Plan) -> Assembly:
        assembly = cls(plan)
        try:
            await assembly._open()
        except BaseException:
            await assembly._close()
            raise
        return assembly

    def __init__(self, plan: Plan) -> None:
        self.going = False
        self._plan = plan
        self._exits = contextlib.AsyncExitStack()
        self._background_tasks = parts.BackgroundTasks()
        self._targets = Targets(plan)
        self._reader = Reader(plan, self._targets.veto)
        for each in (self._background_tasks, self._targets, self._reader):
            self._exits.callback(each.close)
        self._reconciler = Reconciler(how_to_allow_empty="sync(allow_empty=True)")
        self._reading = asyncio.Lock()
        self._problems: list[Problem] = []
        self._last_sync: tuple[Instant, bool] | None = None
        self._store: SqliteStore | None = None
        self._fleet: DatabaseCoordinator | None = None

    async def _open(self) -> None:
        plan, reader = self._plan, self._reader
        await reader.open()
        self._targets.share(vars(reader.context))
        if plan.executor == "scope" or plan.history:
            await self._background_tasks.workers.call(self._targets.probe_host)
        self._reporter = Reporter(plan, plan.hook(reader.context).functions, self._background_tasks)
        context = EngineContext(
            now=clock.now,
            executor=self._targets,
            store=NullStore(),
            host=socket.gethostname(),
            listeners=[self._reporter],
            timers=TimerQueue(plan.tick),
        )
        state = self._open_history(context, plan.history) if plan.history else None
        self._engine = Engine(context)
        self._open_coordinator(context, state)
        self._exits.callback(Loop(self._engine, early=0).close)  # a guest does not spin
        self.going = True
        await asyncio.wait([self._read_soon(allow_empty=False)], timeout=FIRST_READ)
        await self._resume(context)
        if plan.sync:
            self._background_tasks.start(self._keep_reading(plan.sync / 1000), awaited=False)

    def _open_history(self, context: EngineContext, path: str) -> str:
        """Returns the folder beside it that holds the ledger and the spools."""
        from ngnd.store.history_file import HistoryFile
        from ngnd.store.sqlite_store import SqliteStore

        state = f"{path}.state"
        self._targets.spools = os.path.join(state, "spools")
        for folder in (state, self._targets.spools):
            os.makedirs(folder, 0o700, exist_ok=True)
        lock = os.open(state, os.O_RDONLY)
        self._exits.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(f"another schedule writes to {path}; give each its own") from None
        file = HistoryFile(
            path=path, host=context.host, executor=self._targets.probe_host().executor
        )
        context.boot = boot_id()
        store = SqliteStore(os.path.join(state, "ledger.sqlite"), file, Retention(), context.boot)
        self._exits.push_async_callback(store.close)
        context.store = self._store = store
        memory = store.recovered
        context.last_id, context.task_states, context.pauses = (
            memory.last_id,
            memory.task_states,
            memory.pauses,
        )
        return state

    def _open_coordinator(self, context: EngineContext, state: str | None) -> None:
        coordinator = self._plan.coordinator
        if isinstance(coordinator, str):
            from ngnd.fleet import open_coordinator

            engine, fleet = (
                self._engine,
                open_coordinator(coordinator, host=context.host, state=state),
            )
            fleet.on_kill = lambda run: engine.kill(run_id=run, detail="killed from another host")
            fleet.on_task_state = engine.learn
            fleet.on_pause = lambda key, p: engine.pause(key, p) if p else engine.resume([key])
            self._exits.callback(fleet.close)
            context.coordinator = self._fleet = fleet
        elif coordinator is not None:
            own = parts.make(coordinator, self._reader.context)
            context.coordinator = CustomCoordinator(own, self._background_tasks, self._reporter)

    async def _resume(self, context: EngineContext) -> None:
        """Take up what the history's last writer left, and begin."""
        engine, memory = self._engine, self._store.recovered if self._store else None
        if memory and memory.runs:
            engine.recover(memory.runs, self._targets)
            await self._targets.supervised.adopted(ADOPTION)
            await asyncio.sleep(0)  # for the handlers' runs, which are lost
        if self._fleet:
            self._fleet.resume(attempt.fire_id for attempt in engine.open)
        engine.begin(new_boot=bool(memory and memory.boot not in ("", context.boot)))

    # Reading the source

    async def sync(self, *, allow_empty: bool) -> None:
        await asyncio.wait([self._read_soon(allow_empty=allow_empty)])

    def _read_soon(self, *, allow_empty: bool) -> asyncio.Task[None]:
        return self._background_tasks.start(self._read(allow_empty), awaited=False)

    async def _keep_reading(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self.sync(allow_empty=False)

    async def _read(self, allow_empty: bool) -> None:
        name, reconciler, thrown = self._reader.name, self._reconciler, None
        async with self._reading:
            try:
                entries = await self._reader.entries()
            except (Exception, SystemExit) as error:
                thrown = error
                why = str(error) if isinstance(error, InvalidError) else describe(error)
                change = reconciler.fail(name, why)
            else:
                change = reconciler.replace(name, entries, allow_empty)
            if not self.going:
                return
            self._engine.update(change.updated, change.removed)
            self._last_sync = clock.now(), not reconciler.failing(name)
            known, self._problems = set(self._problems), list(change.problems)
            if self._store:
                self._store.save_problems(change.problems)
        # A bad entry is news once. A failing source is news each time.
        news = [p for p in change.problems if p not in known or p.key == SOURCE_KEY]
        if news:
            await asyncio.wait(
                [self._background_tasks.start(self._report(news, thrown))], timeout=1
            )

    async def _report(self, problems: list[Problem], thrown: BaseException | None) -> None:
        for problem in problems:
            raw = thrown if problem.key == SOURCE_KEY else None
            await self._reporter.health_error(problem.key, str(problem), raw)

    # Stopping

    async def end(self, patience: float | None) -> None:
        self.going = False
        try:
            self._engine.halt(call_off=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._landed(), patience)
            self._kill_all()
            await self._landed()
            await self._background_tasks.finish()
            if self._fleet:
                await self._fleet.flush()
        finally:
            self._kill_all()  # there are any only if the program has cancelled stop()
            await self._close()

    def _kill_all(self) -> None:
        self._engine.kill(detail="the schedule was stopped")

    async def _landed(self) -> None:
        """A handler that outlives its timeout is over, as far as anything can be done about it."""
        while not all(attempt.run.over for attempt in self._engine.open):
            await asyncio.sleep(POLL)

    async def _close(self) -> None:
        self.going = False
        await self._exits.aclose()

    def status(self) -> ScheduleStatus:
        slots = [scheduled for scheduled in [*self._engine.tasks.values()] if scheduled.defined]
        at, ok = self._last_sync or (None, None)
        health_errors = [*map(str, self._problems)]
        health_errors += self._fleet.health_errors() if self._fleet else ()
        health_errors += [*self._store.health_errors.values()] if self._store else ()
        return ScheduleStatus(
            running=self.going,
            last_sync_at=moment(at) if at else None,
            last_sync_ok=ok,
            tasks=[self._reporter.status(scheduled, going=self.going) for scheduled in slots],
            problems=health_errors,
        )
