"""Running one of ngnd's own modules in an interpreter of its own."""

from __future__ import annotations

import os
import sys

import ngnd

_IMPORT_PATH = os.path.dirname(os.path.dirname(os.path.abspath(ngnd.__file__)))


def command_for_module(module: str, *arguments: str) -> list[str]:
    """The command that calls the module's `main()`, which finds `arguments` at the end of argv.

    It can import only this release of ngnd and the standard library, whatever its environment.
    """
    code = f"import sys; sys.path[:0] = sys.argv[1:2]; import {module} as module; module.main()"
    return [sys.executable, "-I", "-S", "-c", code, _IMPORT_PATH, *arguments]
