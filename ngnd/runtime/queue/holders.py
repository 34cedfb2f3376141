"""Telling which leases belong to a process that has ended, so that they need not run out.

A process that claims jobs is a *holder*. It picks a random number, and for as long as it lives it
keeps a lock on the byte at that offset of the database's folder. The kernel drops the lock however
the process ends, and unlike a pid it means the same in every sandbox. The lock is not on the file,
since closing any descriptor of that would drop SQLite's own locks.
"""

from __future__ import annotations

import fcntl
import os
import struct
from itertools import count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sqlite3 import Connection

ABANDONED = 0  # the `wake_at` of a job whose holder has ended

_SERIAL_BITS = 22  # a lease's token is its holder's number, followed by a serial number
_LOWEST_NUMBER = 1 << 39  # so that its tokens are above the random ones of release 0.1
_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length and pid

# The leases lie in a short stretch of the index, which spares reading most delayed jobs.
_ABANDON = f"""
    UPDATE _ngn_jobs INDEXED BY _ngn_jobs_asleep SET wake_at = {ABANDONED}
    WHERE queue = :queue AND wake_at BETWEEN :now AND :now + :lease_ms
    AND status = 'leased' AND lease >> {_SERIAL_BITS} = :number
"""

_by_folder: dict[tuple[int, int, int], LeaseHolder] = {}  # by pid, device and inode


class LeaseHolder:
    """This process, as the holder of leases in the databases of one folder."""

    def __init__(self, folder: str) -> None:
        self._number = _LOWEST_NUMBER | int.from_bytes(os.urandom(5), "big")
        self._serials = count()
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._lock_byte(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._number)

    def new_token(self, db: Connection, queue: str, lease_ms: int) -> int:
        """The token for a lease that is taken in the caller's transaction."""
        db.execute(
            "INSERT OR IGNORE INTO _ngn_holders VALUES (?, ?, ?)", (queue, self._number, lease_ms)
        )
        return self._number << _SERIAL_BITS | next(self._serials) % (1 << _SERIAL_BITS)

    def end_abandoned_leases(self, db: Connection, queue: str, now: int) -> None:
        """Make the leases of holders that have ended due, for `claims.wake`."""
        others = "SELECT number, lease_ms FROM _ngn_holders WHERE queue = ? AND number != ?"
        for number, lease_ms in db.execute(others, (queue, self._number)).fetchall():
            if self._lock_byte(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, number) != fcntl.F_UNLCK:
                continue
            values = {"queue": queue, "number": number, "lease_ms": lease_ms, "now": now}
            if db.execute(
                "SELECT 1 FROM _ngn_queues WHERE name = ? AND leased", [queue]
            ).fetchall():
                db.execute(_ABANDON, values)
            db.execute("DELETE FROM _ngn_holders WHERE queue = :queue AND number = :number", values)

    def _lock_byte(self, command: int, kind: int, offset: int) -> int:
        """For F_OFD_GETLK, returns the kind of lock that is in the way."""
        request = _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self._descriptor, command, request))[0])


def holder_for(database_path: str) -> LeaseHolder:
    folder = os.path.dirname(database_path)
    status = os.stat(folder)
    key = os.getpid(), status.st_dev, status.st_ino
    if key not in _by_folder:
        _by_folder.setdefault(key, LeaseHolder(folder))  # of two threads, the first one's stays
    return _by_folder[key]
