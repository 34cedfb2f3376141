"""Monitoring a job until it ends: its output, timeout, limits and leftover processes."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import select
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ngnd.core.spec import RunSpec
from ngnd.core.units import format_duration
from ngnd.supervisor.channel import JobChannel
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.output import OutputStream, RunLog
from ngnd.supervisor.spawn import JobProcess
from ngnd.supervisor.tree import ProcessTree, describe_processes
from ngnd.supervisor.usage import UsageSampler
from ngnd.supervisor.write_order import WriteOrder
from ngnd.system.processes import send_signal

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.supervisor.syscall_filter import SyscallRefuser

_RECORD_BATCH_DELAY_S = 0.05
_JOURNAL_RETRY_S = 0.01
_KILL_INTERVAL_S = 0.1
_MAX_POLL_S = 1e6  # poll() takes milliseconds in 32 bits
_LARGE_PIPE_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_MAX_UNSTORED_BYTES = 256 << 10  # past this, the log's tail waits here, where its size is bounded


class StopCause(NamedTuple):
    """Why a job was stopped, as its outcome will say."""

    reason: str
    detail: str


class Deadline(NamedTuple):
    """When a timeout ends."""

    at: float  # monotonic
    timeout_ms: int

    @classmethod
    def after(cls, started_monotonic: float, timeout_ms: int | None) -> Deadline | None:
        if timeout_ms is None:
            return None
        return cls(started_monotonic + timeout_ms / 1000, timeout_ms)

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self.at

    @property
    def detail(self) -> str:
        return f"timed out after {format_duration(self.timeout_ms)}"


class JobMonitor:
    """The supervisor's event loop. It serves the job's pipes, the daemon, signals and timers."""

    def __init__(self, spec: RunSpec, link: DaemonLink, log: RunLog, signal_fd: int) -> None:
        self._spec = spec
        self._link = link
        self._log = log
        self._signal_fd = signal_fd
        self._timers: dict[Callable[[], None], float] = {}  # each action's monotonic time

        # The current command
        self.channel: JobChannel | None = None
        self.refuser: SyscallRefuser | None = None
        self.stdout = OutputStream("stdout", "info", log)
        self.stderr = OutputStream("stderr", "warning", log)
        self.stop_cause: StopCause | None = None
        self.succeeded_before_stop = False
        self.ignores_stop_requests = False  # only its timeout and its limits end it
        self._deadline: Deadline | None = None
        self.returncode: int | None = None  # of its main process; negative for a signal
        self._pid = 0
        self._pipes: dict[int, OutputStream] = {}
        self._write_order: WriteOrder | None = None

        # The whole run
        self.tree = ProcessTree()
        self.sampler = UsageSampler(spec["limits"])
        self.has_children = False
        self.stop_request: StopCause | None = None  # a kill or a signal, after which no step starts
        self.stopped_from_outside = False
        self.had_spawn_failure = False
        self.had_heavy_output = False
        self.cpu_s = 0.0
        self.peak_memory_bytes = 0

        # What the daemon has said
        self.started_at: int | None = None
        self.discarded = False  # the prepared run is not to start
        self.outcome_kept = False  # the ledger has it, and the keys, but not the output
        self.all_stored = False  # the outcome is stored, so the spool is no longer needed

    def attach(self, process: JobProcess, stdout: OutputStream, stderr: OutputStream) -> None:
        """Make a newly spawned command the current one."""
        self.detach()
        self._pid = process.pid
        self.returncode = self.stop_cause = None
        self.succeeded_before_stop = False
        self.has_children = True
        self.stdout, self.stderr = stdout, stderr
        self._pipes = {process.stdout: stdout, process.stderr: stderr}
        self.refuser = process.refuser
        if process.channel:
            self.channel = JobChannel(process.channel, self._link, self._log)
        self._write_order = WriteOrder(self._output_descriptors())

    def _output_descriptors(self) -> list[int]:
        return [*self._pipes, self.channel.socket.fileno()] if self.channel else [*self._pipes]

    def _in_order_written(self) -> list[int]:
        descriptors = self._output_descriptors()
        return self._write_order.sort(descriptors) if self._write_order else descriptors

    def detach(self) -> None:
        """Forget the finished job, whose pid may be reused before a late `kill` arrives."""
        if self.channel:
            self.channel.socket.close()
        if self.refuser:
            self.refuser.close()
        if self._write_order:
            self._write_order.close()
        self._pid = 0
        self._write_order = None
        self.channel = self.refuser = None
        self._cancel_command_timers()

    def _cancel_command_timers(self) -> None:
        """The timers for output stay, or a run of quick steps would send none until its end."""
        kept = (self._link.send_records, self._log.flush)
        self._timers = {action: at for action, at in self._timers.items() if action in kept}

    def cpu_ms(self) -> int:
        """From the cgroup, or from the reaped processes where it did not count them all."""
        return max(self.tree.cpu_ms() or 0, round(self.cpu_s * 1000))

    @property
    def has_processes(self) -> bool:
        return self.tree.is_populated(self.has_children)

    @property
    def reported_success(self) -> bool:
        outcome = self.channel and self.channel.outcome
        return bool(outcome and outcome["status"] == "success")

    def wait_for_exit(self, deadline: Deadline | None) -> None:
        """Run until the command's last process has gone."""
        spec = self._spec
        self._deadline = deadline
        if deadline:
            self._timers[self._on_timeout] = deadline.at
        self._call_later(self.sampler.first_delay_s(self.tree), self._sample_usage)
        self._reap()
        while self.returncode is None:
            self.poll()
        if not spec["wait_for_leftovers"] and self.stop_cause is None:
            self._timers.pop(self._on_timeout, None)
            self._call_later(spec["kill_after"] / 1000, self._kill_leftovers)
        while self.has_processes:
            self.poll(wake_when_empty=True)
        self._cancel_command_timers()
        self._reap()
        self._drain()

    def _drain(self) -> None:
        """Read what the finished command has left in its pipes and its channel."""
        for descriptor in self._in_order_written():
            if (stream := self._pipes.get(descriptor)) is None:
                self._drain_channel()
                continue
            os.set_blocking(descriptor, False)
            # Bounded, since a process that has left the job may hold the pipe and keep writing.
            with contextlib.suppress(BlockingIOError):
                for _ in range(_LARGE_PIPE_BYTES // _READ_BYTES + 1):
                    if descriptor in self._pipes:
                        self._read_pipe(descriptor)
            stream.close()
        for descriptor in self._pipes:
            os.close(descriptor)
        self._pipes.clear()
        self._drain_channel()

    def _drain_channel(self) -> None:
        while self.channel and self.channel.open and self._read_channel():
            pass

    # The event loop

    def poll(self, timeout_s: float = math.inf, *, wake_when_empty: bool = False) -> None:
        """Wait for events or the next timer, and handle them."""
        link, channel = self._link, self.channel
        self._schedule_flushes()
        # Before the poller, so that a rate limit that ends in between leaves no channel unwatched.
        timeout_ms = self._poll_timeout_ms(timeout_s)
        poller = self._make_poller()
        if wake_when_empty and self.tree.events_fd is not None:
            poller.register(self.tree.events_fd, select.POLLPRI)
        ready = dict(poller.poll(timeout_ms))

        for descriptor in filter(ready.__contains__, self._in_order_written()):
            if descriptor in self._pipes:
                self._read_pipe(descriptor)
            elif channel:
                channel.writer.flush()
                self._read_channel()
        if (refuser := self.refuser) and refuser.descriptor in ready:
            refuser.serve(ready[refuser.descriptor], self._log)
        if link.daemon and (events := ready.get(link.daemon.fileno())):
            link.flush()
            if events & ~select.POLLOUT:
                for message in link.read():
                    self._on_daemon_message(message)
            if link.daemon is None and self._spec.get("stdio"):
                self._stop("killed", "`ngn shell` has gone")
        if link.listener and link.listener.fileno() in ready:
            link.accept()
        if self._signal_fd in ready:
            self.handle_signals()
        self._run_due_timers()

    def _make_poller(self) -> select.poll:
        link, channel = self._link, self.channel
        poller = select.poll()
        for descriptor in (self._signal_fd, *self._pipes):
            poller.register(descriptor, select.POLLIN)
        if self.refuser and self.refuser.descriptor is not None:
            poller.register(self.refuser.descriptor, select.POLLIN)
        if link.daemon:
            poller.register(link.daemon, _poll_mask(read=True, write=link.unsent_bytes > 0))
        if link.listener and link.can_replay:
            poller.register(link.listener, select.POLLIN)
        if channel and channel.open:
            mask = _poll_mask(read=channel.wants_input, write=channel.writer.pending_bytes > 0)
            if mask:
                poller.register(channel.socket, mask)
        return poller

    def _poll_timeout_ms(self, timeout_s: float) -> float | None:
        now, channel = time.monotonic(), self.channel
        wake_at = min([now + timeout_s, *self._timers.values()])
        if channel and channel.open and channel.throttled_until > now:
            wake_at = min(wake_at, channel.throttled_until)
        if wake_at == math.inf:
            return None
        return min(max(0, wake_at - now), _MAX_POLL_S) * 1000

    def _call_later(self, delay_s: float, action: Callable[[], None]) -> None:
        self._timers[action] = time.monotonic() + delay_s

    def _run_due_timers(self) -> None:
        now = time.monotonic()
        for action in [action for action, at in self._timers.items() if at <= now]:
            if self._timers.pop(action, None) is not None:  # unless an earlier one cancelled it
                action()

    def _schedule_flushes(self) -> None:
        link, log, journal_output = self._link, self._log, self._log.journal_output
        is_keeping_up = link.started_at is not None and link.unstored_bytes < _MAX_UNSTORED_BYTES
        if log.needs_flush and is_keeping_up and log.flush not in self._timers:
            self._call_later(log.flush_delay_s, log.flush)
        if link.queued_records and link.send_records not in self._timers:
            self._call_later(_RECORD_BATCH_DELAY_S, link.send_records)
        journal = journal_output.journal if journal_output else None
        if journal and journal.waiting and journal.flush not in self._timers:
            journal.flush()
            if journal.waiting:
                self._call_later(_JOURNAL_RETRY_S, journal.flush)

    def _read_pipe(self, descriptor: int) -> None:
        data = os.read(descriptor, _READ_BYTES)
        if not data:
            self._pipes.pop(descriptor).close()
            os.close(descriptor)
            return
        self._pipes[descriptor].feed(data)
        if len(data) == _READ_BYTES and not self.had_heavy_output:
            self.had_heavy_output = True
            with contextlib.suppress(OSError):  # so that the job waits for us less often
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)

    def _read_channel(self) -> bool:
        assert self.channel
        try:
            return self.channel.read()
        except ValueError as error:
            self._stop("unknown", f"the job broke a limit: {error}")
            return False

    def _on_daemon_message(self, message: Message) -> None:
        match message["op"]:
            case "started":
                self.started_at = message["at"]
            case "drop":
                self.discarded = True
            case "kill":
                self._reap()
                self.stop_request = self.stop_request or StopCause("killed", message["detail"])
                # A command that has just ended keeps its outcome.
                is_running = self.returncode is None or self.has_processes
                if is_running and not self.ignores_stop_requests:
                    self._stop(*self.stop_request)
            case "answer" if self.channel:
                self.channel.answer(message["id"], message["value"])
            case "refuse" if self.channel:
                self.channel.answer(message["id"], None, message["error"])
            case "kept":
                self.outcome_kept = True
            case "stored" if message["seq"] is None:
                self.all_stored = True
            case "stored":
                self._link.mark_stored(message["seq"])

    def handle_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if signal.SIGTERM in os.read(self._signal_fd, 4096):
                detail = "stopped from outside: by systemctl, a shutdown or a signal"
                self.stop_request = self.stop_request or StopCause("killed", detail)
                self.stopped_from_outside = True
                if not self.ignores_stop_requests:
                    self._stop("killed", detail, cgroup_has_term=self._spec["unit"] is not None)
        self._reap()

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.has_children = False
                return
            if not pid:
                return
            self.cpu_s += usage.ru_utime + usage.ru_stime
            self.peak_memory_bytes = max(self.peak_memory_bytes, usage.ru_maxrss * 1024)
            if pid == self._pid:
                self.returncode = os.waitstatus_to_exitcode(status)

    # Stopping the job

    def _stop(self, reason: str, detail: str, *, cgroup_has_term: bool = False) -> None:
        """Send TERM to every process that systemd has not, and KILL after `kill_after`."""
        if self.stop_cause is not None:
            return
        self.stop_cause = StopCause(reason, detail)
        self.succeeded_before_stop = self.reported_success
        self._timers.pop(self._kill_leftovers, None)
        if not self._pid:
            return
        self._call_later(self._spec["kill_after"] / 1000, self.kill)
        pids = set(self.tree.strays() if cgroup_has_term else self.tree.pids())
        if self._spec["sandbox"]:
            pids.discard(self._pid)  # bubblewrap would die and lose the job's exit code
        send_signal(pids, signal.SIGTERM)
        send_signal(pids, signal.SIGCONT)

    def kill(self) -> None:
        """Send KILL to every process, and repeat that until none is left."""
        if self._pid and self.returncode is None:
            send_signal([-self._pid, self._pid], signal.SIGKILL)
        self.tree.kill()
        self._call_later(_KILL_INTERVAL_S, self.kill)

    def kill_and_wait(self) -> None:
        self.kill()
        self.wait_for_exit(None)

    def kill_unstarted(self) -> None:
        """End a job that has been spawned, but is still waiting for the signal to start."""
        if self._pid and self.returncode is None:
            send_signal([-self._pid], signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _on_timeout(self) -> None:
        assert self._deadline
        self._stop("timeout", self._deadline.detail)

    def _kill_leftovers(self) -> None:
        self._log.warn(f"killed what was left running: {describe_processes(self.tree.pids())}")
        self.kill()

    def _sample_usage(self) -> None:
        if broken := self.sampler.sample(self.tree):
            self.stop_cause = self.stop_cause or StopCause(*broken)
            self.kill()
        else:
            self._call_later(self.sampler.next_delay_s, self._sample_usage)


def _poll_mask(*, read: bool, write: bool) -> int:
    return (select.POLLIN if read else 0) | (select.POLLOUT if write else 0)
