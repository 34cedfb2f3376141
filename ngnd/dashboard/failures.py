"""The runs that make tasks `failing`, which in a fleet may be on other hosts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from ngnd.api import summaries
from ngnd.api.history import Row
from ngnd.api.output import last_lines
from ngnd.core.problem import RefusedError
from ngnd.dashboard.site import page_context


def latest_failures(tasks: Iterable[Row]) -> dict[str, Row]:
    """By key, for each failing task whose run can be found. Each has its `last_lines`."""
    context = page_context()
    failures = {}
    # If the coordinator is down, none is given: this host's latest failure may be an old one.
    with contextlib.suppress(RefusedError):
        for key in (task["key"] for task in tasks if task["failures_in_row"]):
            if run := context.fleet and context.fleet.latest(key, "failure"):
                failures[key] = run | {"last_lines": last_lines(context.history, run)}
            elif run := summaries.last_failure(context.history, key):
                failures[key] = run
    return failures
