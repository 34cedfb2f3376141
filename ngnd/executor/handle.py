"""The daemon's state for one supervised run. core/spec.py lists the messages."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ngnd.core.launch import Launch, Placement, RunEvents
from ngnd.core.messages import Decoder
from ngnd.core.run import Outcome
from ngnd.core.spec import GO, RunSpec
from ngnd.executor import wire
from ngnd.executor.connection import SupervisorConnection
from ngnd.executor.watchdog import SupervisorWatchdog
from ngnd.system import clock, spool
from ngnd.system.processes import descendants, send_signal

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_READY_TIMEOUT_S = 80  # longer than a supervisor itself waits for an interpreter


class HandleOwner(Protocol):
    """What a handle needs from its executor."""

    def on_started(self, handle: SupervisorHandle) -> None:
        """The job's gate is open. Call `send_started` soon."""

    def on_discarded(self, handle: SupervisorHandle) -> None:
        """The run is not wanted. Call `send_drop` as soon as the supervisor may exit."""

    def on_idle(
        self, handle: SupervisorHandle, stream: socket.socket, template: Message | None
    ) -> None:
        """The handle's supervisor, on this socket, can take another run."""

    def on_finished(self, handle: SupervisorHandle) -> None:
        """The history has the whole run, and its supervisor is done with it."""

    def spool_path(self, handle: SupervisorHandle) -> str | None: ...

    def kill_orphans(self, handle: SupervisorHandle, done: Callable[[str], None]) -> None:
        """Kill what a dead supervisor has left, then call `done` with the outcome's detail."""


