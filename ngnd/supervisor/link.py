"""The supervisor's connection to the daemon, which may be restarted during a run."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ngnd.core.messages import Decoder, encode
from ngnd.system.credentials import peer_uid
from ngnd.system.socket_writer import SocketWriter

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_READ_BYTES = 64 << 10
_BATCH_BYTES = 64 << 10  # small enough for the daemon to parse without delaying a tick
_RECORD_OVERHEAD_BYTES = 200


class DaemonLink:
    """Sends a run's messages to the daemon, and replays those not yet stored to the next daemon."""

    def __init__(self, daemon: socket.socket) -> None:
        self.daemon: socket.socket | None = daemon  # None while no daemon is connected
        self.listener: socket.socket | None = None  # where a new daemon connects
        self.started_at: int | None = None
        self.timeout_ms: int | None = None  # a new daemon checks that it is enforced
        self.run: Message | None = None  # the daemon's description of the run
        self.queued_records: list[Message] = []  # not yet sent
        self.unstored_bytes = 0  # of records that were sent, but are not yet in the history
        self.requests: dict[int, Message] = {}  # by id: unanswered ones, and locks that are held
        self._writer: SocketWriter | None = SocketWriter(daemon)
        self._decoder = Decoder()
        self._unstored: deque[tuple[int, bytes]] = deque()  # each batch's last seq, and its message
        self._early_requests = b""
        self._last_seq = 0
        self._end_message = b""

    @property
    def unsent_bytes(self) -> int:
        return self._writer.pending_bytes if self._writer else 0

    @property
    def can_replay(self) -> bool:
        """Whether it is known if the job has started, which a new daemon would ask."""
        return self.started_at is not None or bool(self._end_message)

    def listen(self, address: str, run: Message | None) -> None:
        self.run = run
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.listener.bind(f"\0{address}")
        self.listener.listen()

    def close_listener(self) -> None:
        if self.listener:
            self.listener.close()

    def accept(self) -> None:
        """Switch to a new daemon that has connected."""
        assert self.listener
        try:
            peer, _ = self.listener.accept()
        except OSError:
            return
        if peer_uid(peer) != os.getuid():
            peer.close()
            return
        self._disconnect()
        self.daemon = peer
        self._writer = SocketWriter(peer)
        self._writer.write(self.replay(with_requests=not self._end_message))

    def replay(self, *, with_requests: bool = False) -> bytes:
        """The messages that bring a new daemon up to date with this run."""
        if self.started_at is None:
            return self._end_message
        hello = {"op": "hello", "started_at": self.started_at, "timeout": self.timeout_ms}
        parts = [encode(hello | {"run": self.run} if self.run else hello)]
        parts += [batch for _, batch in self._unstored]
        if with_requests:
            parts += map(encode, self.requests.values())
        parts.append(self._end_message)
        return b"".join(parts)

    def _disconnect(self) -> None:
        if self.daemon:
            self.daemon.close()
        self.daemon = self._writer = None
        self._decoder = Decoder()

    def read(self) -> list[Message]:
        """Call this when the daemon's socket is readable."""
        try:
            data = self.daemon.recv(_READ_BYTES) if self.daemon else b""
        except OSError:
            data = b""
        if not data:
            self._disconnect()
        return self._decoder.feed(data)

    def send(self, message: Message) -> None:
        """Send a message, after any queued records."""
        if self.started_at is None and "id" in message:
            # The job can start before the daemon says so, and records are held until it does.
            # Requests are held too, or a read would overtake the write before it.
            self._early_requests += encode(message)
        else:
            self._send_after_records(encode(message))

    def mark_started(self, started_at: int) -> None:
        self.started_at = started_at
        if requests := self._early_requests:
            self._early_requests = b""
            self._send_after_records(requests)

    def queue_record(self, record: Message) -> None:
        self._last_seq += 1
        record["seq"] = self._last_seq
        self.queued_records.append(record)

    def send_records(self) -> None:
        self._send_after_records(b"")

    def send_outcome(self, outcome: Message) -> None:
        self._end_message = encode({"op": "end", **outcome})
        self._send_after_records(self._end_message)

    def mark_unstarted(self) -> None:
        """The job is dead, and never started."""
        self._end_message = encode({"op": "unstarted"})

    def _send_after_records(self, data: bytes) -> None:
        records = b""
        # A run that has not started may never get a row for its records to refer to.
        if self.queued_records and self.started_at is not None:
            records = b"".join(self._take_batches())
        if self._writer:
            self._writer.write(records + data)

    def _take_batches(self) -> Iterator[bytes]:
        """Turn the queued records into messages, keeping each until it is stored."""
        records, self.queued_records = self.queued_records, []
        start = size = 0
        for stop, record in enumerate(records, 1):
            size += len(record.get("value") or "") + _RECORD_OVERHEAD_BYTES
            if size > _BATCH_BYTES or stop == len(records):
                batch = encode({"op": "records", "items": records[start:stop]})
                self._unstored.append((record["seq"], batch))
                self.unstored_bytes += len(batch)
                start, size = stop, 0
                yield batch

    def flush(self) -> None:
        """Call this when the daemon's socket is writable."""
        if self._writer:
            self._writer.flush()

    def mark_stored(self, seq: int) -> None:
        """The history has the records up to `seq`, so they need no replay."""
        while self._unstored and self._unstored[0][0] <= seq:
            _, batch = self._unstored.popleft()
            self.unstored_bytes -= len(batch)
