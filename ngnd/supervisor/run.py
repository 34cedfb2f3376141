"""One run, from its preparation until its outcome is stored or spooled."""

from __future__ import annotations

import os
import select
import time
from typing import TYPE_CHECKING

from ngnd.core.spec import GO, RunSpec
from ngnd.supervisor.hints import setuid_hint
from ngnd.supervisor.journal_output import JournalOutput
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.monitor import JobMonitor
from ngnd.supervisor.outcome import failure
from ngnd.supervisor.output import RunLog
from ngnd.supervisor.runtime_start import WarmSources
from ngnd.supervisor.sequence import StepSequence
from ngnd.supervisor.tree import CgroupTree
from ngnd.system import clock, journal, spool
from ngnd.system.descriptors import unread_bytes

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_STORE_TIMEOUT_S = 2  # for the daemon to store the outcome, before it is spooled
_GATE_CHECK_INTERVAL_MS = 1000
_ROWS_SEARCHED_FOR_HINTS = 20
_MAX_START_NOTICE_DELAY_S = 60  # a longer delay means that the clock was set


class Supervisor:
    """Takes one run through its stages: prepare, wait for the start, run, report."""

    def __init__(
        self, spec: RunSpec, link: DaemonLink, gate: int, signal_fd: int, sources: WarmSources
    ) -> None:
        self._sources = sources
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
        self._sequence = StepSequence(spec, self._monitor, self._log, link.queue_record, sources)
        # The monotonic time at which the job ended, if that was before the `started` message.
        self._early_exit_at: float | None = None

    def run(self) -> None:
        spec, link = self._spec, self._link
        link.timeout_ms = spec["timeout"]
        if spec["address"]:
            link.listen(spec["address"], spec.get("run"))
        setup_failure = spec["refusal"] or self._prepare()
        if standby := self._sources.standby:
            standby.close()
        link.send({"op": "ready"})
        if not self._wait_for_start(setup_failed=setup_failure is not None):
            self._cancel()
            return

        started_at = self._monitor.started_at or clock.now()
        link.mark_started(started_at)
        started_monotonic = _to_monotonic(started_at)
        outcome = setup_failure or self._run_steps(started_at, started_monotonic)
        duration_s = (self._early_exit_at or time.monotonic()) - started_monotonic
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
            or monitor.stop_request
            or monitor.has_processes
            or monitor.had_heavy_output  # this process has grown
            or monitor.had_spawn_failure  # descriptors may have been left open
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
        except OSError as error:
            return failure("spawn", str(error))
        self._monitor.tree.template_pid = self._sources.template.pid
        return self._sequence.prepare(self._gate)

    def _wait_for_start(self, *, setup_failed: bool) -> bool:
        """Returns whether the run has started. If so, its outcome must be reported."""
        monitor = self._monitor
        self._sleep_until_started(setup_failed=setup_failed)
        if monitor.discarded:
            return False
        if setup_failed or monitor.returncode is None:
            # The gate counts too, since the daemon may have died just after writing to it.
            if monitor.started_at is not None or unread_bytes(self._gate):
                return True
            if setup_failed:
                return False
            monitor.kill_and_wait()
        # The job is dead. It had started only if it took the first byte of GO from the gate.
        unread = unread_bytes(self._gate)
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
            if ready == [self._signal_fd] and unread_bytes(self._gate):
                self._early_exit_at = time.monotonic()
            elif not ready and unread_bytes(self._gate):
                return  # the daemon has opened the gate, and then stalled
            else:
                monitor.poll(0)

    def _cancel(self) -> None:
        link, monitor = self._link, self._monitor
        monitor.kill_unstarted()
        if monitor.discarded:
            return
        # Spooled as well as sent, since the daemon may die before it acts on the message.
        link.mark_unstarted()
        is_spooled = self._write_spool(link.replay())
        link.send({"op": "unstarted"})
        monitor.detach()
        # On a full disk, only this process can tell the next daemon that the fire has yet to run.
        while link.listener and not (is_spooled or monitor.discarded or monitor.stop_cause):
            monitor.poll(_STORE_TIMEOUT_S)
            is_spooled = not monitor.discarded and self._write_spool(link.replay())

    # From the tick on

    def _run_steps(self, started_at: int, started_monotonic: float) -> Message:
        monitor = self._monitor
        monitor.handle_signals()
        if monitor.returncode is None or monitor.has_processes or not self._sequence.has_one_step:
            self._early_exit_at = None  # the signal was not the run's end after all
        return self._sequence.run(started_at, started_monotonic)

    def _add_hints(self) -> None:
        if not self._spec["allow_setuid"]:
            output = self._log.latest_text(_ROWS_SEARCHED_FOR_HINTS)
            if hint := setuid_hint(output, sandboxed=self._spec["sandbox"] is not None):
                self._log.warn(hint)

    def _resource_usage(self) -> Message:
        monitor = self._monitor
        return {
            "cpu_ms": monitor.cpu_ms(),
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
            elif monitor.outcome_kept:
                return  # the ledger has room even on a full disk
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


def _to_monotonic(started_at: int) -> float:
    """A start time that the daemon gave by the wall clock, on the monotonic clock."""
    delay_s = (clock.now() - started_at) / 1000
    return time.monotonic() - (delay_s if 0 < delay_s < _MAX_START_NOTICE_DELAY_S else 0)
