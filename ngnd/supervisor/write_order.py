"""Telling which of a job's pipes was written to first."""

from __future__ import annotations

import select
from collections.abc import Collection, Iterable


class WriteOrder:
    """Pipes carry no times, but edge-triggered epoll lists them in the order of their first writes.

    That is all that can be known: later writes to a pipe that has not been read leave no sign.
    """

    def __init__(self, descriptors: Iterable[int]) -> None:
        self._epoll = select.epoll()
        for descriptor in descriptors:
            self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)

    def sort(self, descriptors: Collection[int]) -> list[int]:
        """Call this before each round of reads. What the last round left unread comes first."""
        places = {descriptor: place for place, (descriptor, _) in enumerate(self._epoll.poll(0))}
        return sorted(descriptors, key=lambda descriptor: places.get(descriptor, -1))

    def close(self) -> None:
        self._epoll.close()
