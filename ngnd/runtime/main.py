"""A job's main function: prepare before the tick, wait for the start signal, then run."""

from __future__ import annotations

import gc
import io
import os
import sys

from ngnd.core.messages import CHANNEL_FD, GATE_FD
from ngnd.runtime.supervisor_client import SupervisorClient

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
    supervisor = SupervisorClient(CHANNEL_FD)
    try:
        run = _prepare(supervisor.read_context(), supervisor)
        gc.freeze()  # later collections skip everything that is loaded by now
        gc.enable()
        supervisor.send({"op": "ready"})
    except ConnectionError:
        return 0  # the run was cancelled while it was being prepared
    if not os.read(GATE_FD, 1):  # blocks until the tick; end of file cancels the run
        return 0
    return run()


def _prepare(context: JobContext, supervisor: SupervisorClient) -> Callable[[], int]:
    """Returns the function that runs the target. Only that target's module is imported."""
    kind = context["target"]["type"]
    if kind == "api":
        _skip_tls_if_unused(context["target"]["url"])
        from ngnd.runtime.api import ApiRunner

        return ApiRunner(context, supervisor).run
    if kind == "handler":
        from ngnd.runtime.handler import HandlerRunner

        return HandlerRunner(context, supervisor).run
    from ngnd.runtime.task_file import TaskFileRunner

    return TaskFileRunner(context, supervisor).run


def _skip_tls_if_unused(url: str) -> None:
    """`http.client` loads OpenSSL if it can, which takes longer than a plain request does."""
    has_proxy = any(name.lower() == "http_proxy" for name in os.environ)
    if url.startswith("http://") and not has_proxy:
        sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]  # makes `import ssl` fail
