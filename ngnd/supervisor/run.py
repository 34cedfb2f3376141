"""One run, from its preparation to the moment that its outcome is safe."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios
import time
from typing import TYPE_CHECKING

from ngnd.core.spec import GO, Spec
from ngnd.supervisor.link import Link
from ngnd.supervisor.mask import Masker
from ngnd.supervisor.output import Output
from ngnd.supervisor.setting import Setting, SetupError
from ngnd.supervisor.spawn import Child, complaint
from ngnd.supervisor.tree import CgroupTree
from ngnd.supervisor.watch import Watch, over_memory
from ngnd.system import clock, credentials, journal, spool

if TYPE_CHECKING:
    from ngnd.core.messages import Message

WARM_UP = 60  # seconds for an interpreter to get ready
PATIENCE = 2  # seconds for the daemon to store the outcome, before it is spooled
TERM_LAG = 0.05  # systemd may signal the job a moment before us


class Supervisor:
    def __init__(self, spec: Spec, link: Link, gate: int, signals: int) -> None:
        self._spec, self._link, self._gate, self._signals = spec, link, gate, signals
        tags = spec["journal"] and journal.run_fields(spec["key"], spec["run_id"], spec["unit"])
        self._output = Output(spec["limits"]["output"], link.record, tags or None)
        self._watch = Watch(spec, link, self._output, signals)
        self._flawed = False
        self._exited: float | None = None  # when the job ended, if that was before we looked

    def run(self) -> None:
        spec, link, watch = self._spec, self._link, self._watch
        if spec["address"]:
            link.listen(spec["address"])
        refusal = spec["refusal"] or self._prepare()
        link.send({"op": "ready"})
        if not self._await_start(refused=refusal is not None):
            self._stand_down()
            return
        link.begin(started := watch.started_at or clock.now())
        late = (clock.now() - started) / 1000
        began = time.monotonic() - (late if 0 < late < 60 else 0)
        outcome = refusal or self._see_through(began)
        ended = started + round(((self._exited or time.monotonic()) - began) * 1000)
        self._flawed = outcome.get("reason") == "spawn"  # it may have left descriptors open
        if refusal is None:
            tree = watch.tree
            cpu_ms = tree.cpu_ms()
            outcome["cpu_ms"] = round(watch.cpu * 1000) if cpu_ms is None else cpu_ms
            outcome["memory_peak"] = tree.memory_peak() or watch.peak
        times = {"started_at": started, "ended_at": max(ended, started)}
        link.end({**outcome, **times, "tail": self._output.close(spec["tail"])})
        self._hand_over()

    def clear_away(self) -> bool:
        """Close all that the run had open, and say whether this process is fit for another."""
        watch = self._watch
        if not watch.all_stored or watch.verdict or watch.has_children or self._flawed:
            return False
        if watch.flooded:  # it has grown
            return False
        os.close(self._gate)
        os.chdir("/")
        watch.tree.close()
        self._link.close_door()
        return True

    def _prepare(self) -> Message | None:
        """All that can be done before the tick. Returns the outcome, if the job cannot start."""
        spec, watch = self._spec, self._watch
        try:
            if spec["unit"]:
                watch.tree = CgroupTree(spec["unit"], spec["limits"])
            self._setting = Setting(spec)
            if self._setting.secrets:
                self._output.masker = Masker(self._setting.secrets.values())
            if not spec["allow_setuid"]:
                credentials.prctl(credentials.PR_SET_NO_NEW_PRIVS, 1)
        except (SetupError, OSError) as error:
            return _failure("spawn", str(error))
        return self._spawn(self._gate, condition=spec["condition"] is not None)

    def _spawn(self, gate: int, *, condition: bool) -> Message | None:
        spec, watch = self._spec, self._watch
        try:
            watch.attach(Child(spec, self._setting, watch.tree, gate, condition=condition))
        except (SetupError, OSError) as error:
            return _failure("spawn", str(error))
        if watch.channel is None or spec["brief"] is None:
            return None
        if (target := spec["brief"]["target"]).get("root_only"):
            path = target["path"]
            watch.channel.helpers = os.path.dirname(path) if target["type"] == "python" else path
        watch.channel.send({**spec["brief"], "data_folder": self._setting.data_folder})
        deadline = time.monotonic() + WARM_UP
        while not watch.channel.ready and watch.status is None and not watch.dropped:
            if (left := deadline - time.monotonic()) < 0:
                watch.kill()
            watch.step(max(left, 0.1))
        if watch.channel.ready or watch.dropped:
            return None
        watch.kill()
        watch.run(time.monotonic())
        failure = self._judge()
        if failure.get("reason") in ("exit", None):
            said = watch.stderr.opening.decode(errors="replace").strip().rpartition("\n")[2]
            return _failure("spawn", f"Python did not start: {said or failure.get('detail')}")
        return failure

    def _await_start(self, *, refused: bool) -> bool:
        """Sleep through the tick: in a crowd, the processors are for the jobs that start."""
        link, watch = self._link, self._watch
        while link.daemon and watch.started_at is None and not watch.dropped:
            if not refused and (watch.status is not None or watch.verdict):
                break
            poll = select.poll()
            poll.register(link.daemon, select.POLLIN)
            if self._exited is None:
                poll.register(self._signals, select.POLLIN)
            ready = dict(poll.poll(1000))
            if self._signals in ready and len(ready) == 1 and _waiting_in(self._gate):
                self._exited = time.monotonic()
            elif not ready and _waiting_in(self._gate):
                break
            else:
                watch.step(0)
        if watch.dropped:
            return False
        if refused or watch.status is None:
            if watch.started_at is not None or _waiting_in(self._gate):
                return True
            if refused:
                return False
            watch.kill()
            watch.run(time.monotonic())
        # It is dead, so what it took from the pipe can no longer change.
        left = _waiting_in(self._gate)
        return left < len(GO) and (left > 0 or watch.started_at is not None)

    def _stand_down(self) -> None:
        self._watch.abandon()
        if not self._watch.dropped:
            # Both, since the daemon may die before it acts on what it is told.
            unstarted = b'{"op": "unstarted"}\n'
            self._spool(unstarted)
            self._link.flush(unstarted)

    def _see_through(self, began: float) -> Message:
        watch = self._watch
        watch.hear_signals()
        if watch.status is None or watch.populated:
            self._exited = None
        watch.run(began)
        if self._spec["condition"] is None:
            return self._judge()
        outcome = self._judge(condition=True)
        if outcome["status"] != "success":
            return outcome
        self._exited = None
        gate, release = os.pipe()
        if refusal := self._spawn(gate, condition=False):
            return refusal
        os.write(release, GO)
        os.close(gate)
        os.close(release)
        watch.run(began)
        return self._judge()

    def _judge(self, *, condition: bool = False) -> Message:
        spec, watch = self._spec, self._watch
        assert watch.status is not None
        if watch.verdict is None and watch.status in (-signal.SIGTERM, 128 + signal.SIGTERM):
            watch.step(TERM_LAG)
        code = watch.status
        ending: Message = {"signal": -code} if code < 0 else {"exit_code": code}
        how = f"killed by {_signal_name(-code)}" if code < 0 else f"exit code {code}"
        if watch.tree.hit_task_limit():
            self._output.remark("warning", f"it was held to {spec['limits']['tasks']} tasks")
        if watch.tree.ran_out_of_memory():
            watch.verdict = ("oom", over_memory(spec["limits"]["memory"]))
        if watch.verdict:
            reason, detail = watch.verdict
            if not (watch.work_was_done and reason == "timeout"):
                return _failure(reason, detail) | ending | {"retry": not watch.reports_success}
            self._output.remark("warning", f"the work was done, but a hook or thread was {detail}")
        if why := complaint(watch.stderr.opening, code, sandboxed=spec["sandbox"] is not None):
            return _failure("spawn", f"condition: {why}" if condition else why)
        if condition:
            if code == 1:
                return {"status": "skipped", "skip_reason": "condition not met"}
            return _failure("exit", f"condition: {how}") | ending if code else {"status": "success"}
        if watch.channel and watch.channel.outcome:
            return watch.channel.outcome | ending
        if code in spec["success_codes"]:
            return {"status": "success"} | ending
        return _failure("exit", how) | ending

    def _hand_over(self) -> None:
        """Stay until a daemon has stored the outcome, or it is spooled for the next one."""
        link, watch = self._link, self._watch
        watch.retire()
        until = time.monotonic() + PATIENCE
        while not watch.all_stored:
            left = until - time.monotonic()
            if left > 0 and link.daemon:
                watch.step(left)
            elif self._spool(link.story()) or (link.daemon and not link.unsent):
                return  # on a full disk, the daemon's ledger has room set aside
            elif link.daemon or link.door:
                until = time.monotonic() + PATIENCE
                watch.step(PATIENCE)
            else:
                return

    def _spool(self, story: bytes) -> bool:
        with contextlib.suppress(OSError):
            if path := self._spec["spool"]:
                spool.write(path, story)
                return True
        return False


def _failure(reason: str, detail: str) -> Message:
    return {"status": "failure", "reason": reason, "detail": detail}


def _waiting_in(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number <= signal.SIGSYS else f"signal {number}"
