"""Notification of changes to files, through inotify(7)."""

from __future__ import annotations

import ctypes
import os
import struct
from typing import NamedTuple

MODIFY = 0x2
ATTRIB = 0x4
CLOSE_WRITE = 0x8
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
DELETE_SELF = 0x400
MOVE_SELF = 0x800
OVERFLOW = 0x4000
ISDIR = 0x40000000
_EXCL_UNLINK = 0x4000000
_MASK_ADD = 0x20000000

_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


class InotifyEvent(NamedTuple):
    """One change, with the number of the watch that saw it."""

    watch: int
    mask: int
    name: str  # empty if it concerns the watched thing itself


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Inotify:
    """A non-blocking inotify instance. Call `events` when `fd` is readable."""

    def __init__(self) -> None:
        self.fd = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def watch(self, path: str, mask: int) -> int:
        """Watching one thing twice gives the same number, and the events of both masks."""
        mask |= _MASK_ADD | _EXCL_UNLINK
        return _checked(_libc.inotify_add_watch(self.fd, os.fsencode(path), mask))

    def unwatch(self, watch: int) -> None:
        _libc.inotify_rm_watch(self.fd, watch)  # fails only if the file has been deleted

    def events(self) -> list[InotifyEvent]:
        """The events that are waiting, up to a few thousand."""
        try:
            data = os.read(self.fd, 1 << 17)
        except BlockingIOError:
            return []
        events, offset = [], 0
        while offset < len(data):
            watch, mask, _, length = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + length
            name = data[offset - length : offset].rstrip(b"\0")
            events.append(InotifyEvent(watch, mask, os.fsdecode(name)))
        return events

    def close(self) -> None:
        os.close(self.fd)
