"""The process that answers one delegate's queries of the history.

The scheduler starts it with the delegate's connection as standard input, and has no part in what
follows, so no query can delay a tick. Each query is a line of JSON: the name and the arguments
of a function that is marked `@delegated`. Each answer is a pickled pair of a value and an error.
Only root ever writes a pickle here, and only the delegate reads one.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pickle
import resource
import socket
import sqlite3
import sys
import time
from collections.abc import Sequence

from ngnd.api import chains, task_states  # noqa: F401  # they have queries too
from ngnd.api.granted_history import GrantedHistory
from ngnd.api.history import DELEGATED_QUERIES
from ngnd.core.problem import RefusedError
from ngnd.system.sqlite import has_code
from ngnd.system.trust import path_owner

MAX_QUERY_BYTES = 8 << 20  # `ngn status` may list the keys of very many tasks
QUERY_TIMEOUT_S = 5
IDLE_TIMEOUT_S = 10  # the client connects again if it has more to ask

_MAX_MEMORY_BYTES = 512 << 20
_NICENESS = 10
_OOM_SCORE = 500  # the scheduler's own is far lower
_STEPS_BETWEEN_CLOCK_READS = 1000


def main() -> None:
    path, uid, principals, folders = json.loads(sys.argv[-1])
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(str(_OOM_SCORE))
    gc.set_threshold(100_000)  # rows hold no cycles
    own_folders = [folder for folder in folders if path_owner(folder) == uid]
    with contextlib.suppress(OSError), socket.socket(fileno=0) as connection:
        connection.settimeout(IDLE_TIMEOUT_S)
        with connection.makefile("rb") as queries:
            while (query := queries.readline(MAX_QUERY_BYTES)).endswith(b"\n"):
                connection.sendall(answer(query, path, principals, own_folders))


def answer(query: bytes, path: str, principals: Sequence[str], own_folders: Sequence[str]) -> bytes:
    """The history is closed again before the answer is sent, which may take long."""
    try:
        with contextlib.closing(GrantedHistory(path, principals, own_folders)) as history:
            return pickle.dumps((_call(history, *json.loads(query)), None))
    except RefusedError as error:
        fault = str(error)
    except MemoryError:
        fault = "that is too much to read at once; ask for less"
    except sqlite3.Error as error:
        fault = f"cannot read the history: {error}"
        if has_code(error, "SQLITE_INTERRUPT"):
            fault = f"that takes over {QUERY_TIMEOUT_S}s to read; name a task, or ask for less"
    except Exception as error:  # the arguments are whatever the delegate sent
        fault = f"the scheduler cannot read this query: {type(error).__name__}"
    return pickle.dumps((None, fault))


def _call(
    history: GrantedHistory, name: str, arguments: list[object], options: dict[str, object]
) -> object:
    if name not in DELEGATED_QUERIES:
        raise RefusedError("only root and the group adm may read that")
    deadline = time.monotonic() + QUERY_TIMEOUT_S
    for db in history.connections():
        db.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CLOCK_READS)
    return DELEGATED_QUERIES[name](history, *arguments, **options)
