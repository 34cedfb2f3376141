"""The handler target: a function from the registry that the settings name."""

from __future__ import annotations

import sys
from importlib import import_module
from operator import attrgetter

from ngnd.runtime.attempt import Attempt
from ngnd.runtime.imports import add_folder, read_afresh


class Handler(Attempt):
    def run(self) -> int:
        target = self.brief["target"]
        sys.dont_write_bytecode = True
        if target.get("root_only"):
            read_afresh(target["path"], root_only=self.channel)
        if target.get("path"):
            add_folder(target["path"])
        module, _, attribute = target["registry"].partition(":")
        try:
            work = attrgetter(attribute)(import_module(module)).resolve(target["key"])
        except BaseException as error:
            self.fail(error, retry=False)
            return self.exit_code
        if work is None:
            detail = f'no handler "{target["key"]}" in {target["registry"]}; add it, or fix the key'
            self.channel.log("error", detail)
            self.report(status="failure", reason="unknown", detail=detail, retry=False)
            return 1
        self.perform(work)
        self.caller.close()
        return self.exit_code
