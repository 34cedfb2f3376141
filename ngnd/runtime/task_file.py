"""The Python target: a task file, with its hooks around it."""

from __future__ import annotations

import os
import sys
from types import ModuleType

from ngnd.core.messages import helper_folder, package_folder
from ngnd.runtime import imports
from ngnd.runtime.calling import fit_arguments
from ngnd.runtime.context import TaskContext
from ngnd.runtime.python_runner import PythonRunner
from ngnd.runtime.results import describe, trace
from ngnd.runtime.run_info import abort_on_term, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    from ngnd.core.messages import JobContext
    from ngnd.runtime.supervisor_client import SupervisorClient

PACKAGE = "ngn_tasks"  # the folder of definitions, for `from . import helper`
_SKIP_REASON = "should_skip returned true"
_SKIPPED = object()  # in place of a result, when the task was not called


class TaskFileRunner(PythonRunner):
    """Compiles a task file before the tick; `run` executes it and calls its task and hooks."""

    def __init__(self, context: JobContext, supervisor: SupervisorClient) -> None:
        super().__init__(context, supervisor)
        path = context["target"]["path"]
        source = context["target"]["code"].removeprefix("\ufeff")
        self._undone: list[str] = []  # what has gone wrong since `task` ended
        self._module = _new_module(context["target"], supervisor)
        self._code: CodeType | Exception
        # The compiler's warnings quote their line, which may be the one with `env` in it.
        stderr, sys.stderr = sys.stderr, None
        try:
            self._code = compile(source, path, "exec", dont_inherit=True)
        except Exception as error:
            self._code = error
        sys.stderr = stderr
        sys.argv = [path, *context["target"].get("args", ())]
        imports.after_import("linecache", lambda: _remember_source(path, source))

    def prepare(self, context: JobContext) -> None:
        super().prepare(context)
        self._ctx = TaskContext._of_this_run = TaskContext(context, self.supervisor)
        if "async def" in context["target"]["code"]:
            self.caller.loop()  # imports asyncio before the tick
        abort_on_term(self._ctx.run.signal)

    def run(self) -> int:
        self._ctx.run._start_budget()
        try:
            self.finish_preload()
            self._load()
        except BaseException as error:
            self.fail(error, retry=False)
            return self.exit_code
        failure = self.perform(self._run_task)
        if self.outcome["status"] != "skipped":
            self._run_hooks(failure)
        self.caller.close()
        return self.exit_code

    def succeed(self, result: object) -> None:
        if result is _SKIPPED:
            self.report(status="skipped", skip_reason=_SKIP_REASON)
        else:
            self._flush()
            super().succeed(result)

    def _load(self) -> None:
        if isinstance(self._code, Exception):
            raise self._code
        exec(self._code, vars(self._module))
        if not callable(getattr(self._module, "task", None)):
            raise TypeError(f"{self._module.__file__} has no function task; add def task(ctx)")

    def _run_task(self) -> object:
        # A guard that raises fails the run: it has not said that the work may go ahead.
        if hasattr(self._module, "should_skip") and self._call("should_skip"):
            return _SKIPPED
        result = self._call("task")
        if self._ctx.run._unawaited:
            raise RuntimeError("a queue was not worked: in async code, write `await queue.work()`")
        return result

    def _run_hooks(self, failure: BaseException | None) -> None:
        if failure is None:
            self._run_hook("on_success")
        else:
            self._run_hook("on_error", failure)
        self._run_hook("on_complete")
        would_retry = failure is not None and now() < (self.context["retry_until"] or 0)
        if would_retry and not self._run_hook("should_retry", failure):
            self.report(retry=False)
        for path in self._ctx._roll_back_open_transactions():
            self._undone.append(f"a transaction on {path} was never committed")
            self.supervisor.log("error", f"{self._undone[-1]}, so it was rolled back")
        self._report_undone()
        self._flush()

    def _run_hook(self, name: str, *arguments: object) -> bool:
        """Call a hook if it is defined. Returns False only if should_retry answers no."""
        if not hasattr(self._module, name):
            return True
        self._report_undone(f"{name} did not finish")  # in case the process ends in it
        try:
            answer = self._call(name, *arguments)
            agrees = name != "should_retry" or bool(answer)
        except BaseException as error:
            self.exit_if_forked(error)
            self.supervisor.log("error", f"{name} failed:\n{trace(error)}")
            if not (isinstance(error, SystemExit) and not error.code):
                self._undone.append(f"{name} failed: {describe(error)}")
            return True
        self.exit_if_forked()
        return agrees

    def _report_undone(self, *more: str) -> None:
        """A success stays one, so that it is not retried, but the task gets a fault."""
        undone = "; ".join([*self._undone, *more]) or None
        if self.outcome["status"] == "success" and undone != self.outcome.get("undone"):
            self.report(undone=undone)

    def _call(self, name: str, *arguments: object) -> object:
        function = getattr(self._module, name)
        arguments += (self._ctx,)
        return self.caller.call(function, *fit_arguments(function, arguments, len(arguments)))

    def _flush(self) -> None:
        try:
            self._ctx._flush()
        except OSError as error:
            self.supervisor.log("error", f"the task's databases may not be on disk: {error}")


def _new_module(target: dict[str, Any], supervisor: SupervisorClient) -> ModuleType:
    path, folder = target["path"], helper_folder(target)
    name = os.path.splitext(os.path.basename(path))[0]
    top, project = package_folder(target), target.get("project")
    imports.disable_bytecode_cache(top, supervisor if target.get("root_only") else None)
    package = _add_packages(top, folder)
    # A task in redis.py still has to find the real redis, and one in shop.py the project's shop/.
    if project and not imports.is_importable(name) and _has_modules(f"{project}/{name}"):
        sys.path.append(project)
        if not os.path.exists(f"{project}/{name}/__init__.py"):  # or the task's file would win
            _add_package(name, f"{project}/{name}")
    if "." in name or imports.is_importable(name):
        name = f"{package}.{name.replace('.', '_')}"
        sys.path.append(folder)
    else:
        imports.add_to_search_path(folder)
    if project and project not in sys.path:
        sys.path.append(project)
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = path, package
    return module


def _add_packages(top: str, folder: str) -> str:
    """Make a package of each folder from `top` down to `folder`, and return the last one's name."""
    name, path = PACKAGE, top
    _add_package(name, path)
    for part in filter(None, folder.removeprefix(top).split("/")):
        name, path = f"{name}.{part.replace('.', '_')}", os.path.join(path, part)
        _add_package(name, path)
    return name


def _add_package(name: str, path: str) -> None:
    package = sys.modules[name] = ModuleType(name)
    package.__path__ = [path]


def _has_modules(folder: str) -> bool:
    try:
        return any(name.endswith(".py") for name in os.listdir(folder))
    except OSError:
        return False


def _remember_source(path: str, source: str) -> None:
    """Have tracebacks quote the code that ran, even if the file has been edited since."""
    import io
    import linecache

    linecache.cache[path] = (len(source), None, io.StringIO(source, None).readlines(), path)
