"""The daemon's end of one supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from ngnd.core.launch import Placement, RunEvents
from ngnd.core.messages import Decoder, encode
from ngnd.core.run import Outcome, Run
from ngnd.core.spec import GO
from ngnd.executor import wire
from ngnd.system import spool

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.executor.supervised import SupervisedExecutor

GET_READY = 80  # seconds; longer than a supervisor itself waits for an interpreter


class Supervised:
    def __init__(self, owner: SupervisedExecutor, run: Run, events: RunEvents) -> None:
        self.run = run
        self.placement = Placement(run.executor, run.unit, run.address)
        self.address = run.address
        self.pid: int | None = None
        self.discarded = False
        self.on_born: Callable[[], None] | None = None  # also called if it never is
        self.on_hello: Callable[[int, int], None] = lambda run_id, started_at: None
        self.heard = asyncio.Event() if run.address else None  # for one that is being adopted
        self._owner, self._events = owner, events
        self._loop = owner.loop
        self._link: socket.socket | None = None
        self._gate: int | None = None
        self._decoder, self._unsent = Decoder(), bytearray()
        self._started = run.address is not None
        self._untold: int | None = None  # the start that the supervisor has yet to hear of
        self._over = self._stored = False
        self._patience: asyncio.TimerHandle | None = None
        self._failure: str | None = None

    @property
    def connected(self) -> bool:
        return self._link is not None

    def connect(self, link: socket.socket) -> None:
        self._link = link
        self._loop.add_reader(link.fileno(), self._read)

    def brief(self, spec: Message) -> None:
        if self._link:
            waiting, self._gate = os.pipe()
            data = encode(spec)
            with contextlib.suppress(ConnectionError):  # reading will find it gone
                self._post(data[socket.send_fds(self._link, [data], [waiting]) :])
            os.close(waiting)
            self._patience = self._loop.call_later(GET_READY, self._give_up)

    def _give_up(self) -> None:
        if self._link and self.pid and not self._over:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.fail(f"it was not ready after {GET_READY}s; does a path or a user look-up hang?")
            self._owner.mop_up(self, lambda _: None)

    def fail(self, why: str) -> None:
        """There is no supervisor to say so; the run fails when its time comes."""
        self.close()
        self._failure = why
        self._events.ready(self.run.id)

    # The engine's grip

    def start(self, now: int) -> None:
        if self._gate is not None:
            with contextlib.suppress(BrokenPipeError):  # it is dead, and we shall hear so
                os.write(self._gate, GO)
                self._started = True
            self._untold = now
            self._owner.started(self)
        elif self._failure:
            outcome = Outcome(status="failure", reason="spawn", detail=self._failure)
            self._loop.call_soon(self._events.ended, self.run.id, outcome)

    def tell_started(self) -> None:
        if (at := self._untold) is not None:
            self._untold = None
            self.send({"op": "started", "at": at})
            self._close_gate()

    def discard(self) -> None:
        self.discarded = self._over = self._stored = True
        self._owner.discarded(self)

    def kill(self, detail: str) -> None:
        self.send({"op": "kill", "detail": detail})

    def answer(self, request: int, value: object) -> None:
        self.send({"op": "answer", "id": request, "value": value})

    def stored(self, seq: int | None) -> None:
        self._stored = self._stored or seq is None
        self.send({"op": "stored", "seq": seq})
        self.tidy()

    # The link

    def send(self, message: Message) -> None:
        self.tell_started()
        self._post(encode(message))

    def _post(self, data: bytes) -> None:
        if self._link and data:
            backed_up = bool(self._unsent)
            self._unsent += data
            if not backed_up and not self._write():
                self._loop.add_writer(self._link.fileno(), self._write_more)

    def _write(self) -> bool:
        assert self._link
        try:
            del self._unsent[: self._link.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading will find it gone
        return not self._unsent

    def _write_more(self) -> None:
        if self._link and self._write():
            self._loop.remove_writer(self._link.fileno())

    def _read(self) -> None:
        assert self._link
        try:
            data = self._link.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for message in self._decoder.feed(data):
            self._hear(message)
        if not data:
            self.close()
            self.vanished()

    def _hear(self, message: Message) -> None:
        run_id, events = self.run.id, self._events
        if (op := message.pop("op")) == "born":
            self.pid = message["pid"]
            self._announce_birth()
        elif op == "idle" and self._link and self.pid:
            self._loop.remove_reader(self._link.fileno())
            self._owner.pool.rest(self._link, self.pid)
            self._link = self.address = None
            self.tidy()
        elif self._over:
            return
        elif op == "ready":
            if self._patience:
                self._patience.cancel()
            # Only now can a later daemon ask it what happened.
            self.placement = self.placement._replace(address=self.address)
            events.ready(run_id)
        elif op == "hello":
            self.on_hello(run_id, message["started_at"])
        elif op == "records":
            if records := wire.decode_records(message):
                events.recorded(run_id, records)
        elif op == "unstarted":
            self._over = True
            events.prepare_failed(run_id)
        elif op == "end":
            self._over = True
            events.ended(run_id, wire.decode_outcome(message))
        elif op in wire.REQUEST_OPS:
            events.asked(run_id, {"op": op, **message})
        if self.heard:
            self.heard.set()

    def _announce_birth(self) -> None:
        if on_born := self.on_born:
            self.on_born = None
            on_born()

    def vanished(self) -> None:
        """The supervisor has gone. What it had not told us is in its spool, or is lost."""
        self._announce_birth()
        if not self._over and (path := self._owner.spool_of(self)):
            with contextlib.suppress(ValueError):  # damaged
                for message in Decoder().feed(spool.read(path) or b""):
                    self._hear(message)
        if self._over:
            self.tidy()
        elif self._started:
            self._owner.mop_up(self, self._lose)
        else:
            self._over = True
            self._events.prepare_failed(self.run.id)

    def _lose(self, detail: str) -> None:
        self._over = True
        self._events.ended(self.run.id, Outcome(status="failure", reason="lost", detail=detail))
        if self.heard:
            self.heard.set()

    def tidy(self) -> None:
        if self._stored and not self._link:
            self._owner.forget(self)

    def _close_gate(self) -> None:
        if self._gate is not None:
            os.close(self._gate)
            self._gate = None

    def stop_listening(self) -> None:
        if self._link:
            self._loop.remove_reader(self._link.fileno())

    def close(self) -> None:
        if self._patience:
            self._patience.cancel()
        self.stop_listening()
        if self._link:
            if self._unsent:
                self._loop.remove_writer(self._link.fileno())
            self._link.close()
            self._link = None
        self._close_gate()
