"""Looks at the host's units and mounts for the engine, off the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

from ngnd.core.requirements import Unmet
from ngnd.system.readiness import find_unmet
from ngnd.system.threads import ThreadPool


class HostProbe:
    """The real `RequirementProbe`. It has a thread only while it is in use."""

    def __init__(self) -> None:
        self._threads = ThreadPool("ngn-requires")
        self._closed = False

    def find_unmet(
        self, requirements: Collection[str], done: Callable[[Mapping[str, Unmet]], None]
    ) -> None:
        def deliver(unmet: Mapping[str, Unmet], error: BaseException | None) -> None:
            if error:
                unmet = {name: Unmet(f"{name} cannot be checked: {error}") for name in requirements}
            if not self._closed:
                done(unmet)

        self._threads.submit(functools.partial(find_unmet, requirements), deliver)

    def close(self) -> None:
        self._closed = True
        self._threads.close()
