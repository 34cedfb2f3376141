"""What task files and handlers have in common."""

from __future__ import annotations

import faulthandler
import sys

from ngnd.runtime.calling import FunctionCaller
from ngnd.runtime.imports import after_import
from ngnd.runtime.results import describe, storable, trace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.core.messages import JobContext, Message
    from ngnd.runtime.supervisor_client import SupervisorClient


class PythonRunner:
    """Base of the runners that call a user's Python function and report how it ended.

    A runner may be made in a template, whose context has only the target and `preload`. What
    belongs to one run goes in `prepare`.
    """

    def __init__(self, context: JobContext, supervisor: SupervisorClient) -> None:
        self.context = context
        self.supervisor = supervisor
        self.caller = FunctionCaller()
        self.outcome: Message = {"op": "outcome"}
        self.exit_code = 0
        self.preload_warning: str | None = None
        self._preload_error: BaseException | None = None
        faulthandler.enable()  # a segfault leaves a traceback too
        after_import("logging", self._capture_logging)

    def prepare(self, context: JobContext) -> None:
        """Get ready, before the tick, for the run that `context` describes."""
        self.context = context

    def run(self) -> int:
        """Run the target, report its outcome, and return the exit code."""
        raise NotImplementedError

    def import_preloaded(self) -> bool:
        """Import the modules of `preload`. An error is kept for `finish_preload` to raise."""
        try:
            for name in self.context.get("preload", ()):
                __import__(name)
        except BaseException as error:
            self._preload_error = error
        return self._preload_error is None

    def finish_preload(self) -> None:
        """Call this at the tick. A run that has no template imports the modules only now."""
        if self.preload_warning:
            self.supervisor.log("warning", self.preload_warning)
        if self._preload_error is None:
            self.import_preloaded()
        if self._preload_error is not None:
            raise self._preload_error

    def perform(self, work: Callable[[], object]) -> BaseException | None:
        """Do the work and report its outcome. Returns the error, if it failed."""
        result = None
        try:
            result = self.caller.call(work)
        except SystemExit as exit_request:
            self.exit_if_forked(exit_request)
            self.exit_code = _exit_code_of(exit_request)
            if self.exit_code not in self.context.get("success_codes", (0,)):
                has_message = not isinstance(exit_request.code, (int, type(None)))
                detail = describe(exit_request) if has_message else f"exit code {self.exit_code}"
                self.report(status="failure", reason="exit", detail=detail)
                return exit_request
        except BaseException as error:
            self.fail(error)
            return error
        self.exit_if_forked()
        self.succeed(result)
        return None

    def succeed(self, result: object) -> None:
        if result is not None:
            try:
                self.outcome["result"] = storable(result)
            except Exception as error:
                # The work was done, and nothing depends on its result: it is still a success.
                self.outcome["detail"] = f"the result was not kept: {describe(error)}"
                self.supervisor.log("warning", self.outcome["detail"])
        self.report(status="success")

    def fail(self, error: BaseException, **fields: object) -> None:
        self.exit_if_forked(error)
        self.exit_code = 1
        self.supervisor.log("error", trace(error))
        self.report(status="failure", reason="throw", detail=describe(error), **fields)

    def report(self, **fields: object) -> None:
        self.outcome.update(fields)
        self.supervisor.send(self.outcome)

    def exit_if_forked(self, error: BaseException | None = None) -> None:
        """End a forked child that returns from the user's code, as a script's child would end."""
        if not self.supervisor.forked:
            return
        if error is None or isinstance(error, SystemExit):
            raise error or SystemExit
        sys.exit(trace(error))

    def _capture_logging(self) -> None:
        from ngnd.runtime.log_handler import install

        install(self.supervisor)


def _exit_code_of(exit_request: SystemExit) -> int:
    code = exit_request.code
    if code is None:
        return 0
    if not isinstance(code, int):
        return 1
    if code == 0:
        return 0
    return code % 256 or 1  # sys.exit(256) is a failure, though the kernel would report 0
