"""The least that a run of ngnd's kind can cost in Python: one blocking loop, for one job a second.

It has a scope made ahead, a synced claim and outcome, and two journal entries. It has no
supervisor, limits, timeout, output, change of user, indexes, threads or event loop.
"""

import itertools
import json
import os
import socket
import sqlite3
import sys
import time
from pathlib import Path

from ngnd.system import journal, scope, service

[[argv, _]] = json.loads(Path(sys.argv[1]).read_text())
manager, log = scope.SystemdManager(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
os.makedirs("/var/lib/ngn")
db = sqlite3.connect("/var/lib/ngn/floor.sqlite", isolation_level=None)
db.executescript("""PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    CREATE TABLE runs (id INTEGER PRIMARY KEY, status)""")
service.notify(READY=1)

for tick in itertools.count(int(time.time()) + 2):
    time.sleep(tick - 0.4 - time.time())
    gate, release = os.pipe()
    waiter = ["sh", "-c", 'read -r _ && exec "$@"', "sh", *argv]
    pid = os.posix_spawn("/bin/sh", waiter, {}, file_actions=[(os.POSIX_SPAWN_DUP2, gate, 0)])
    unit = scope.unit_name("floor", tick)
    manager.request_scope(unit, {"PIDs": [pid], "Slice": scope.SLICE})
    db.execute("INSERT INTO runs VALUES (?, NULL)", (tick,))
    time.sleep(tick - time.time())
    if not manager.scope_contains(unit, pid):
        raise SystemExit(f"{unit} was not made")
    os.write(release, b"\n")
    log.sendto(journal.fields(MESSAGE="started"), journal.SOCKET)
    db.execute("UPDATE runs SET status = ? WHERE id = ?", (os.waitpid(pid, 0)[1], tick))
    log.sendto(journal.fields(MESSAGE="ended"), journal.SOCKET)
    os.close(gate)
    os.close(release)
