"""The Python target: a task file, with its hooks around it."""

from __future__ import annotations

import os
import sys
from types import ModuleType

from ngnd.runtime import imports
from ngnd.runtime.attempt import Attempt
from ngnd.runtime.calls import fit
from ngnd.runtime.context import TaskContext
from ngnd.runtime.results import trace
from ngnd.runtime.slot import abort_on_term, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

    from ngnd.core.messages import JobContext
    from ngnd.runtime.channel import Channel

PACKAGE = "ngn_tasks"  # the task's folder, for `from . import helper`
SKIPPED = "should_skip returned true"


class TaskFile(Attempt):
    def __init__(self, brief: JobContext, channel: Channel) -> None:
        super().__init__(brief, channel)
        path, source = brief["target"]["path"], brief["target"]["code"].removeprefix("\ufeff")
        self._ctx = TaskContext(brief, channel)
        self._module = _new_module(path, channel if brief["target"].get("root_only") else None)
        self._code: CodeType | Exception
        # The compiler's warnings quote their line, which may be the one with `env` in it.
        stderr, sys.stderr = sys.stderr, None
        try:
            self._code = compile(source, path, "exec", dont_inherit=True)
        except Exception as error:
            self._code = error
        sys.stderr = stderr
        sys.argv = [path, *brief["target"].get("args", ())]
        imports.after_import("linecache", lambda: _remember_source(path, source))
        if "async def" in source:
            self.caller.loop()
        abort_on_term(self._ctx.run.signal)

    def run(self) -> int:
        self._ctx.run._begin()
        try:
            self._load()
        except BaseException as error:
            self.fail(error, retry=False)
            return self.exit_code
        failure = self.perform(self._work)
        if self.outcome["status"] != "skipped":
            self._follow_up(failure)
        self.caller.close()
        return self.exit_code

    def succeed(self, result: object) -> None:
        if result is self:
            self.report(status="skipped", skip_reason=SKIPPED)
        else:
            self._flush()
            super().succeed(result)

    def _load(self) -> None:
        if isinstance(self._code, Exception):
            raise self._code
        exec(self._code, vars(self._module))
        if not callable(getattr(self._module, "task", None)):
            raise TypeError(f"{self._module.__file__} has no function task; add def task(ctx)")

    def _work(self) -> object:
        # A guard that raises fails the run: it has not said that the work may go ahead.
        if hasattr(self._module, "should_skip") and self._call("should_skip"):
            return self
        result = self._call("task")
        if self._ctx.run._unawaited:
            raise RuntimeError("a queue was not worked: in async code, write `await queue.work()`")
        return result

    def _follow_up(self, failure: BaseException | None) -> None:
        if failure is None:
            self._hook("on_success")
        else:
            self._hook("on_error", failure)
        self._hook("on_complete")
        would_retry = failure is not None and now() < (self.brief["retry_until"] or 0)
        if would_retry and not self._hook("should_retry", failure):
            self.report(retry=False)
        self._ctx._finish()
        self._flush()

    def _hook(self, name: str, *arguments: object) -> bool:
        """Whether the hook agrees. One that is missing, or raises, has no say."""
        if not hasattr(self._module, name):
            return True
        try:
            verdict = self._call(name, *arguments)
            agrees = name != "should_retry" or bool(verdict)
        except BaseException as error:
            self.leave_if_forked(error)
            self.channel.log("error", f"{name} failed:\n{trace(error)}")
            return True
        self.leave_if_forked()
        return agrees

    def _call(self, name: str, *arguments: object) -> object:
        function = getattr(self._module, name)
        arguments += (self._ctx,)
        return self.caller.call(function, *fit(function, arguments, len(arguments)))

    def _flush(self) -> None:
        try:
            self._ctx._flush()
        except OSError as error:
            self.channel.log("error", f"the task's databases may not be on disk: {error}")


def _new_module(path: str, root_only: Channel | None) -> ModuleType:
    folder, name = os.path.split(os.path.splitext(path)[0])
    imports.read_afresh(folder, root_only)
    if "." in name or imports.is_taken(name):
        # A task in redis.py still has to find the real redis.
        name = f"{PACKAGE}.{name.replace('.', '_')}"
        sys.path.append(folder)
    else:
        imports.add_folder(folder)
    package = sys.modules[PACKAGE] = ModuleType(PACKAGE)
    package.__path__ = [folder]
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = path, PACKAGE
    return module


def _remember_source(path: str, source: str) -> None:
    """Have tracebacks quote the code that ran, even if the file has been edited since."""
    import io
    import linecache

    linecache.cache[path] = (len(source), None, io.StringIO(source, None).readlines(), path)
