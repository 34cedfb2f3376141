"""The handler target: a function from the registry that the settings name."""

from __future__ import annotations

import sys
from importlib import import_module
from operator import attrgetter

from ngnd.core.messages import helper_folder
from ngnd.runtime.imports import add_to_search_path, disable_bytecode_cache
from ngnd.runtime.python_runner import PythonRunner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ngnd.core.messages import JobContext
    from ngnd.runtime.supervisor_client import SupervisorClient


class HandlerRunner(PythonRunner):
    """Imports the registry at the tick, and calls the handler that the target names."""

    def __init__(self, context: JobContext, supervisor: SupervisorClient) -> None:
        super().__init__(context, supervisor)
        target = context["target"]
        sys.dont_write_bytecode = True
        if target.get("root_only"):
            disable_bytecode_cache(helper_folder(target), root_only=supervisor)
        if target.get("path"):
            add_to_search_path(helper_folder(target))

    def run(self) -> int:
        target = self.context["target"]
        module, _, attribute = target["registry"].partition(":")
        try:
            self.finish_preload()
            work = attrgetter(attribute)(import_module(module)).resolve(target["key"])
        except BaseException as error:
            self.fail(error, retry=False)
            return self.exit_code
        if work is None:
            detail = f'no handler "{target["key"]}" in {target["registry"]}; add it, or fix the key'
            self.supervisor.log("error", detail)
            self.report(status="failure", reason="unknown", detail=detail, retry=False)
            return 1
        context = None
        if work.wants_context:
            from ngnd.runtime.handler_context import HandlerContext  # only some handlers need it

            context = HandlerContext(lambda: self.context)
        self.perform(lambda: work(context))
        self.caller.close()
        return self.exit_code
