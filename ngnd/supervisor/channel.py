"""What a Python job says to its supervisor, checked and bounded before any of it is passed on."""

from __future__ import annotations

import json
import socket
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from ngnd.core import messages
from ngnd.core.text import storable
from ngnd.supervisor.link import Link
from ngnd.supervisor.output import PRIORITIES, Output
from ngnd.system.trust import only_root_can_change

if TYPE_CHECKING:
    from ngnd.core.messages import Message

MAX_REQUESTS = 1000  # locks held or awaited, and reads under way
MAX_UNSTORED = 16 << 20  # bytes; beyond this the job waits for the history
MAX_DETAIL, MAX_PATH = 2000, 4096
PACE, PER_PACE = 0.02, 400  # seconds, and messages for the daemon in them
REASONS = ("exit", "status", "throw", "timeout", "unknown", "spawn")


class Channel:
    """Its methods raise ValueError if the job breaks the protocol or a limit."""

    def __init__(self, job: socket.socket, link: Link, output: Output) -> None:
        self.socket, self.open, self.ready = job, True, False
        self.unsent = bytearray()
        self.outcome: Message | None = None
        self.rest_until = 0.0
        self.helpers: str | None = None  # the folder whose modules must be root's alone
        self._link, self._output = link, output
        self._decoder = messages.Decoder(messages.MAX_MESSAGE)
        self._reads: deque[Message] = deque()
        self._timings, self._keys = 0, set[int]()
        self._window, self._passed = 0.0, 0

    @property
    def listening(self) -> bool:
        backlog = max(self._link.kept_size, len(self._link.unsent), len(self.unsent))
        return self.open and backlog < MAX_UNSTORED and time.monotonic() >= self.rest_until

    def send(self, message: Message) -> None:
        self.unsent += messages.encode(message)
        self.write()

    def write(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def read(self) -> bool:
        """Take what has come, and say whether there was anything."""
        try:
            data = self.socket.recv(1 << 15, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self.open = False  # for good, if what follows raises
        for message in self._decoder.feed(data):
            self._take(message)
        self.open = bool(data)
        return self.open

    def answer(self, number: int, value: object) -> None:
        if (request := self._link.requests.get(number)) is None:
            return
        if request["op"] == "lock" and value:
            request["held"] = True
        else:
            del self._link.requests[number]
        self.send({"id": number, "value": value})
        if request["op"] == "kv_get":
            self._reads.popleft()
            self._read_next()

    def _take(self, message: Message) -> None:
        op, masker = message.get("op"), self._output.masker
        if op == "ready":
            self.ready = True
        elif op == "log":
            status = _text(message, "status")
            line = _text(message, "value", messages.MAX_MESSAGE).encode()
            status = status if status in PRIORITIES else "info"
            self._output.add("log", status, masker.whole(line) + b"\n")
        elif op == "outcome":
            self.outcome = self._checked(message)
        else:
            self._pace()
            self._pass_on(op, message)

    def _pace(self) -> None:
        if (now := time.monotonic()) > self._window:
            self._window, self._passed = now + PACE, 0
        self._passed += 1
        if self._passed > PER_PACE:
            self.rest_until = self._window

    def _pass_on(self, op: object, message: Message) -> None:
        link, masker = self._link, self._output.masker
        if op == "timing":
            self._timing(message)
        elif op == "kv_set":
            self._store(message)
        elif op == "kv_get":
            read = {"op": op, "id": _number(message, "id"), "key": _text(message, "key")}
            self._reads.append(read)
            if len(self._reads) > MAX_REQUESTS:
                raise ValueError(f"over {MAX_REQUESTS} reads at once")
            if len(self._reads) == 1:
                self._read_next()
        elif op == "lock":
            name = masker.text(_text(message, "name")).replace("\0", "")
            wait = None if message.get("wait") is None else int(_number(message, "wait"))
            self._ask({"op": op, "id": _number(message, "id"), "name": name, "wait": wait})
        elif op == "vet":
            why = self._vet(_text(message, "path", MAX_PATH))
            self.send({"id": _number(message, "id"), "value": why})
        elif op == "unlock":
            if link.requests.get(number := _number(message, "id"), {}).get("op") == "lock":
                del link.requests[number]
                link.send({"op": op, "id": number})
        else:
            raise ValueError("a message of an unknown kind")

    def _vet(self, path: str) -> str | None:
        """Only below the task's folder, or a sandboxed job could ask about any file."""
        if not (self.helpers and path.startswith(f"{self.helpers}/")) or "/../" in f"{path}/":
            return f"{path} is not in the task's folder"
        try:
            return only_root_can_change(path)
        except OSError as error:
            return f"{path}: {error.strerror}"

    def _read_next(self) -> None:
        """One at a time, as each answer may be large and the daemon must hold it."""
        while self._reads and not self._ask(self._reads[0]):
            self._reads.popleft()

    def _timing(self, message: Message) -> None:
        self._timings += 1
        if self._timings <= messages.MAX_TIMINGS:
            label = self._output.masker.text(_text(message, "label"))
            times = {name: _number(message, name) for name in ("started_at", "duration_ms")}
            self._link.record({"op": "timing", "label": label, **times})
        elif self._timings == messages.MAX_TIMINGS + 1:
            self._output.remark("warning", f"only {messages.MAX_TIMINGS} timings a run are kept")

    def _store(self, message: Message) -> None:
        key, value = _text(message, "key"), message.get("value")
        if value is not None:
            value = _text(message, "value", messages.MAX_VALUE)
        if any(text and self._output.masker.text(text) != text for text in (key, value)):
            raise ValueError("ctx.kv was given a secret, which the history must not hold")
        self._keys.add(hash(key))
        if len(self._keys) > messages.MAX_KEYS:
            raise ValueError(f"more than {messages.MAX_KEYS} kv keys in one run; use ctx.sqlite")
        self._link.record({"op": "kv_set", "key": key, "value": value})

    def _ask(self, request: Message) -> bool:
        if request["id"] in self._link.requests or len(self._link.requests) >= MAX_REQUESTS:
            self.send(
                {"id": request["id"], "error": f"over {MAX_REQUESTS} locks and reads at once"}
            )
            return False
        self._link.requests[request["id"]] = request
        self._link.send(request)
        return True

    def _checked(self, message: Message) -> Message:
        masker, status = self._output.masker, message.get("status")
        if status not in ("success", "failure", "skipped"):
            raise ValueError("an outcome without a status")
        outcome: Message = {"status": status, "retry": message.get("retry") is not False}
        if status == "failure":
            outcome["reason"] = message["reason"] if message.get("reason") in REASONS else "unknown"
        for name in ("detail", "skip_reason"):
            if message.get(name) is not None:
                text = _text(message, name, messages.MAX_MESSAGE)
                outcome[name] = masker.text(text)[:MAX_DETAIL]
        if message.get("result") is not None:
            try:
                result = json.dumps(
                    masker.value(message["result"]), ensure_ascii=False, allow_nan=False
                ).encode(errors="replace")
                if len(result) > messages.MAX_RESULT:
                    raise ValueError(f"it is over {messages.MAX_RESULT} bytes")
                outcome["result"] = result.decode()
            except (ValueError, RecursionError) as error:
                self._output.remark("warning", f"the result was not kept: {error}")
        return outcome


def _text(message: Message, name: str, limit: int = messages.MAX_NAME) -> str:
    value = message.get(name)
    if not isinstance(value, str) or len(value) > limit:
        raise ValueError(f"its {name} is not text of at most {limit} characters")
    return storable(value)


def _number(message: Message, name: str) -> Any:
    value = message.get(name)
    if not isinstance(value, int | float) or not abs(value) < 1 << 53:
        raise ValueError(f"its {name} is not a number")
    return value
