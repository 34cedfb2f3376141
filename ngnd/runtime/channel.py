"""The job's end of its link to the supervisor. Any thread may use it, and a fork may send."""

from __future__ import annotations

import os
from _thread import RLock
from itertools import count

from ngnd.core.messages import MAX_MESSAGE, Decoder, encode
from ngnd.core.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import Condition
    from typing import Any

    from ngnd.core.messages import JobContext, Message

LOG_PIECE = MAX_MESSAGE // 16  # characters, each of which may take 12 bytes of JSON
PATIENCE = 0.1  # seconds between looks at whether a wait should be given up


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._decoder = Decoder()
        self.secrets: dict[str, str] = {}
        self._pid = os.getpid()
        self._sending = RLock()
        self._shared = False
        self._ids = count(1)
        self._answers: dict[int, Message] = {}
        self._arrived: Condition | None = None
        self._reading = False
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=lambda: self._sending.release(),
            after_in_child=lambda: setattr(self, "_sending", RLock()),
        )

    @property
    def forked(self) -> bool:
        """Whether this is a child process, which does not speak for the run."""
        return os.getpid() != self._pid

    def brief(self) -> JobContext:
        while not (messages := self._read()):
            pass
        self.secrets = {name: os.environ.get(name, "") for name in messages[0]["secrets"]}
        return messages[0]  # type: ignore[return-value]

    def send(self, message: Message) -> None:
        data = encode(message)
        if len(data) > MAX_MESSAGE:
            raise ValueError(f"this takes over {MAX_MESSAGE} bytes as JSON; store less")
        with self._sending:
            if not self._shared:
                self._write(data)
                return
            import fcntl

            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                self._write(data)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def log(self, status: str, text: str) -> None:
        if len(text) > LOG_PIECE:  # the supervisor would not know a secret that is cut in two
            for secret in filter(None, self.secrets.values()):
                text = text.replace(secret, "***")
        for start in range(0, len(text) or 1, LOG_PIECE):
            piece = printable(text[start : start + LOG_PIECE])
            self.send({"op": "log", "status": status, "value": piece})

    def ask(self, message: Message) -> int:
        """Send a request, and return the id to await its `answer` by."""
        if self.forked:
            raise RuntimeError("a child process cannot read ctx.kv or take a lock; do it in task()")
        request = next(self._ids)
        self.send({**message, "id": request})
        return request

    def answer(self, request: int, give_up: Callable[[], bool] = bool) -> Any:
        """Wait for a reply; None once `give_up` is true. One waiting thread reads for them all."""
        arrived = self._condition()
        with arrived:
            while request not in self._answers:
                if self._reading:
                    arrived.wait(PATIENCE)
                else:
                    self._read_answers(arrived)
                if request not in self._answers and give_up():
                    return None
            reply = self._answers.pop(request)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def _condition(self) -> Condition:
        if self._arrived is None:
            from threading import Condition

            with self._sending:
                self._arrived = self._arrived or Condition()
        return self._arrived

    def _read_answers(self, arrived: Condition) -> None:
        from select import select

        self._reading = True
        arrived.release()
        try:
            if select([self._descriptor], [], [], PATIENCE)[0]:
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
        self._sending.acquire()
        self._shared = True
