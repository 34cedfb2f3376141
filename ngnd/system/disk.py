"""How much room a disk has."""

from __future__ import annotations

import os
import sys


def free_bytes(file: str) -> int:
    """What this process can still write to the disk that holds a file. 0 if its folder is gone."""
    try:
        usage = os.statvfs(os.path.dirname(os.path.abspath(file)))
    except OSError:
        return 0
    if usage.f_blocks == 0:  # a file system that reports no size, such as ramfs
        return sys.maxsize
    return usage.f_frsize * (usage.f_bfree if os.geteuid() == 0 else usage.f_bavail)
