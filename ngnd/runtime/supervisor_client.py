"""The job's end of its socket to the supervisor."""

from __future__ import annotations

import os
import sys
from _thread import RLock
from itertools import count

from ngnd.core.messages import MAX_MESSAGE_BYTES, Decoder, encode
from ngnd.core.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import Condition
    from typing import Any

    from ngnd.core.messages import JobContext, Message

_LOG_CHUNK_CHARS = MAX_MESSAGE_BYTES // 16  # a character may take 12 bytes of JSON
_POLL_INTERVAL_S = 0.1  # how often a waiting thread checks whether to give up


class SupervisorClient:
    """Sends the supervisor log lines, outcomes and requests, and reads its replies.

    Any thread may use it. A forked child may send, but cannot ask.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._decoder = Decoder()
        self.secrets: dict[str, str] = {}
        self.is_shared = False  # whether `ctx.kv` and `ctx.lock` are in a coordinator
        self._logs_to_stderr = False
        self._pid = os.getpid()
        self._send_lock = RLock()
        self._has_forked = False
        self._request_ids = count(1)
        self._answers: dict[int, Message] = {}
        self._answer_arrived: Condition | None = None
        self._reading = False
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=lambda: self._send_lock.release(),
            after_in_child=lambda: setattr(self, "_send_lock", RLock()),
        )

    @property
    def forked(self) -> bool:
        """Whether this is a child process, which must not report the run's outcome."""
        return os.getpid() != self._pid

    def read_context(self) -> JobContext:
        """Wait for the supervisor's first message, which describes the run."""
        if self.forked:  # from a template, so this process is a job in its own right
            self._pid, self._has_forked = os.getpid(), False
        while not (messages := self._read()):
            pass
        self.secrets = {name: os.environ.get(name, "") for name in messages[0]["secrets"]}
        for name in messages[0].get("file_secrets", ()):
            with open(self.secrets[name], encoding="utf-8-sig", errors="surrogateescape") as file:
                self.secrets[name] = file.read().strip()
        self._logs_to_stderr = messages[0].get("inline", False)
        self.is_shared = messages[0].get("is_shared", False)
        return messages[0]  # type: ignore[return-value]

    def send(self, message: Message) -> None:
        data = encode(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"this takes over {MAX_MESSAGE_BYTES} bytes as JSON; store less")
        with self._send_lock:
            if not self._has_forked:
                self._write(data)
                return
            import fcntl  # other processes write to the socket too

            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                self._write(data)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def log(self, status: str, text: str) -> None:
        if self._logs_to_stderr:
            print(text, file=sys.stderr, flush=True)
            return
        for start in range(0, len(text) or 1, _LOG_CHUNK_CHARS):
            chunk = printable(text[start : start + _LOG_CHUNK_CHARS])
            continued = start + _LOG_CHUNK_CHARS < len(text)
            self.send({"op": "log", "status": status, "value": chunk, "continued": continued})

    def ask(self, message: Message) -> int:
        """Send a request, and return the id to await its `answer` by."""
        if self.forked:
            raise RuntimeError("a child process cannot read ctx.kv or take a lock; do it in task()")
        request = next(self._request_ids)
        self.send({**message, "id": request})
        return request

    def answer(self, request: int, should_give_up: Callable[[], bool] = lambda: False) -> Any:
        """Wait for a reply, or return None on giving up. One waiting thread reads for all."""
        arrived = self._condition()
        with arrived:
            while request not in self._answers:
                if self._reading:
                    arrived.wait(_POLL_INTERVAL_S)
                else:
                    self._read_answers(arrived)
                if request not in self._answers and should_give_up():
                    return None
            reply = self._answers.pop(request)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def _condition(self) -> Condition:
        if self._answer_arrived is None:
            from threading import Condition

            with self._send_lock:
                self._answer_arrived = self._answer_arrived or Condition()
        return self._answer_arrived

    def _read_answers(self, arrived: Condition) -> None:
        from select import select

        self._reading = True
        arrived.release()
        try:
            if select([self._descriptor], [], [], _POLL_INTERVAL_S)[0]:
                self._answers.update((reply["id"], reply) for reply in self._read())
        finally:
            arrived.acquire()
            self._reading = False
            arrived.notify_all()

    def _read(self) -> list[Message]:
        data = os.read(self._descriptor, 1 << 16)
        if not data:
            raise ConnectionError("the run's supervisor has gone")
        return self._decoder.feed(data)

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]

    def _before_fork(self) -> None:
        self._send_lock.acquire()
        self._has_forked = True
