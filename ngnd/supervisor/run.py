"""One run, from its preparation until its outcome is stored or spooled."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import sys
import termios
import time
from typing import TYPE_CHECKING

from ngnd.core.messages import encode, helper_folder
from ngnd.core.spec import GO, RunSpec
from ngnd.supervisor.environment import JobEnvironment, SetupError
from ngnd.supervisor.hints import setuid_hint
from ngnd.supervisor.journal_output import JournalOutput
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.mask import Masker
from ngnd.supervisor.monitor import JobMonitor, StopCause
from ngnd.supervisor.outcome import (
    command_outcome,
    condition_outcome,
    exit_fields,
    failure,
)
from ngnd.supervisor.output import RunLog
from ngnd.supervisor.spawn import JobCommand, launch_error, spawn
from ngnd.supervisor.tree import CgroupTree
from ngnd.system import clock, journal, spool

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_RUNTIME_READY_TIMEOUT_S = 60
_STORE_TIMEOUT_S = 2  # for the daemon to store the outcome, before it is spooled
_SIGTERM_WAIT_S = 0.05  # systemd may signal the job a moment before the supervisor
_GATE_CHECK_INTERVAL_MS = 1000
_ROWS_SEARCHED_FOR_HINTS = 20
_MAX_START_NOTICE_DELAY_S = 60  # a longer delay means that the clock was set


class Supervisor:
    """Takes one run through its stages: prepare, wait for the start, run, report."""

    def __init__(self, spec: RunSpec, link: DaemonLink, gate: int, signal_fd: int) -> None:
        self._spec = spec
        self._link = link
        self._gate = gate
        self._signal_fd = signal_fd
        journal_output = None
        if spec["journal"]:
            run_fields = journal.run_fields(spec["key"], spec["run_id"], spec["unit"])
            journal_output = JournalOutput(run_fields)
        self._log = RunLog(spec["limits"]["output"], link.queue_record, journal_output)
        self._monitor = JobMonitor(spec, link, self._log, signal_fd)
        self._commands = _commands_of(spec)
        self._spawn_failed = False
        # The monotonic time at which the job ended, if that was before the `started` message.
        self._early_exit_at: float | None = None

    def run(self) -> None:
        spec, link = self._spec, self._link
        link.timeout_ms = spec["timeout"]
        if spec["address"]:
            link.listen(spec["address"])
        setup_failure = spec["refusal"] or self._prepare()
        link.send({"op": "ready"})
        if not self._wait_for_start(setup_failed=setup_failure is not None):
            self._cancel()
            return

        started_at = self._monitor.started_at or clock.now()
        link.mark_started(started_at)
        started_monotonic = _to_monotonic(started_at)
        outcome = setup_failure or self._run_commands(started_monotonic)
        duration_s = (self._early_exit_at or time.monotonic()) - started_monotonic
        self._spawn_failed = outcome.get("reason") == "spawn"
        if setup_failure is None:
            outcome |= self._resource_usage()
        self._add_hints()
        outcome["started_at"] = started_at
        outcome["ended_at"] = started_at + max(0, round(duration_s * 1000))
        outcome["tail"] = self._log.close(spec["tail"])
        link.send_outcome(outcome)
        self._wait_until_stored()

    @property
    def reusable(self) -> bool:
        """Whether the finished run has left this process fit for another."""
        monitor = self._monitor
        return monitor.all_stored and not (
            monitor.stop_cause
            or monitor.has_children
            or monitor.had_heavy_output  # this process has grown
            or self._spawn_failed  # descriptors may have been left open
        )

    def close(self) -> None:
        os.close(self._gate)
        os.chdir("/")
        self._monitor.tree.close()
        self._link.close_listener()

    # Before the tick

    def _prepare(self) -> Message | None:
        """Bring the first command to the gate. Returns the outcome if that fails."""
        spec = self._spec
        try:
            if spec["unit"]:
                self._monitor.tree = CgroupTree(spec["unit"], spec["limits"])
            self._environment = JobEnvironment(spec)
            if self._environment.secrets:
                self._log.masker = Masker(self._environment.secrets.values())
        except (SetupError, OSError) as error:
            return failure("spawn", str(error))
        return self._spawn(self._commands[0], self._gate)

    def _spawn(self, command: JobCommand, gate: int) -> Message | None:
        """Start a command that waits at `gate`. Returns the outcome if that fails."""
        monitor = self._monitor
        try:
            monitor.attach(spawn(command, self._spec, self._environment, monitor.tree, gate))
        except (SetupError, OSError) as error:
            return failure("spawn", str(error))
        return None if command.context is None else self._load_runtime(command)

    def _load_runtime(self, command: JobCommand) -> Message | None:
        """Send the job runtime its context, and wait until it is ready."""
        monitor, channel, context = self._monitor, self._monitor.channel, command.context
        assert channel and context
        if context["target"].get("root_only"):
            channel.root_only_folder = helper_folder(context["target"])
        channel.send({**context, "data_folder": self._environment.data_folder})
        deadline = time.monotonic() + _RUNTIME_READY_TIMEOUT_S
        while not channel.ready and monitor.returncode is None and not monitor.discarded:
            if (left_s := deadline - time.monotonic()) < 0:
                monitor.kill()
            monitor.poll(max(left_s, 0.1))
        if channel.ready or monitor.discarded:
            return None
        self._kill_and_wait()
        outcome = self._outcome_of(command)
        if outcome.get("reason") not in ("exit", None):
            return outcome
        stderr = monitor.stderr.first_bytes.decode(errors="replace")
        last_line = stderr.strip().rpartition("\n")[2]
        return failure("spawn", f"Python did not start: {last_line or outcome.get('detail')}")

    def _kill_and_wait(self) -> None:
        self._monitor.kill()
        self._monitor.wait_for_exit(time.monotonic())

    def _wait_for_start(self, *, setup_failed: bool) -> bool:
        """Returns whether the run has started. If so, its outcome must be reported."""
        monitor = self._monitor
        self._sleep_until_started(setup_failed=setup_failed)
        if monitor.discarded:
            return False
        if setup_failed or monitor.returncode is None:
            # The gate counts too, since the daemon may have died just after writing to it.
            if monitor.started_at is not None or _unread_bytes(self._gate):
                return True
            if setup_failed:
                return False
            self._kill_and_wait()
        # The job is dead. It had started only if it took the first byte of GO from the gate.
        unread = _unread_bytes(self._gate)
        return unread < len(GO) and (unread > 0 or monitor.started_at is not None)

    def _sleep_until_started(self, *, setup_failed: bool) -> None:
        """Wait for the `started` message, or for a sign that it will not come.

        The job's output and exit are not handled yet. In a burst, that would take the processors
        from jobs that have still to start.
        """
        link, monitor = self._link, self._monitor
        while link.daemon and monitor.started_at is None and not monitor.discarded:
            if not setup_failed and (monitor.returncode is not None or monitor.stop_cause):
                return
            poller = select.poll()
            poller.register(link.daemon, select.POLLIN)
            if self._early_exit_at is None:
                poller.register(self._signal_fd, select.POLLIN)
            ready = [descriptor for descriptor, _ in poller.poll(_GATE_CHECK_INTERVAL_MS)]
            if ready == [self._signal_fd] and _unread_bytes(self._gate):
                self._early_exit_at = time.monotonic()
            elif not ready and _unread_bytes(self._gate):
                return  # the daemon has opened the gate, and then stalled
            else:
                monitor.poll(0)

    def _cancel(self) -> None:
        self._monitor.kill_unstarted()
        if not self._monitor.discarded:
            # Spooled as well as sent, since the daemon may die before it acts on the message.
            unstarted = {"op": "unstarted"}
            self._write_spool(encode(unstarted))
            self._link.send(unstarted)

    # From the tick on

    def _run_commands(self, started_monotonic: float) -> Message:
        """Run the commands in order, until one does not succeed. The first has been started."""
        monitor = self._monitor
        first, *others = self._commands
        monitor.handle_signals()
        if monitor.returncode is None or monitor.has_processes:
            self._early_exit_at = None  # the signal was not the job's end after all
        monitor.wait_for_exit(started_monotonic)
        outcome = self._outcome_of(first)
        for command in others:
            if outcome["status"] != "success":
                break
            self._early_exit_at = None
            outcome = self._run_command(command, started_monotonic)
        return outcome

    def _run_command(self, command: JobCommand, timeout_from: float) -> Message:
        """Spawn a command, start it at once, and wait for its outcome."""
        gate, gate_writer = os.pipe()
        if spawn_failure := self._spawn(command, gate):
            return spawn_failure
        os.write(gate_writer, GO)
        os.close(gate)
        os.close(gate_writer)
        self._monitor.wait_for_exit(timeout_from)
        return self._outcome_of(command)

    def _outcome_of(self, command: JobCommand) -> Message:
        """The outcome of the command that has just ended."""
        spec, monitor = self._spec, self._monitor
        returncode = monitor.returncode
        assert returncode is not None
        if outcome := self._outcome_if_stopped(returncode):
            return outcome
        sandboxed = spec["sandbox"] is not None
        if error := launch_error(monitor.stderr.first_bytes, returncode, sandboxed=sandboxed):
            return failure("spawn", f"condition: {error}" if command.is_condition else error)
        if command.is_condition:
            return condition_outcome(returncode)
        if monitor.channel and monitor.channel.outcome:
            return monitor.channel.outcome | exit_fields(returncode)
        return command_outcome(returncode, spec["success_codes"])

    def _outcome_if_stopped(self, returncode: int) -> Message | None:
        """The failure, if a timeout, a limit or a signal from outside ended the command."""
        monitor = self._monitor
        if monitor.stop_cause is None and returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            monitor.poll(_SIGTERM_WAIT_S)
        if held_back := monitor.tree.why_forks_failed():
            self._log.warn(held_back)
        if out_of_memory := monitor.tree.why_out_of_memory():
            monitor.stop_cause = StopCause("oom", out_of_memory)
        if monitor.stop_cause is None:
            return None
        reason, detail = monitor.stop_cause
        if monitor.succeeded_before_stop and reason == "timeout":
            self._log.warn(f"the work was done, but a hook or thread was {detail}")
            return None
        retry = not monitor.reported_success
        return failure(reason, detail) | exit_fields(returncode) | {"retry": retry}

    def _add_hints(self) -> None:
        if not self._spec["allow_setuid"]:
            output = self._log.latest_text(_ROWS_SEARCHED_FOR_HINTS)
            if hint := setuid_hint(output, sandboxed=self._spec["sandbox"] is not None):
                self._log.warn(hint)

    def _resource_usage(self) -> Message:
        """From the cgroup, or from the reaped processes where it did not count them all."""
        monitor = self._monitor
        return {
            "cpu_ms": max(monitor.tree.cpu_ms() or 0, round(monitor.cpu_s * 1000)),
            "memory_peak": monitor.sampler.peak_bytes(monitor.tree, monitor.peak_memory_bytes),
        }

    # After the job

    def _wait_until_stored(self) -> None:
        """Stay until a daemon has stored the outcome, or it is spooled for the next one."""
        link, monitor = self._link, self._monitor
        monitor.detach()
        deadline = time.monotonic() + _STORE_TIMEOUT_S
        while not monitor.all_stored:
            left_s = deadline - time.monotonic()
            if left_s > 0 and link.daemon:
                monitor.poll(left_s)
            elif self._write_spool(link.replay()):
                return
            elif link.daemon and not link.unsent_bytes:
                return  # the daemon has it all, and its ledger has room even on a full disk
            elif link.daemon or link.listener:
                deadline = time.monotonic() + _STORE_TIMEOUT_S
                monitor.poll(_STORE_TIMEOUT_S)
            else:
                return

    def _write_spool(self, messages: bytes) -> bool:
        """Returns whether the messages were spooled."""
        if not self._spec["spool"]:
            return False
        try:
            spool.write(self._spec["spool"], messages)
        except OSError:
            return False
        return True


def _commands_of(spec: RunSpec) -> list[JobCommand]:
    """The programs that the run starts, in order."""
    target = JobCommand(spec["argv"], stdin=spec["stdin"], context=spec["brief"])
    if spec["condition"] is None:
        return [target]
    return [JobCommand(spec["condition"], is_condition=True), target]


def _to_monotonic(started_at: int) -> float:
    """A start time that the daemon gave by the wall clock, on the monotonic clock."""
    delay_s = (clock.now() - started_at) / 1000
    return time.monotonic() - (delay_s if 0 < delay_s < _MAX_START_NOTICE_DELAY_S else 0)


def _unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
