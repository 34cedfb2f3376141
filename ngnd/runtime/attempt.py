"""What task files and handlers share: running users' code, and reporting how it ended."""

from __future__ import annotations

import faulthandler
import sys

from ngnd.runtime.calls import Caller
from ngnd.runtime.imports import after_import
from ngnd.runtime.results import describe, storable, trace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.core.messages import JobContext, Message
    from ngnd.runtime.channel import Channel


class Attempt:
    def __init__(self, brief: JobContext, channel: Channel) -> None:
        self.brief = brief
        self.channel = channel
        self.caller = Caller()
        self.outcome: Message = {"op": "outcome"}
        self.exit_code = 0
        faulthandler.enable()  # a segfault leaves a traceback too
        after_import("logging", self._capture_logging)

    def perform(self, work: Callable[[], object]) -> BaseException | None:
        """Do the work and report its outcome. Returns the error, if it failed."""
        result = None
        try:
            result = self.caller.call(work)
        except SystemExit as stop:
            self.leave_if_forked(stop)
            self.exit_code = _exit_code(stop)
            if self.exit_code not in self.brief.get("success_codes", (0,)):
                said = not isinstance(stop.code, (int, type(None)))
                detail = describe(stop) if said else f"exit code {self.exit_code}"
                self.report(status="failure", reason="exit", detail=detail)
                return stop
        except BaseException as error:
            self.fail(error)
            return error
        self.leave_if_forked()
        self.succeed(result)
        return None

    def succeed(self, result: object) -> None:
        if result is not None:
            try:
                self.outcome["result"] = storable(result)
            except Exception as error:
                self.channel.log("warning", f"the result was not kept: {describe(error)}")
        self.report(status="success")

    def fail(self, error: BaseException, **fields: object) -> None:
        self.leave_if_forked(error)
        self.exit_code = 1
        self.channel.log("error", trace(error))
        self.report(status="failure", reason="throw", detail=describe(error), **fields)

    def report(self, **fields: object) -> None:
        self.outcome.update(fields)
        self.channel.send(self.outcome)

    def leave_if_forked(self, error: BaseException | None = None) -> None:
        """A child that falls out of the users' code ends there, as it would in a script."""
        if not self.channel.forked:
            return
        if error is None or isinstance(error, SystemExit):
            raise error or SystemExit
        sys.exit(trace(error))

    def _capture_logging(self) -> None:
        from ngnd.runtime.log_handler import install

        install(self.channel)


def _exit_code(stop: SystemExit) -> int:
    if isinstance(stop.code, int):
        return stop.code if 0 <= stop.code < 256 else stop.code % 256 or 1
    return 0 if stop.code is None else 1
