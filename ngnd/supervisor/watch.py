"""Watching a started job to its end: output, timeout, limits and leftovers."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ngnd.core.spec import Spec
from ngnd.core.units import format_duration, format_size
from ngnd.supervisor import tree as processes
from ngnd.supervisor.channel import Channel
from ngnd.supervisor.link import Link
from ngnd.supervisor.output import Output, Stream
from ngnd.supervisor.spawn import Child

if TYPE_CHECKING:
    from ngnd.core.messages import Message

NEVER = float("inf")
FLUSH_AFTER = 0.05  # seconds for which records gather
SAMPLE_EVERY = 0.1
KILL_AGAIN = 0.1
PIPE_SIZE = 1 << 20
READ_SIZE = 1 << 16


class Watch:
    """The supervisor's one event loop."""

    def __init__(self, spec: Spec, link: Link, output: Output, signals: int) -> None:
        self.tree = processes.ProcessTree()
        self.channel: Channel | None = None
        self.stderr = Stream("stderr", "warning", output)
        self.status: int | None = None  # the main process's, as an exit code or minus a signal
        self.verdict: tuple[str, str] | None = None  # why we ended it: reason and detail
        self.started_at: int | None = None  # as the daemon says
        self.dropped = self.all_stored = self.work_was_done = False
        self.cpu = 0.0
        self.peak = 0
        self._spec, self._link, self._output, self._signals = spec, link, output, signals
        self._pid = 0
        self.has_children = self.flooded = False
        self._pipes: dict[int, Stream] = {}
        self._timers: dict[Callable[[], None], float] = {}

    def attach(self, child: Child) -> None:
        self._pid, self.status, self.has_children = child.pid, None, True
        self.stderr = Stream("stderr", "warning", self._output)
        self._pipes = {
            child.stdout: Stream("stdout", "info", self._output),
            child.stderr: self.stderr,
        }
        self.channel = Channel(child.channel, self._link, self._output) if child.channel else None

    @property
    def populated(self) -> bool:
        return self.tree.populated(self.has_children)

    @property
    def reports_success(self) -> bool:
        outcome = self.channel and self.channel.outcome
        return bool(outcome and outcome["status"] == "success")

    def run(self, began: float) -> None:
        """Until the job's last process has gone."""
        spec, limits = self._spec, self._spec["limits"]
        if spec["timeout"] is not None:
            self._timers[self._time_out] = began + spec["timeout"] / 1000
        if (limits["memory"] and "memory" not in self.tree.enforces) or (
            limits["tasks"] and "pids" not in self.tree.enforces
        ):
            self._after(0.01, self._sample)
        self._reap()
        while self.status is None:
            self.step()
        if not spec["wait_for_leftovers"] and self.verdict is None:
            self._timers.pop(self._time_out, None)
            self._after(spec["kill_after"] / 1000, self._kill_leftovers)
        while self.populated:
            self.step(also=self.tree.events)
        self._timers.clear()
        self._reap()
        self.drain()

    def drain(self) -> None:
        for descriptor, stream in list(self._pipes.items()):
            os.set_blocking(descriptor, False)
            # Bounded, since a process that has left the job may hold the pipe and write on.
            with contextlib.suppress(BlockingIOError):
                for _ in range(PIPE_SIZE // READ_SIZE + 1):
                    if descriptor in self._pipes:
                        self._read(descriptor)
            stream.close()
        while self._pipes:
            os.close(self._pipes.popitem()[0])
        while self.channel and self.channel.open and self._hear_job():
            pass

    def step(self, at_most: float = NEVER, also: int | None = None) -> None:
        """Wait for something to happen, and deal with it."""
        link, channel, poll = self._link, self.channel, select.poll()
        for descriptor in (self._signals, *self._pipes):
            poll.register(descriptor, select.POLLIN)
        if also is not None:
            poll.register(also, select.POLLPRI)
        if daemon := link.daemon:
            poll.register(daemon, select.POLLIN | select.POLLOUT * bool(link.unsent))
        if link.door and link.started_at is not None:
            poll.register(link.door, select.POLLIN)
        now = time.monotonic()
        wake = min(now + at_most, min(self._timers.values(), default=NEVER))
        if channel and channel.open:
            if wanted := select.POLLIN * channel.listening | select.POLLOUT * bool(channel.unsent):
                poll.register(channel.socket, wanted)
            wake = min(wake, channel.rest_until) if channel.rest_until > now else wake
        ready = dict(poll.poll(None if wake == NEVER else min(max(0, wake - now), 1e6) * 1000))
        for descriptor in self._pipes.keys() & ready:
            self._read(descriptor)
        if channel and channel.socket.fileno() in ready:
            if channel.unsent:
                channel.write()
            self._hear_job()
        if daemon and (events := ready.get(daemon.fileno())):
            link.write()
            for message in link.read() if events & ~select.POLLOUT else ():
                self._obey(message)
        if link.door and link.door.fileno() in ready:
            link.accept()
        if self._signals in ready:
            self.hear_signals()
        self._run_timers()

    def _run_timers(self) -> None:
        now = time.monotonic()
        for action in [action for action, at in self._timers.items() if at <= now]:
            if self._timers.pop(action, None) is not None:
                action()
        if self._link.fresh and self._link.flush not in self._timers:
            self._after(FLUSH_AFTER, self._link.flush)
        if (journal := self._output.journal) and journal.waiting:
            if journal.flush not in self._timers:
                journal.flush()
            if journal.waiting:
                self._timers.setdefault(journal.flush, now + 0.01)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers[action] = time.monotonic() + seconds

    def _read(self, descriptor: int) -> None:
        if data := os.read(descriptor, READ_SIZE):
            self._pipes[descriptor].feed(data)
            if len(data) == READ_SIZE and not self.flooded:
                self.flooded = True
                with contextlib.suppress(OSError):  # so that the job waits for us less often
                    fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        else:
            self._pipes.pop(descriptor).close()
            os.close(descriptor)

    def _hear_job(self) -> bool:
        assert self.channel
        try:
            return self.channel.read()
        except ValueError as error:
            self.stop("unknown", f"the job broke a limit: {error}")
            return False

    def _obey(self, message: Message) -> None:
        match message["op"]:
            case "started":
                self.started_at = message["at"]
            case "drop":
                self.dropped = True
            case "kill":
                self._reap()
                if self.status is None or self.populated or self._spec["condition"]:
                    self.stop("killed", message["detail"])
            case "answer" if self.channel:
                self.channel.answer(message["id"], message["value"])
            case "stored" if message["seq"] is None:
                self.all_stored = True
            case "stored":
                self._link.stored(message["seq"])

    def hear_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if signal.SIGTERM in os.read(self._signals, 4096):
                # In a scope, systemd has sent it to the job too.
                detail = "stopped from outside: by systemctl, a shutdown or a signal"
                self.stop("killed", detail, tell=self._spec["unit"] is None)
        self._reap()

    def _reap(self) -> None:
        try:
            while (found := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = found
                self.cpu += usage.ru_utime + usage.ru_stime
                self.peak = max(self.peak, usage.ru_maxrss << 10)
                if pid == self._pid:
                    self.status = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            self.has_children = False

    def stop(self, reason: str, detail: str, *, tell: bool = True) -> None:
        """TERM to every process now, and KILL if that is not enough."""
        if self.verdict is not None:
            return
        self.verdict, self.work_was_done = (reason, detail), self.reports_success
        self._timers.pop(self._kill_leftovers, None)
        if self._pid:
            self._after(self._spec["kill_after"] / 1000, self.kill)
        if tell and self._pid:
            # The main process may have been moved to a login session, as `su` does.
            pids = {*self.tree.pids(), *([self._pid] if self.status is None else [])}
            if self._spec["sandbox"]:
                pids.discard(self._pid)  # bubblewrap would die and lose the job's exit code
            processes.send(pids, signal.SIGTERM)
            processes.send(pids, signal.SIGCONT)

    def kill(self) -> None:
        if self._pid and self.status is None:
            processes.send([-self._pid, self._pid], signal.SIGKILL)
        self.tree.kill()
        self._after(KILL_AGAIN, self.kill)

    def abandon(self) -> None:
        """End a job that is still at its gate."""
        if self._pid and self.status is None:
            processes.send([-self._pid], signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def retire(self) -> None:
        """The job is over: its pid may be another's by the time that a late `kill` comes."""
        if self.channel:
            self.channel.socket.close()
        self._pid, self.channel = 0, None
        self._timers.clear()

    def _time_out(self) -> None:
        self.stop("timeout", f"still running after {format_duration(self._spec['timeout'] or 0)}")

    def _kill_leftovers(self) -> None:
        names = processes.describe(self.tree.pids())
        self._output.remark("warning", f"killed what was left running: {names}")
        self.kill()

    def _sample(self) -> None:
        """Enforce what no cgroup controller does."""
        limits, pids, enforced = self._spec["limits"], self.tree.pids(), self.tree.enforces
        resident, swapped, threads = processes.total(pids, "status", "VmRSS", "VmSwap", "Threads")
        memory = resident + swapped << 10
        if len(pids) > 1 and memory > self.peak:  # pages that they share count once
            memory = sum(processes.total(pids, "smaps_rollup", "Pss", "SwapPss")) << 10
        self.peak = max(self.peak, memory)
        if limits["memory"] and "memory" not in enforced and memory > limits["memory"]:
            self.verdict = self.verdict or ("oom", over_memory(limits["memory"]))
            self.kill()
        elif limits["tasks"] and "pids" not in enforced and threads > limits["tasks"]:
            self.verdict = self.verdict or ("killed", f"went over {limits['tasks']} tasks")
            self.kill()
        else:
            self._after(SAMPLE_EVERY, self._sample)


def over_memory(limit: int | None) -> str:
    if limit is None:
        return "the host ran out of memory"
    return f"went over its memory limit of {format_size(limit)}"