class SupervisorHandle:
    """The RunHandle of a supervised run. It turns the supervisor's messages into RunEvents."""

    def __init__(
        self, owner: HandleOwner, run_id: int, placement: Placement, events: RunEvents
    ) -> None:
        adopted = placement.address is not None
        self.run_id = run_id
        self.placement = placement
        self.address = placement.address  # for a new run, this is known before `placement` has it
        self.pid: int | None = None
        self.discarded = False
        self.preloading: Launch | None = None  # the run's launch, if its task has `preload`
        self.on_forked: Callable[[], None] | None = None  # also called if the fork fails
        self.on_resumed: Callable[[int, int], None] | None = None  # run id and start time
        self.first_report = asyncio.Event() if adopted else None
        self._owner = owner
        self._events = events
        self._loop = asyncio.get_running_loop()
        self._connection: SupervisorConnection | None = None
        self._watchdog: SupervisorWatchdog | None = None
        self._timeout_ms: int | None = None
        self._gate: int | None = None  # the writing end of the pipe at which the job waits
        self._ready_timer: asyncio.TimerHandle | None = None
        self._setup_error: str | None = None
        self._may_have_started = adopted
        self._unsent_start: int | None = None  # a start time that the supervisor has yet to be sent
        self._ended = False
        self._stored = False

    # Preparation

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def connect(self, stream: socket.socket) -> None:
        self._connection = SupervisorConnection(stream, self._on_message, self.on_disconnect)

    def send_spec(self, spec: RunSpec) -> None:
        if self._connection is None:
            return
        self._timeout_ms = spec["timeout"]
        gate_reader, self._gate = os.pipe()
        try:
            self._connection.send_with_descriptors(dict(spec), [gate_reader])
        finally:
            os.close(gate_reader)
        self._ready_timer = self._loop.call_later(_READY_TIMEOUT_S, self._on_ready_timeout)

    def _on_ready_timeout(self) -> None:
        if self._connection and self.pid and not self._ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            hint = "does a path or a user look-up hang?"
            self.fail_setup(f"it was not ready after {_READY_TIMEOUT_S}s; {hint}")
            self._owner.kill_orphans(self, lambda _detail: None)

    def report_delay(self, detail: str) -> None:
        self._events.delayed(self.run_id, detail)

    def fail_setup(self, detail: str) -> None:
        """The run has no working supervisor. It counts as ready, and fails when it is started."""
        self.close()
        self._setup_error = detail
        self._events.ready(self.run_id)

    # RunHandle

    def start(self, now: int) -> None:
        if self._gate is not None:
            with contextlib.suppress(BrokenPipeError):  # it is dead; `on_disconnect` will follow
                os.write(self._gate, GO)
                self._may_have_started = True
            self._unsent_start = now
            self._owner.on_started(self)
        elif self._setup_error:
            outcome = Outcome(status="failure", reason="spawn", detail=self._setup_error)
            self._loop.call_soon(self._events.ended, self.run_id, outcome)

    def discard(self) -> None:
        self.discarded = self._ended = self._stored = True
        self._owner.on_discarded(self)

    def kill(self, detail: str) -> None:
        self._send({"op": "kill", "detail": detail})
        if watchdog := self._get_watchdog():
            watchdog.expect_kill(detail)

    def answer(self, request: int, value: object) -> None:
        self._send({"op": "answer", "id": request, "value": value})

    def refuse(self, request: int, error: str) -> None:
        # Not an `answer`, which a supervisor of 0.1 would pass on as "no such key".
        self._send({"op": "refuse", "id": request, "error": error})

    def kept(self) -> None:
        self._send({"op": "kept"})

    def stored(self, seq: int | None) -> None:
        if seq is None:
            self._stored = True
        self._send({"op": "stored", "seq": seq})
        self._finish_if_done()

    # To the supervisor

    def send_started(self) -> None:
        """Tell the supervisor when its job was started, unless it has been told."""
        if (started_at := self._unsent_start) is not None:
            self._unsent_start = None
            self._send({"op": "started", "at": started_at})
            self._close_gate()
            self._watch_timeout(started_at, self._timeout_ms)

    def send_drop(self) -> None:
        self._send({"op": "drop"})
        self._finish_if_done()

    def _send(self, message: Message) -> None:
        self.send_started()  # no other message may overtake it
        if self._connection:
            self._connection.send(message)

    # From the supervisor

    def _on_message(self, message: Message) -> None:
        if message["op"] == "born":
            self.pid = message["pid"]
            self._report_fork()
        elif message["op"] == "idle":
            self._on_idle(message.get("template"))
        elif not self._ended:
            self._on_run_message(message)

    def _on_run_message(self, message: Message) -> None:
        run_id, events = self.run_id, self._events
        match message["op"]:
            case "ready":
                if self._ready_timer:
                    self._ready_timer.cancel()
                # Only now is the supervisor listening for a later daemon.
                self.placement = self.placement._replace(address=self.address)
                events.ready(run_id)
            case "hello" if self.on_resumed:
                self.on_resumed(run_id, message["started_at"])
                self._watch_timeout(message["started_at"], message.get("timeout"))
            case "records":
                if records := wire.decode_records(message):
                    events.recorded(run_id, records)
            case "lock" | "unlock" | "kv_get" | "kv_put":
                events.asked(run_id, message)
            case "unstarted":
                self._ended = True
                events.prepare_failed(run_id)
            case "end":
                self._ended = True
                self._stop_watchdog()
                events.ended(run_id, wire.decode_outcome(message))
            case _:
                return  # from a later release
        if self.first_report:
            self.first_report.set()

    def _report_fork(self) -> None:
        if on_forked := self.on_forked:
            self.on_forked = None
            on_forked()

    def _on_idle(self, template: Message | None) -> None:
        self._stop_watchdog()
        if self._connection and self.pid:
            self._owner.on_idle(self, self._connection.detach(), template)
            self._connection = self.address = None
            self._finish_if_done()

    def on_disconnect(self) -> None:
        """The supervisor has gone. Whatever it had not sent is in its spool, or is lost."""
        self.close()
        self._report_fork()
        if not self._ended:
            self._read_spool()
        if self._ended:
            self._finish_if_done()
        elif self._may_have_started:
            self._owner.kill_orphans(self, self._end_as_lost)
        else:
            self._ended = True
            self._events.prepare_failed(self.run_id)

    def _read_spool(self) -> None:
        if path := self._owner.spool_path(self):
            with contextlib.suppress(ValueError):  # a damaged spool counts as none
                for message in Decoder().feed(spool.read(path) or b""):
                    self._on_message(message)

    def _end_as_lost(self, detail: str) -> None:
        self._end_with(Outcome(status="failure", reason="lost", detail=detail))

    def _end_with(self, outcome: Outcome) -> None:
        self._ended = True
        self._events.ended(self.run_id, outcome)
        if self.first_report:
            self.first_report.set()

    # A supervisor that does not respond

    def _get_watchdog(self) -> SupervisorWatchdog | None:
        if self._watchdog is None and self._connection and self.pid and not self._ended:
            self._watchdog = SupervisorWatchdog(self._connection, self.pid, self._on_unresponsive)
        return self._watchdog

    def _watch_timeout(self, started_at: int, timeout_ms: int | None) -> None:
        if timeout_ms is not None and (watchdog := self._get_watchdog()):
            elapsed_ms = max(0, clock.now() - started_at)
            watchdog.expect_timeout((timeout_ms - elapsed_ms) / 1000)

    def _on_unresponsive(self, outcome: Outcome) -> None:
        assert self.pid
        self.close()
        # The job first: once the supervisor is gone, its descendants cannot be found.
        send_signal([*descendants(self.pid), self.pid], signal.SIGKILL)
        self._owner.kill_orphans(self, lambda _detail: self._end_with(outcome))

    def _stop_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
            self._watchdog = None

    # Cleaning up

    def _finish_if_done(self) -> None:
        if self._stored and not self._connection:
            self._owner.on_finished(self)

    def _close_gate(self) -> None:
        if self._gate is not None:
            os.close(self._gate)
            self._gate = None

    def stop_reading(self) -> None:
        self._stop_watchdog()
        if self._connection:
            self._connection.stop_reading()

    def close(self) -> None:
        self._stop_watchdog()
        if self._ready_timer:
            self._ready_timer.cancel()
        if self._connection:
            self._connection.detach().close()
            self._connection = None
        self._close_gate()
