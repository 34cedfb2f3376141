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
    from ngnd.runtime.forked import TemplateState
    from ngnd.runtime.python_runner import PythonRunner


def main(template: TemplateState | None = None) -> int:
    """`template` is given in a process that was forked from the shared one."""
    for descriptor in (GATE_FD, CHANNEL_FD):
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    supervisor = SupervisorClient(CHANNEL_FD)
    try:
        context = supervisor.read_context()
        if "template" in context:
            run, template = _prepare_with_template(context, supervisor)
        else:
            run = _prepare(context, supervisor)
        if template is None:
            gc.freeze()  # later collections skip everything that is loaded by now
        gc.enable()
        supervisor.send({"op": "ready"})
    except ConnectionError:
        return 0  # the run was cancelled while it was being prepared
    if not os.read(GATE_FD, 1):  # blocks until the tick; end of file cancels the run
        return 0
    exit_code = run()
    return template.end_run(exit_code) if template else exit_code


def _prepare(context: JobContext, supervisor: SupervisorClient) -> Callable[[], int]:
    """Returns the function that runs the target. Only that target's module is imported."""
    if context["target"]["type"] == "api":
        from ngnd.runtime.api import ApiRunner

        return ApiRunner(context, supervisor).run
    runner = _python_runner(context, supervisor)
    runner.prepare(context)
    return runner.run


def _prepare_with_template(
    shared_context: JobContext, supervisor: SupervisorClient
) -> tuple[Callable[[], int], TemplateState]:
    """Returns in this process, and again in each run that is forked from the task's template."""
    from ngnd.runtime.preload import make_template

    runner = _python_runner(shared_context, supervisor)
    template = make_template(runner, shared_context["template"])
    if not supervisor.forked:
        supervisor.send({"op": "ready"})  # for the context of its own run
    context = supervisor.read_context()
    template.begin_run(context["variables"])
    runner.prepare(context)
    return runner.run, template


def _python_runner(context: JobContext, supervisor: SupervisorClient) -> PythonRunner:
    if context["target"]["type"] == "handler":
        from ngnd.runtime.handler import HandlerRunner

        return HandlerRunner(context, supervisor)
    from ngnd.runtime.task_file import TaskFileRunner

    return TaskFileRunner(context, supervisor)
