"""The scope and process executors, which differ only in where they put the supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import heapq
import itertools
import os
import socket
from collections.abc import Callable

from ngnd.core.launch import AdoptionEvents, Launch, Placement, RunEvents
from ngnd.core.run import Run
from ngnd.core.task import FileTarget, Task
from ngnd.executor import specs
from ngnd.executor.handle import Supervised
from ngnd.executor.host import HostCapabilities
from ngnd.executor.pool import SupervisorPool
from ngnd.executor.scopes import RETRY_AFTER, Move, Scopes
from ngnd.executor.specs import ExecutorConfig
from ngnd.system import scope, spool
from ngnd.system.credentials import peer_uid
from ngnd.system.identity import boot_id

AT_ONCE = 32  # runs being forked and put in scopes
# How long before the tick, in ms: a base, and so much for each program or interpreter.
LEAD, PER_PROGRAM, PER_INTERPRETER, LONGEST_LEAD = 400, 10, 40, 45_000
# Seconds for which supervisors sleep on after a tick, so that its last jobs start sooner.
HUSH, HUSH_PER_JOB, LONGEST_HUSH = 0.002, 0.0006, 0.5


class SupervisedExecutor:
    def __init__(
        self, host: HostCapabilities, config: ExecutorConfig, pool: SupervisorPool | None = None
    ) -> None:
        self.config = config
        self.on_wake: Callable[[], None] = lambda: None  # a tick's supervisors are about to
        self.loop = asyncio.get_running_loop()
        self._host, self.pool = host, pool or SupervisorPool()
        self._scopes = Scopes(host.manager) if host.manager else None
        self._boot = boot_id()[:8]
        self._handles: set[Supervised] = set()
        self._line: list[tuple[int, int, Supervised, Launch]] = []  # the soonest due first
        self._order = itertools.count()
        self._placing: set[Supervised] = set()
        self._hushed: list[Supervised] = []

    def lead(self, task: Task, crowd: int) -> int:
        each = PER_PROGRAM if isinstance(task.target, FileTarget) else PER_INTERPRETER
        return min(LEAD + (each << (crowd - 1).bit_length()), LONGEST_LEAD)

    def prepare(self, launch: Launch, events: RunEvents) -> Supervised:
        run = launch.run
        unit = scope.unit_name(run.task, run.id) if self._host.manager else None
        handle = Supervised(self, run, events)
        handle.placement = Placement(self._host.executor, unit)
        self._handles.add(handle)
        if not self._line:
            self.loop.call_soon(self._advance)
        heapq.heappush(self._line, (run.due_at, next(self._order), handle, launch))
        return handle

    def _advance(self) -> None:
        for _ in range(min(len(self._line), AT_ONCE - len(self._placing))):
            *_, handle, launch = heapq.heappop(self._line)
            if not handle.discarded:
                self._bear(handle, launch)
        if self._line and len(self._placing) < AT_ONCE:
            self.loop.call_soon(self._advance)

    def _bear(self, handle: Supervised, launch: Launch) -> None:
        # A process can never lose no-new-privileges, which a veteran may have.
        veteran = None if launch.task.allow_setuid else self.pool.veteran()
        try:
            link, handle.pid = veteran or (self.pool.bear(), None)
        except OSError as error:
            handle.fail(f"no supervisor could be started: {error.strerror}")
            return
        handle.connect(link)
        self._placing.add(handle)
        place = functools.partial(self._place, handle, launch)
        if veteran:
            place()
        else:
            handle.on_born = place

    def _place(self, handle: Supervised, launch: Launch) -> None:
        brief = functools.partial(self._brief, handle, launch)
        if self._scopes and handle.pid and handle.connected and not handle.discarded:

            def moved(refusal: str | None) -> None:
                handle.placement = handle.placement._replace(unit=move.unit)
                brief(refusal)

            unit = handle.placement.unit
            assert unit
            move = Move(launch, handle.pid, lambda: handle.connected, moved, self.loop.time(), unit)
            self._scopes.place(move)
        else:
            brief(None)

    def _brief(self, handle: Supervised, launch: Launch, no_scope: str | None) -> None:
        self._placing.discard(handle)
        if self._scopes and not handle.connected:
            self._scopes.stop_empty_ones()
        if self._line and len(self._placing) == AT_ONCE - 1:
            self.loop.call_soon(self._advance)
        if handle.discarded:
            self.discarded(handle)
            return
        if self.config.spools:
            handle.address = f"ngn-{self._boot}-{handle.pid}-{os.urandom(8).hex()}"
        detail = f"systemd gave it no scope: {no_scope}"
        refusal = {"status": "failure", "reason": "spawn", "detail": detail} if no_scope else None
        own = {"address": handle.address, "spool": self.spool_of(handle), "refusal": refusal}
        try:
            handle.brief({**specs.spec(launch, self.config, handle.placement.unit), **own})
        except OSError as error:
            handle.fail(f"no supervisor could be started: {error.strerror}")

    def started(self, handle: Supervised) -> None:
        if not self._hushed:
            self.loop.call_soon(self._hush)
        self._hushed.append(handle)

    def _hush(self) -> None:
        crowd, self._hushed = self._hushed, []

        def wake() -> None:
            self.on_wake()
            for handle in crowd:
                handle.tell_started()

        self.loop.call_later(min(HUSH + HUSH_PER_JOB * len(crowd), LONGEST_HUSH), wake)

    def discarded(self, handle: Supervised) -> None:
        if handle not in self._placing:  # or systemd would be handed a dead process
            handle.send({"op": "drop"})
            handle.tidy()

    def spool_of(self, handle: Supervised) -> str | None:
        folder = self.config.spools
        return os.path.join(folder, handle.address) if folder and handle.address else None

    def forget(self, handle: Supervised) -> None:
        self._handles.discard(handle)
        if path := self.spool_of(handle):
            spool.remove(path)

    # Runs whose daemon or supervisor has died

    def adopt(self, run: Run, events: AdoptionEvents) -> Supervised:
        handle = Supervised(self, run, events)
        handle.on_hello = events.resumed
        self._handles.add(handle)
        self._knock(handle)
        return handle

    def _knock(self, handle: Supervised) -> None:
        link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        error = link.connect_ex(f"\0{handle.address}")
        # Once a supervisor is gone, anyone may listen at its address.
        if not error and peer_uid(link) == os.getuid():
            handle.connect(link)
            return
        link.close()
        if error == errno.EAGAIN:  # a crowded door is no sign of death
            self.loop.call_later(RETRY_AFTER, self._knock, handle)
        else:
            self.loop.call_soon(handle.vanished)

    async def adopted(self, seconds: float) -> None:
        """Wait until each adopted run has been heard of, but no longer than this."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for handle in list(self._handles):
                    if handle.heard:
                        await handle.heard.wait()
        if self.config.spools:
            self.loop.call_later(2, self._sweep, self.config.spools)
        if self._scopes:
            self._scopes.stop_empty_ones()

    def _sweep(self, folder: str) -> None:
        """Drop the spools of runs that the last daemon had not yet claimed, or had stored."""
        spool.sweep(folder, {handle.address for handle in self._handles if handle.address})

    def mop_up(self, handle: Supervised, then: Callable[[str], None]) -> None:
        """Kill what a dead supervisor has left, and then say what is known."""
        run = handle.run
        _, boot, pid, _ = (handle.address or f"-{self._boot}-{handle.pid}-").split("-")
        detail = "its supervisor died, so the job was killed and its outcome is unknown"
        if boot != self._boot:
            then("the host went down, so its outcome is unknown")
        elif self._scopes and (unit := handle.placement.unit):
            self._scopes.empty(unit, lambda: then(detail))
        else:
            killing = self.loop.run_in_executor(None, _kill_session, int(pid), run.id)
            killing.add_done_callback(lambda _: then(detail))

    def stop_listening(self) -> None:
        """Leave whatever ends from now on to the next scheduler."""
        for handle in self._handles:
            handle.stop_listening()

    def close(self) -> None:
        """Let go of all supervisors. Started runs go on."""
        for handle in self._handles:
            handle.tell_started()
            handle.close()
        self._line.clear()
        self.pool.close()
        if self._scopes:
            self._scopes.close()


def _kill_session(session: int, run_id: int) -> None:
    import psutil

    doomed = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # The variable too, as the number may since have gone to another session.
            if os.getsid(process.pid) == session and (
                process.environ().get("NGN_RUN_ID") == str(run_id)
            ):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
