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
from typing import TYPE_CHECKING

from ngnd.core.launch import AdoptionEvents, Launch, Placement, RunEvents
from ngnd.core.run import Run
from ngnd.core.task import PROGRAM_TARGETS, Task
from ngnd.executor import discovery
from ngnd.executor.handle import SupervisorHandle
from ngnd.executor.host import HostCapabilities
from ngnd.executor.pool import SupervisorPool, is_alive
from ngnd.executor.scopes import ScopeManager, ScopeRequest
from ngnd.executor.shares import choose_slice
from ngnd.executor.specs import ExecutorConfig, build_spec, refusal
from ngnd.executor.templates import TemplatePool
from ngnd.system import cgroup, scope, spool
from ngnd.system.credentials import peer_pid, peer_uid
from ngnd.system.identity import boot_id

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_MAX_PLACING = 32  # supervisors being forked and put into scopes at one time
_CONNECT_RETRY_S = 0.25
_SPOOL_SWEEP_DELAY_S = 2
_TEMPLATE_SCOPE_END = "-template.scope"

# How long before its tick a run is prepared.
_BASE_LEAD_MS = 400
_LEAD_PER_PROGRAM_MS = 10
_LEAD_PER_INTERPRETER_MS = 40
_MAX_LEAD_MS = 45_000

# A job starts when its gate is written to. Its supervisor sleeps on until the `started` message,
# which is delayed so that, in a burst, waking supervisors do not take the processors from jobs that
# have still to start. See "200 jobs on one tick" in ngn-speed(7).
_STARTED_DELAY_S = 0.002
_STARTED_DELAY_PER_JOB_S = 0.0006
_MAX_STARTED_DELAY_S = 0.5


