"""The template that Python, api and handler runs share: a zygote that has the runtime loaded too.

runtime/boot.py runs it. It is in this layer because it joins the supervisor and the runtime.
"""

from __future__ import annotations

import io
import os
import signal
import site
import sys
from importlib import import_module
from typing import Any

from ngnd.runtime import main as runtime
from ngnd.runtime.forked import TemplateState, skip_openssl_cleanup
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
    if kind == "api":
        skip_openssl_cleanup()
    for name in _MODULES_BY_KIND[kind]:
        import_module(name)
    _open_streams_for_jobs()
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
    libc.prctl(libc.PR_SET_NAME, os.fsencode(os.path.basename(sys.executable)))
    return runtime.main(state)


def _open_streams_for_jobs() -> None:
    """A stream remembers what kind of file it was opened on, so open each on a job's kind."""
    reader, writer = os.pipe()
    null = os.open(os.devnull, os.O_RDONLY)
    for name, descriptor, like in (
        ("stdin", 0, null),
        ("stdout", 1, writer),
        ("stderr", 2, writer),
    ):
        own = os.dup(descriptor)
        os.dup2(like, descriptor)
        _reopen_stream(name, descriptor)
        os.dup2(own, descriptor)
        os.close(own)
    for descriptor in (reader, writer, null):
        os.close(descriptor)


def _reopen_stream(name: str, descriptor: int) -> None:
    """Make `sys.stdin`, `sys.stdout` or `sys.stderr` anew, as the interpreter does at its start."""
    old = getattr(sys, name)
    mode = "w" if descriptor else "r"
    buffering = 0 if descriptor and old.write_through else -1
    binary: Any = open(descriptor, f"{mode}b", buffering, closefd=False)  # noqa: SIM115
    getattr(binary, "raw", binary).name = f"<{name}>"
    line_buffering = name == "stderr" and not old.write_through
    new: Any = io.TextIOWrapper(
        binary, old.encoding, old.errors, "\n", line_buffering, old.write_through
    )
    new.mode = mode
    setattr(sys, name, new)
    setattr(sys, f"__{name}__", new)
