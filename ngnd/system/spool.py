"""Spools: what a supervisor leaves on disk when no daemon has stored its run's outcome.

A spool holds the messages that the supervisor would have sent.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection


def write(path: str, data: bytes) -> None:
    try:
        with open(f"{path}.part", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.rename(f"{path}.part", path)
    except FileNotFoundError:
        pass  # the state folder has been deleted, so no daemon will look for it
    except OSError:
        remove(f"{path}.part")
        raise


def read(path: str) -> bytes | None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read()
    return None


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def remove_all_except(folder: str, names: Collection[str]) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.removesuffix(".part") not in names:
                remove(os.path.join(folder, name))