class SupervisedExecutor:
    """Gives each run a supervisor process, in a systemd scope if the host has them.

    To prepare a run, it gets a supervisor from the pool, has it put into a scope, and sends it the
    run's spec. From then on the run's SupervisorHandle talks to it.
    """

    def __init__(
        self, host: HostCapabilities, config: ExecutorConfig, pool: SupervisorPool | None = None
    ) -> None:
        self.config = config
        self._host = host
        self._pool = pool or SupervisorPool()
        self._templates = TemplatePool(config, self._pool.open_files_limit)
        self._scopes = ScopeManager(host.manager) if host.manager else None
        self._loop = asyncio.get_running_loop()
        self._boot = boot_id()[:8]
        self._handles: set[SupervisorHandle] = set()
        self._queue: list[tuple[int, int, SupervisorHandle, Launch]] = []  # a heap, by due time
        self._arrival_order = itertools.count()
        self._placing: set[SupervisorHandle] = set()
        self._just_started: list[SupervisorHandle] = []

    # Preparing runs

    def lead_time_ms(self, task: Task, burst_size: int) -> int:
        """How many milliseconds before its tick to prepare one of `burst_size` runs."""
        is_program = isinstance(task.target, PROGRAM_TARGETS)
        per_run_ms = _LEAD_PER_PROGRAM_MS if is_program else _LEAD_PER_INTERPRETER_MS
        # Rounded, so that a tick's runs are prepared in a few groups.
        rounded_size = _next_power_of_two(burst_size)
        return min(_BASE_LEAD_MS + per_run_ms * rounded_size, _MAX_LEAD_MS)

    def prepare(self, launch: Launch, events: RunEvents) -> SupervisorHandle:
        run = launch.run
        unit = scope.unit_name(run.task, run.id) if self._scopes else None
        handle = SupervisorHandle(self, run.id, Placement(self._host.executor, unit), events)
        self._handles.add(handle)
        if not self._queue:
            self._loop.call_soon(self._process_queue)
        heapq.heappush(self._queue, (run.due_at, next(self._arrival_order), handle, launch))
        return handle

    def _process_queue(self) -> None:
        for _ in range(min(len(self._queue), _MAX_PLACING - len(self._placing))):
            *_, handle, launch = heapq.heappop(self._queue)
            if not handle.discarded:
                self._assign_supervisor(handle, launch)
        if self._queue and len(self._placing) < _MAX_PLACING:
            self._loop.call_soon(self._process_queue)

    def _assign_supervisor(self, handle: SupervisorHandle, launch: Launch) -> None:
        handle.preloading = launch if launch.task.preload else None
        idle = self._templates.take(launch)
        try:
            if (stream := self._templates.spawn_shared(launch)) is None:
                idle = idle or self._pool.take_idle()
                stream = idle.stream if idle else self._pool.spawn()
        except OSError as error:
            handle.fail_setup(f"no supervisor could be started: {error.strerror}")
            return
        handle.connect(stream)
        self._placing.add(handle)
        if idle:
            handle.pid = idle.pid
            self._place(handle, launch)
        else:
            handle.on_forked = functools.partial(self._place, handle, launch)

    def _place(self, handle: SupervisorHandle, launch: Launch) -> None:
        """Have the supervisor put into the run's scope, if there is to be one."""
        unit = handle.placement.unit
        if not (self._scopes and unit and handle.pid and handle.connected) or handle.discarded:
            self._on_placed(handle, launch, unit, None)
            return
        request = ScopeRequest(
            launch,
            unit,
            choose_slice(launch.task, self._host.controllers),
            handle.pid,
            is_alive=lambda: handle.connected,
            done=functools.partial(self._on_placed, handle, launch),
            delayed=handle.report_delay,
        )
        self._scopes.place(request)

    def _on_placed(
        self, handle: SupervisorHandle, launch: Launch, unit: str | None, scope_error: str | None
    ) -> None:
        handle.placement = handle.placement._replace(unit=unit)
        self._placing.discard(handle)
        if self._scopes and not handle.connected:
            self._scopes.stop_empty_scopes()
        was_full = len(self._placing) == _MAX_PLACING - 1  # or `_process_queue` is due already
        if self._queue and was_full:
            self._loop.call_soon(self._process_queue)
        if handle.discarded:
            handle.send_drop()
        else:
            self._send_spec(handle, launch, scope_error)

    def _send_spec(self, handle: SupervisorHandle, launch: Launch, scope_error: str | None) -> None:
        try:
            if self.config.spools:
                handle.address = discovery.new_address(self.config.spools, self._boot, handle.pid)
            spec = build_spec(
                launch,
                self.config,
                unit=handle.placement.unit,
                address=handle.address,
                spool=self.spool_path(handle),
            )
            spec["run"] = discovery.describe_run(launch.run, handle.placement)
            if scope_error:
                spec["refusal"] = refusal(f"systemd gave it no scope: {scope_error}")
            handle.send_spec(spec)
        except OSError as error:
            handle.fail_setup(f"no supervisor could be started: {error.strerror}")

    # HandleOwner

    def on_started(self, handle: SupervisorHandle) -> None:
        if not self._just_started:
            self._loop.call_soon(self._schedule_started_messages)  # after the rest of the tick
        self._just_started.append(handle)

    def _schedule_started_messages(self) -> None:
        handles, self._just_started = self._just_started, []

        def send() -> None:
            for handle in handles:
                handle.send_started()

        delay_s = _STARTED_DELAY_S + _STARTED_DELAY_PER_JOB_S * len(handles)
        self._loop.call_later(min(delay_s, _MAX_STARTED_DELAY_S), send)

    def on_discarded(self, handle: SupervisorHandle) -> None:
        if handle not in self._placing:  # or systemd would be handed a dead process
            handle.send_drop()

    def on_idle(
        self, handle: SupervisorHandle, stream: socket.socket, template: Message | None
    ) -> None:
        assert handle.pid
        if template and handle.preloading:
            self._keep_template(handle.preloading, stream, handle.pid, template)
        else:
            self._pool.release(stream, handle.pid)

    def _keep_template(
        self, launch: Launch, stream: socket.socket, pid: int, template: Message
    ) -> None:
        """A new template is still in its first run's scope, and must move to one of its own."""
        key = launch.task.key

        def keep(_unit: str = "", scope_error: str | None = None) -> None:
            if scope_error:
                stream.close()
            else:
                self._templates.keep(key, stream, pid, template["memory_bytes"])

        if not self._scopes or _is_in_template_scope(pid):
            keep()
            return
        request = ScopeRequest(
            launch,
            scope.unit_name(key, launch.run.id, pid).removesuffix(".scope") + _TEMPLATE_SCOPE_END,
            choose_slice(launch.task, self._host.controllers),
            pid,
            is_alive=lambda: is_alive(stream),
            done=keep,
            delayed=lambda _reason: None,
            template_pid=template["pid"],
        )
        self._scopes.place(request)

    def on_finished(self, handle: SupervisorHandle) -> None:
        self._handles.discard(handle)
        if path := self.spool_path(handle):
            spool.remove(path)

    def spool_path(self, handle: SupervisorHandle) -> str | None:
        folder = self.config.spools
        return os.path.join(folder, handle.address) if folder and handle.address else None

    def kill_orphans(self, handle: SupervisorHandle, done: Callable[[str], None]) -> None:
        boot, pid = self._boot, handle.pid
        if handle.address:  # an adopted run's supervisor may be known by nothing else
            boot, pid = discovery.boot_and_pid_of(handle.address)
        assert pid
        detail = "its supervisor died, so the job was killed and its outcome is unknown"
        if boot != self._boot:
            done("the host went down, so its outcome is unknown")
            return

        def kill_scope(_killing: object) -> None:
            if self._scopes and (unit := handle.placement.unit):
                self._scopes.kill_all(unit, lambda: done(detail))
            else:
                done(detail)

        # The session comes first, as it leads to processes that have left the scope.
        killing = self._loop.run_in_executor(None, _kill_session, pid, handle.run_id)
        killing.add_done_callback(kill_scope)

    # Adopting the runs of an earlier scheduler

    def adopt(self, run: Run, events: AdoptionEvents) -> SupervisorHandle:
        placement = Placement(run.executor, run.unit, run.address)
        handle = SupervisorHandle(self, run.id, placement, events)
        handle.on_resumed = events.resumed
        self._handles.add(handle)
        self._reconnect(handle)
        return handle

    def _reconnect(self, handle: SupervisorHandle) -> None:
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        error = stream.connect_ex(f"\0{handle.address}")
        # Once a supervisor is gone, anyone may listen at its address.
        if not error and peer_uid(stream) == os.getuid():
            handle.pid = peer_pid(stream)
            handle.connect(stream)
            return
        stream.close()
        if error == errno.EAGAIN:  # it is alive, but its listen backlog is full
            self._loop.call_later(_CONNECT_RETRY_S, self._reconnect, handle)
        else:
            self._loop.call_soon(handle.on_disconnect)

    async def wait_for_adoption(self, timeout_s: float) -> None:
        """Wait until every adopted run has reported, then clean up after the last scheduler."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for handle in list(self._handles):
                    if handle.first_report:
                        await handle.first_report.wait()
        if folder := self.config.spools:
            self._loop.call_later(_SPOOL_SWEEP_DELAY_S, self._remove_stale_spools, folder)
        if self._scopes:
            self._scopes.stop_empty_scopes()

    def _remove_stale_spools(self, folder: str) -> None:
        """Remove the spools of runs that the last daemon had not yet claimed, or had stored."""
        addresses = {handle.address for handle in self._handles if handle.address}
        spool.remove_all_except(folder, addresses)

    # Shutting down

    def stop_listening(self) -> None:
        """Leave whatever ends from now on to the next scheduler."""
        for handle in self._handles:
            handle.stop_reading()

    def close(self) -> None:
        """Disconnect from all supervisors. Started runs go on."""
        for handle in self._handles:
            handle.send_started()
            handle.close()
        self._queue.clear()
        self._pool.close()
        self._templates.close()
        if self._scopes:
            self._scopes.close()


def _is_in_template_scope(pid: int) -> bool:
    try:
        return cgroup.path_of(pid).endswith(_TEMPLATE_SCOPE_END)
    except OSError:  # it has died
        return False


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _kill_session(session: int, run_id: int) -> None:
    """Kill a run's processes wherever they are, by the session that its supervisor led."""
    import psutil  # seldom needed, and over a megabyte of the daemon's memory

    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) != session:
                continue
            # The session's number may have been reused since.
            if process.environ().get("NGN_RUN_ID") == str(run_id):
                processes += [process, *process.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
