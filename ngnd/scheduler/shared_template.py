"""The template that Python, api and handler runs share: a zygote that has the runtime loaded too.

runtime/boot.py runs it. It is in this layer because it joins the supervisor and the runtime.
"""

from __future__ import annotations

import os
import signal
import site
import sys
from importlib import import_module

from ngnd.runtime import main as runtime
from ngnd.runtime.forked import TemplateState, reopen_standard_streams
from ngnd.runtime.loaded_code import LoadedCode
from ngnd.supervisor import zygote
from ngnd.system import libc

_MODULES_BY_KIND = {
    "python": ("ngnd.runtime.task_file", "ngnd.runtime.handler", "ngnd.runtime.registry"),
    "api": ("ngnd.runtime.api", "ngnd.system.tls", "encodings.idna"),
}


def main() -> int:
    """Returns only in a job, with its exit code."""
    kind, open_files = sys.argv[-2:]
    del sys.argv[1:]
    first_variables = dict(os.environ)
    state = TemplateState()
    for name in _MODULES_BY_KIND[kind]:
        import_module(name)
    code = LoadedCode()

    def restart_if_stale(requests: int) -> None:
        if code.has_changed():
            os.dup2(requests, 0)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.execve(sys.executable, sys.orig_argv, first_variables)

    state.freeze()
    variables = zygote.serve_with_standbys(int(open_files), restart_if_stale)
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    state.begin_run(variables)
    site.USER_BASE = site.USER_SITE = None
    if not sys.flags.no_site:
        site.getusersitepackages()  # sets those two, from the job's HOME
    reopen_standard_streams()
    libc.prctl(libc.PR_SET_NAME, os.fsencode(os.path.basename(sys.executable)))
    return runtime.main(state)
