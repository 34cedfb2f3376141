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
        pass  # the state is deleted, so nobody will ever ask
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


def sweep(folder: str, wanted: Collection[str]) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.removesuffix(".part") not in wanted:
                remove(os.path.join(folder, name))
