"""The supervisor's line to whichever daemon is up. What none has stored is kept, and sent again."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ngnd.core.messages import Decoder, encode
from ngnd.system.credentials import peer_uid

if TYPE_CHECKING:
    from ngnd.core.messages import Message

MESSAGE_SIZE = 64 << 10


class Link:
    def __init__(self, daemon: socket.socket) -> None:
        self.daemon: socket.socket | None = daemon
        self.door: socket.socket | None = None
        self.unsent = bytearray()
        self.fresh: list[Message] = []  # records not yet sent
        self.kept_size = 0
        self.started_at: int | None = None
        self.requests: dict[int, Message] = {}  # unanswered, or locks that are held
        self._decoder = Decoder()
        self._kept: deque[tuple[int, bytes]] = deque()  # sent, by their last seq
        self._early = b""  # requests from a job that has started before we heard of it
        self._seq = 0
        self._end = b""

    def listen(self, address: str) -> None:
        self.door = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.door.bind(f"\0{address}")
        self.door.listen()

    def close_door(self) -> None:
        if self.door:
            self.door.close()

    def accept(self) -> None:
        assert self.door
        try:
            caller, _ = self.door.accept()
        except OSError:
            return
        if peer_uid(caller) != os.getuid():
            caller.close()
            return
        self.hang_up()
        self.daemon = caller
        self.unsent += self.story(with_requests=not self._end)
        self.write()

    def story(self, *, with_requests: bool = False) -> bytes:
        """All that a daemon which knows nothing of this run needs to hear."""
        hello = encode({"op": "hello", "started_at": self.started_at})
        requests = map(encode, self.requests.values()) if with_requests else ()
        return b"".join((hello, *(data for _, data in self._kept), *requests, self._end))

    def hang_up(self) -> None:
        if self.daemon:
            self.daemon.close()
        self.daemon, self._decoder = None, Decoder()
        self.unsent.clear()

    def read(self) -> list[Message]:
        """Call when there is something to read, or to wait until there is."""
        try:
            data = self.daemon.recv(1 << 16) if self.daemon else b""
        except OSError:
            data = b""
        if not data:
            self.hang_up()
        return self._decoder.feed(data)

    def send(self, message: Message) -> None:
        if self.started_at is None and "id" in message:
            self._early += encode(message)  # or a read would overtake the write before it
        else:
            self.flush(encode(message))

    def begin(self, started_at: int) -> None:
        self.started_at = started_at
        if early := self._early:
            self._early = b""
            self.flush(early)

    def record(self, item: Message) -> None:
        item["seq"] = self._seq = self._seq + 1
        self.fresh.append(item)

    def end(self, outcome: Message) -> None:
        self._end = encode({"op": "end", **outcome})
        self.flush(self._end)

    def flush(self, then: bytes = b"") -> None:
        data = b""
        if self.fresh and self.started_at is not None:  # until then, the run may never have a row
            data = b"".join(self._pack())
        if self.daemon:
            self.unsent += data + then
            self.write()

    def _pack(self) -> Iterator[bytes]:
        """The fresh records, in messages small enough for the daemon to read between two ticks."""
        fresh, self.fresh = self.fresh, []
        start = size = 0
        for stop, item in enumerate(fresh, 1):
            size += len(item.get("value") or "") + 200
            if size > MESSAGE_SIZE or stop == len(fresh):
                data = encode({"op": "records", "items": fresh[start:stop]})
                self._kept.append((item["seq"], data))
                self.kept_size += len(data)
                start, size = stop, 0
                yield data

    def write(self) -> None:
        try:
            if self.daemon and self.unsent:
                del self.unsent[: self.daemon.send(self.unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # reading will find it gone

    def stored(self, seq: int) -> None:
        while self._kept and self._kept[0][0] <= seq:
            self.kept_size -= len(self._kept.popleft()[1])
