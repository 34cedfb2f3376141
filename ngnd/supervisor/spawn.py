"""Starting a process that waits at a gate, already limited and unprivileged, to become the job.

The waiter is a shell, not a copy of this process: it is ready in a third of the CPU time, and
has next to no memory to tear down when it execs at the tick.
"""

from __future__ import annotations

import os
import signal
import socket

import ngnd
from ngnd.core.messages import CHANNEL_FD, GATE_FD
from ngnd.core.spec import Spec
from ngnd.supervisor import sandbox
from ngnd.supervisor.setting import PATH, Setting, SetupError
from ngnd.supervisor.tree import ProcessTree

WAITER = "ngn-gate"  # its name, with which it begins a complaint
WAITER_FD, SANDBOX_FD = 5, 6
WAITED = "ngn__go"
TOUCHY = ("LD_", "GCONV_PATH", "BASH_ENV", "SHELLOPTS", "IFS", "OPTIND", "PPID", "PWD")
PACKAGE = os.path.dirname(ngnd.__file__)
IGNORED_BY_US = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


class Child:
    """The supervisor's ends of a started process."""

    def __init__(
        self, spec: Spec, setting: Setting, tree: ProcessTree, gate: int, *, condition: bool
    ) -> None:
        argv = spec["condition"] if condition else spec["argv"]
        assert argv
        runtime = spec["brief"] is not None and not condition
        theirs: dict[int, int] = {}
        if spec["sandbox"]:
            # The job's variables must not reach bubblewrap's loader, nor be seen in its arguments.
            words = sandbox.options(spec["sandbox"], setting, _code(spec, argv[0]))
            theirs[SANDBOX_FD] = _in_memory(b"".join(os.fsencode(word) + b"\0" for word in words))
            argv = [_find_bubblewrap(), "--args", str(SANDBOX_FD), "--", *argv]
        # Made as the user, so that the job may open /dev/stdout.
        with setting.account.acting():
            (self.stdout, out), (self.stderr, err) = os.pipe(), os.pipe()
            theirs |= {1: out, 2: err}
            if spec["stdin"] is not None and not condition:
                theirs[0] = _in_memory(spec["stdin"].encode())
        self.channel: socket.socket | None = None
        if runtime:  # it passes the waiter now, and waits at the gate itself
            self.channel, other_end = socket.socketpair()
            theirs[CHANNEL_FD] = other_end.detach()
            theirs[WAITER_FD], release = os.pipe()
        layout = {**theirs, GATE_FD if runtime else WAITER_FD: gate}
        self.pid = _spawn(spec, setting, argv, layout)
        for descriptor in theirs.values():
            os.close(descriptor)
        try:
            tree.enter(self.pid)
            if spec["nice"] is not None:
                os.setpriority(os.PRIO_PROCESS, self.pid, spec["nice"])
        except OSError as error:
            os.kill(self.pid, signal.SIGKILL)
            raise SetupError(f"its limits or `nice` could not be set: {error.strerror}") from None
        if runtime:
            os.write(release, b"\n")
            os.close(release)


def _waiter(env: dict[str, str], open_files: int | None) -> tuple[str, dict[str, str]]:
    """The waiter's script and variables. Those that it would obey or change go under an alias."""
    own, steps = dict(env), ["unset PWD"]
    for name in env:
        if name.startswith(TOUCHY) and name.isascii() and name.isidentifier():
            own[alias := f"ngn_{name}"] = own.pop(name)
            steps.append(f'export {name}="${alias}" && unset {alias}')
    steps += [f"read -r {WAITED} <&{WAITER_FD}", f"exec {WAITER_FD}<&-"]
    # Last, since a shell's redirections need descriptors above 9.
    steps += [f"ulimit -n {open_files}"] if open_files else []
    return " && ".join((*steps, 'exec "$@"')), own


def _spawn(spec: Spec, setting: Setting, argv: list[str], layout: dict[int, int]) -> int:
    script, env = _waiter({} if spec["sandbox"] else setting.env, spec["limits"]["open_files"])
    before = os.umask(spec["umask"])
    try:
        with setting.account.acting(wholly=True):
            return os.posix_spawn(
                "/bin/sh",
                [WAITER, "-c", script, WAITER, *argv],
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, ours, its) for its, ours in layout.items()],
                setpgroup=0,
                setsigdef=IGNORED_BY_US,
            )
    finally:
        os.umask(before)


def _in_memory(data: bytes) -> int:
    descriptor = os.memfd_create("ngn")
    os.pwrite(descriptor, data, 0)
    return descriptor


def complaint(stderr: bytes, exit_code: int, *, sandboxed: bool) -> str | None:
    """Why the job never started, if the waiter or bubblewrap says so."""
    text = stderr.decode(errors="replace").partition("\n")[0]
    if exit_code > 0 and text.startswith(f"{WAITER}: "):
        return text.split(": ", 2)[-1].removeprefix("exec: ")
    if exit_code == 1 and sandboxed and text.startswith("bwrap: "):
        return f"sandbox: {text.removeprefix('bwrap: ')}"
    return None


def _find_bubblewrap() -> str:
    """On our own PATH: the task's could put anything in its place."""
    for folder in PATH.split(":"):
        if os.access(path := f"{folder}/bwrap", os.X_OK):
            return path
    raise SetupError("sandbox: bubblewrap is not installed")


def _code(spec: Spec, program: str) -> list[str]:
    if spec["brief"] is None:
        return [program] if os.path.isabs(program) else []
    prefixes = [os.path.dirname(os.path.dirname(p)) for p in (program, os.path.realpath(program))]
    target = spec["brief"]["target"]
    beside = [os.path.dirname(target["path"])] if target["type"] == "python" else []
    return [PACKAGE, *prefixes, *beside]
