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
    """Base of the runners that call a user's Python function and report how it ended."""

    def __init__(self, context: JobContext, supervisor: SupervisorClient) -> None:
        self.context = context
        self.supervisor = supervisor
        self.caller = FunctionCaller()
        self.outcome: Message = {"op": "outcome"}
        self.exit_code = 0
        faulthandler.enable()  # a segfault leaves a traceback too
        after_import("logging", self._capture_logging)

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
