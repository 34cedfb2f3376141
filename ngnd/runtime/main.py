"""A job's life: prepare ahead of the tick, wait at the gate, then run."""

from __future__ import annotations

import gc
import io
import os
import sys

from ngnd.core.messages import CHANNEL_FD, GATE_FD
from ngnd.runtime.channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.core.messages import JobContext


def main() -> int:
    for descriptor in (GATE_FD, CHANNEL_FD):
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    channel = Channel(CHANNEL_FD)
    try:
        run = _prepare(channel.brief(), channel)
        gc.freeze()  # no collection, at the tick or at exit, need look at what is loaded by now
        gc.enable()
        channel.send({"op": "ready"})
    except ConnectionError:
        return 0  # discarded while it was loading
    return run() if os.read(GATE_FD, 1) else 0


def _prepare(brief: JobContext, channel: Channel) -> Callable[[], int]:
    kind = brief["target"]["type"]
    if kind == "api":
        _skip_tls_if_unused(brief["target"]["url"])
        from ngnd.runtime.api import ApiTarget

        return ApiTarget(brief, channel).run
    if kind == "handler":
        from ngnd.runtime.handler import Handler

        return Handler(brief, channel).run
    from ngnd.runtime.task_file import TaskFile

    return TaskFile(brief, channel).run


def _skip_tls_if_unused(url: str) -> None:
    """`http.client` loads OpenSSL if it can, which takes longer than a plain request does."""
    has_proxy = any(name.lower() == "http_proxy" for name in os.environ)
    if url.startswith("http://") and not has_proxy:
        sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]  # makes `import ssl` fail
