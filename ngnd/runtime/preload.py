"""A task's own template: a process that has imported `preload`, and forks the task's later runs.

The task's first run imports the modules before it is told anything about itself, forks the
template, and goes on as usual. supervisor/preload.py is the other end of TEMPLATE_FD.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import signal
import socket
import stat
import sys
import time

from ngnd.core.messages import CHANNEL_FD, MAX_PID_BYTES, PRELOAD_TIMEOUT_SIGNAL, TEMPLATE_FD
from ngnd.runtime.forked import TemplateState, has_other_threads, open_files, skip_openssl_cleanup
from ngnd.runtime.loaded_code import LoadedCode
from ngnd.system import keyring, libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.core.messages import TemplateOptions
    from ngnd.runtime.python_runner import PythonRunner

_JOB_FDS = range(CHANNEL_FD + 1)  # stdin, stdout, stderr, the gate and the channel
# What a library imports only when it is first used, and so would import again in every run.
_LATE_IMPORTS = {
    "django.db.models": "django.db.models.sql.compiler",  # at the first query
    "http.client": "encodings.idna",  # at the first connection
    "requests": "netrc",  # at the first request
}


def make_template(runner: PythonRunner, options: TemplateOptions) -> TemplateState:
    """Import the modules and fork the template. Returns in this process, and in each later run."""
    os.set_inheritable(TEMPLATE_FD, False)
    state = TemplateState()
    skip_openssl_cleanup()
    started_ns = time.time_ns()
    faulthandler.register(PRELOAD_TIMEOUT_SIGNAL, chain=True)
    imported = runner.import_preloaded()
    if imported:
        _import_late_modules()
    faulthandler.unregister(PRELOAD_TIMEOUT_SIGNAL)

    with socket.socket(fileno=TEMPLATE_FD) as control:
        if imported and (obstacle := _why_not_to_share()):
            runner.preload_warning = (
                f"preload: every run imports these modules again, because they leave {obstacle}; "
                "do that in the task instead"
            )
        elif imported:
            log_files = [path for fd, path in open_files().items() if fd != TEMPLATE_FD]
            code = LoadedCode(log_files)
            if not code.was_changed_since(started_ns):
                state.freeze(log_files)
                _fork_template(control, code, options)
    return state


def _import_late_modules() -> None:
    for library, module in _LATE_IMPORTS.items():
        if library in sys.modules:
            with contextlib.suppress(Exception):  # a run that needs it gets the error itself
                __import__(module)


def _fork_template(control: socket.socket, code: LoadedCode, options: TemplateOptions) -> None:
    if _fork_for_supervisor(control, _leave_first_run):
        _serve_runs(control, code, options)
    else:
        with contextlib.suppress(OSError):  # the user has no quota left, so nor will a later run
            _take_own_keyring(options)


def _leave_first_run() -> None:
    libc.prctl(libc.PR_SET_DUMPABLE, 0)  # no process of the user can read or change its memory
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in _JOB_FDS:
        os.dup2(null, descriptor)
    os.close(null)


def _serve_runs(control: socket.socket, code: LoadedCode, options: TemplateOptions) -> None:
    """Returns only in a run. The template exits if it is stale, or its supervisor has gone."""
    descriptors: list[int] = []

    def become_run() -> None:
        for number, descriptor in zip(_JOB_FDS, descriptors):  # noqa: B905  # for Python 3.9
            os.dup2(descriptor, number, inheritable=number <= 2)
            os.close(descriptor)
        libc.prctl(libc.PR_SET_DUMPABLE, 1)
        _take_own_keyring(options)
        if on_term is not None:
            signal.signal(signal.SIGTERM, on_term)

    try:
        on_term = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        control.settimeout(None)  # whatever default the modules have set
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 1, len(_JOB_FDS))
            if not request or len(descriptors) != len(_JOB_FDS) or code.has_changed():
                os._exit(0)
            if _fork_for_supervisor(control, become_run):
                return
            for descriptor in descriptors:
                os.close(descriptor)
    except BaseException:
        os._exit(1)


def _take_own_keyring(options: TemplateOptions) -> None:
    if options["own_keyring"]:
        keyring.join_new_session_keyring()


def _fork_for_supervisor(control: socket.socket, set_up: Callable[[], None]) -> bool:
    """Fork a process, and send its pid, or 0 if that fails. Returns True in the new process.

    As an orphan it becomes the child of the supervisor, which can then wait for it.
    """
    reader, writer = os.pipe()
    try:
        pid_between = libc.fork_orphan()
    except OSError:
        pid_between = None
    if pid_between == 0:
        try:
            os.setpgid(0, 0)
            set_up()
            os.write(writer, b"%d" % os.getpid())
        except BaseException:
            os._exit(1)
        os.close(reader)
        os.close(writer)
        return True
    os.close(writer)
    if pid_between:
        with contextlib.suppress(ChildProcessError):  # the modules ignore SIGCHLD
            os.waitpid(pid_between, 0)
    control.send(os.read(reader, MAX_PID_BYTES) or b"0")
    os.close(reader)
    return False


def _why_not_to_share() -> str | None:
    """What the imports have left that forks would lose, or would have in common."""
    if has_other_threads():
        return "a thread running"
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "a process running"
    for descriptor, path in open_files().items():
        if descriptor == TEMPLATE_FD:
            continue
        mode = os.fstat(descriptor).st_mode
        is_log = stat.S_ISREG(mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
        if stat.S_ISSOCK(mode):
            return "a socket open"
        if not (is_log or stat.S_ISCHR(mode)):
            return f"{path} open"
    with open("/proc/self/maps", "rb") as mappings:
        if any(line.split()[1] == b"rw-s" for line in mappings):
            return "shared memory mapped"
    return None
