"""Keeping a long-lived process small. These calls are glibc's; other C libraries need none."""

from __future__ import annotations

import ctypes

M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)


def share_one_heap() -> None:
    """By default each thread gets its own heap, which keeps the most that it ever used."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(M_ARENA_MAX, 1)


def release_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
