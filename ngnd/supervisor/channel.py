"""The supervisor's connection to a Python, api or handler job; see core/messages.py."""

from __future__ import annotations

import json
import socket
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from ngnd.core import messages
from ngnd.core.text import storable
from ngnd.supervisor.journal_output import PRIORITIES
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.output import OutputStream, RunLog
from ngnd.system.socket_writer import SocketWriter
from ngnd.system.trust import only_root_can_change

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_READ_BYTES = 32 << 10
_MAX_REQUESTS = 1000  # locks held or awaited, and reads under way
_MAX_BACKLOG_BYTES = 16 << 20  # beyond this the job waits for the history
_MAX_DETAIL_CHARS = 2000
_MAX_PATH_CHARS = 4096
# Limits the messages passed on, so that one job cannot keep the daemon busy.
_RATE_WINDOW_S = 0.02
_MAX_MESSAGES_PER_WINDOW = 400
_REASONS_A_JOB_MAY_GIVE = ("exit", "status", "throw", "timeout", "unknown", "spawn")


class JobChannel:
    """Validates, masks and rate-limits a job's messages, and passes them to the daemon.

    Its methods raise ValueError if the job breaks the protocol or a limit.
    """

    def __init__(self, job: socket.socket, link: DaemonLink, log: RunLog) -> None:
        self.socket = job
        self.writer = SocketWriter(job)
        self.open = True
        self.ready = False  # the job has loaded, and is waiting at its gate
        self.outcome: Message | None = None  # the last that the job reported
        self.throttled_until = 0.0  # monotonic
        self.root_only_folder: str | None = None  # whose modules only root may be able to change
        self._link = link
        self._log = log
        self._decoder = messages.Decoder(messages.MAX_MESSAGE_BYTES)
        self._kv_requests: deque[Message] = deque()
        self._log_streams: dict[str, OutputStream] = {}  # by status, in the middle of a text
        self._timing_count = 0
        self._key_hashes: set[int] = set()
        self._window_end = 0.0
        self._messages_in_window = 0

    @property
    def wants_input(self) -> bool:
        """False while the job must wait: for the rate limit, or for a backlog to clear."""
        link = self._link
        kv_chars = sum(len(request.get("value") or "") for request in self._kv_requests)
        backlog = max(link.unstored_bytes, link.unsent_bytes, self.writer.pending_bytes, kv_chars)
        throttled = time.monotonic() < self.throttled_until
        return self.open and backlog < _MAX_BACKLOG_BYTES and not throttled

    def send(self, message: Message) -> None:
        self.writer.write(messages.encode(message))

    def read(self) -> bool:
        """Handle the messages that have arrived. Returns whether there was any data."""
        try:
            data = self.socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self.open = False  # and it stays so if a message is invalid
        for message in self._decoder.feed(data):
            self._handle(message)
        self.open = bool(data)
        return self.open

    def answer(self, request_id: int, value: object, error: str | None = None) -> None:
        """Pass the daemon's answer to the job."""
        if (request := self._link.requests.get(request_id)) is None:
            return
        if request["op"] == "lock" and value:
            request["held"] = True  # a new daemon must learn of it
        else:
            del self._link.requests[request_id]
        self.send({"id": request_id, **({"error": error} if error else {"value": value})})
        if request["op"] != "lock":
            self._kv_requests.popleft()
            self._send_next_kv_request()

    def _handle(self, message: Message) -> None:
        op = message.get("op")
        if op == "ready":
            self.ready = True
        elif op == "log":
            self._on_log(message)
        elif op == "outcome":
            self.outcome = self._validate_outcome(message)
        else:
            self._count_against_rate_limit()
            self._handle_rate_limited(op, message)

    def _count_against_rate_limit(self) -> None:
        if (now := time.monotonic()) > self._window_end:
            self._window_end = now + _RATE_WINDOW_S
            self._messages_in_window = 0
        self._messages_in_window += 1
        if self._messages_in_window > _MAX_MESSAGES_PER_WINDOW:
            self.throttled_until = self._window_end

    def _handle_rate_limited(self, op: object, message: Message) -> None:
        match op:
            case "timing":
                self._on_timing(message)
            case "kv_set":
                self._link.queue_record({"op": "kv_set", **self._validate_kv_write(message)})
            case "kv_put":
                self._on_kv_put(message)
            case "kv_get":
                request_id, key = _number(message, "id"), _text(message, "key")
                self._queue_kv_request({"op": "kv_get", "id": request_id, "key": key})
            case "lock":
                self._on_lock(message)
            case "unlock":
                self._on_unlock(message)
            case "queue":
                self._on_queue(message)
            case "vet":
                problem = self._check_helper_module(_text(message, "path", _MAX_PATH_CHARS))
                self.send({"id": _number(message, "id"), "value": problem})
            case _:
                raise ValueError("a message of an unknown kind")

    def _on_log(self, message: Message) -> None:
        status = _text(message, "status")
        line = _text(message, "value", messages.MAX_MESSAGE_BYTES).encode()
        status = status if status in PRIORITIES else "info"
        stream = self._log_streams.pop(status, None) or OutputStream("log", status, self._log)
        if message.get("continued"):  # a secret may run on into the next message
            stream.feed(line)
            self._log_streams[status] = stream
        else:
            stream.feed(line + b"\n")
            stream.close()

    def _on_timing(self, message: Message) -> None:
        self._timing_count += 1
        if self._timing_count <= messages.MAX_TIMINGS:
            label = self._log.masker.mask_text(_text(message, "label"))
            times = {name: _number(message, name) for name in ("started_at", "duration_ms")}
            self._link.queue_record({"op": "timing", "label": label, **times})
        elif self._timing_count == messages.MAX_TIMINGS + 1:
            self._log.warn(f"only {messages.MAX_TIMINGS} timings a run are kept")

    def _on_queue(self, message: Message) -> None:
        mask = self._log.masker.mask_text
        path, name = _text(message, "path", _MAX_PATH_CHARS), _text(message, "name")
        numbers = {each: int(_number(message, each)) for each in ("dead", "died_at", "at")}
        self._link.queue_record({"op": "queue", "path": mask(path), "name": mask(name), **numbers})

    def _validate_kv_write(self, message: Message) -> Message:
        key, value = _text(message, "key"), message.get("value")
        if value is not None:
            value = _text(message, "value", messages.MAX_VALUE_CHARS)
        if any(text and self._log.masker.mask_text(text) != text for text in (key, value)):
            raise ValueError("ctx.kv was given a secret, which the history must not hold")
        self._key_hashes.add(hash(key))
        if len(self._key_hashes) > messages.MAX_KEYS:
            raise ValueError(f"more than {messages.MAX_KEYS} kv keys in one run; use ctx.sqlite")
        return {"key": key, "value": value}

    def _on_kv_put(self, message: Message) -> None:
        write = self._validate_kv_write(message)
        self._queue_kv_request({"op": "kv_put", "id": _number(message, "id"), **write})

    def _queue_kv_request(self, request: Message) -> None:
        self._kv_requests.append(request)
        if len(self._kv_requests) > _MAX_REQUESTS:
            raise ValueError(f"over {_MAX_REQUESTS} reads at once")
        if len(self._kv_requests) == 1:
            self._send_next_kv_request()

    def _send_next_kv_request(self) -> None:
        """One at a time, as each answer may be large and the daemon must buffer it."""
        while self._kv_requests and not self._send_request(self._kv_requests[0]):
            self._kv_requests.popleft()

    def _on_lock(self, message: Message) -> None:
        name = self._log.masker.mask_text(_text(message, "name")).replace("\0", "")
        wait = None if message.get("wait") is None else int(_number(message, "wait"))
        self._send_request({"op": "lock", "id": _number(message, "id"), "name": name, "wait": wait})

    def _on_unlock(self, message: Message) -> None:
        request_id = _number(message, "id")
        request = self._link.requests.get(request_id)
        if request and request["op"] == "lock":
            del self._link.requests[request_id]
            self._link.send({"op": "unlock", "id": request_id})

    def _send_request(self, request: Message) -> bool:
        """Send a request to the daemon. Returns False if it was refused here instead."""
        requests = self._link.requests
        if request["id"] in requests or len(requests) >= _MAX_REQUESTS:
            error = f"over {_MAX_REQUESTS} locks and reads at once"
            self.send({"id": request["id"], "error": error})
            return False
        requests[request["id"]] = request
        self._link.send(request)
        return True

    def _check_helper_module(self, path: str) -> str | None:
        """Why the job must not import this file, or None if it may."""
        # Only below the task's folder, or a sandboxed job could ask about any file.
        folder = self.root_only_folder
        if not (folder and path.startswith(f"{folder}/")) or "/../" in f"{path}/":
            return f"{path} is not in the task's folder"
        try:
            return only_root_can_change(path)
        except OSError as error:
            return f"{path}: {error.strerror}"

    def _validate_outcome(self, message: Message) -> Message:
        status = message.get("status")
        if status not in ("success", "failure", "skipped"):
            raise ValueError("an outcome without a status")
        outcome: Message = {"status": status, "retry": message.get("retry") is not False}
        if status == "failure":
            reason = message.get("reason")
            outcome["reason"] = reason if reason in _REASONS_A_JOB_MAY_GIVE else "unknown"
        for name in ("detail", "skip_reason", "undone"):
            if message.get(name) is not None:
                text = _text(message, name, messages.MAX_MESSAGE_BYTES)
                outcome[name] = self._log.masker.mask_text(text)[:_MAX_DETAIL_CHARS]
        if undone := outcome.get("undone"):
            outcome.setdefault("detail", undone)
        if message.get("result") is not None:
            try:
                outcome["result"] = self._encode_result(message["result"])
            except (ValueError, RecursionError) as error:
                outcome["detail"] = f"the result was not kept: {error}"
                self._log.warn(outcome["detail"])
        return outcome

    def _encode_result(self, result: object) -> str:
        masked = self._log.masker.mask_json(result)
        data = json.dumps(masked, ensure_ascii=False, allow_nan=False).encode(errors="replace")
        if len(data) > messages.MAX_RESULT_BYTES:
            raise ValueError(f"it is over {messages.MAX_RESULT_BYTES} bytes")
        return data.decode()


def _text(message: Message, name: str, max_chars: int = messages.MAX_NAME_CHARS) -> str:
    value = message.get(name)
    if not isinstance(value, str) or len(value) > max_chars:
        raise ValueError(f"its {name} is not text of at most {max_chars} characters")
    return storable(value)


def _number(message: Message, name: str) -> Any:
    value = message.get(name)
    if not isinstance(value, int | float) or not abs(value) < 1 << 53:  # NaN fails this too
        raise ValueError(f"its {name} is not a number")
    return value
