"""Starting a command so that it waits at a gate, already limited and unprivileged.

What waits is a small shell script, the launcher, which then execs the command. A shell is ready in
a third of the CPU time that a fork of the supervisor takes, and has almost no memory to tear down
when it execs at the tick.
"""

from __future__ import annotations

import functools
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import ngnd
from ngnd.core.messages import CHANNEL_FD, GATE_FD, TEMPLATE_FD, helper_folder
from ngnd.core.protections import needs_filter
from ngnd.core.spec import RunSpec
from ngnd.supervisor import sandbox
from ngnd.supervisor.become import apply_limits, start_as_job
from ngnd.supervisor.environment import JobEnvironment, SetupError
from ngnd.supervisor.protection_filter import compile_filter
from ngnd.supervisor.stdio import put_in_foreground, use_callers_stdio
from ngnd.supervisor.syscall_filter import SyscallRefuser
from ngnd.supervisor.tree import ProcessTree
from ngnd.system.programs import find_bubblewrap

_LAUNCHER_NAME = "ngn-gate"  # its $0, with which its error messages begin
_LAUNCHER_FD = 5  # the launcher execs the command once it has read a line from this
_SANDBOX_ARGS_FD = 6
_BASH_INIT_FD = 7
# With any of these, bash reads no BASH_ENV of ours.
_BASH_START_VARIABLES = frozenset(("BASH_ENV", "POSIXLY_CORRECT", "SHELLOPTS"))
# Variables that the shell or its loader would obey or change, by prefix.
_SHELL_VARIABLES = ("LD_", "GCONV_PATH", "BASH_ENV", "SHELLOPTS", "IFS", "OPTIND", "PPID", "PWD")
# The supervisor may ignore these, and a job must not inherit that.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_PACKAGE_FOLDER = os.path.dirname(ngnd.__file__)
_FILTER_LOADER = os.path.join(_PACKAGE_FOLDER, "supervisor", "filter_loader.py")


class JobCommand(NamedTuple):
    """One of the programs that a run starts: its condition, its target or a step."""

    argv: list[str]
    stdin: str | None = None
    context: dict[str, Any] | None = None  # the JobContext, if the program is ngnd's job runtime
    bash_init: str | None = None  # if the program is bash, what it is to run before its script
    template_fd: int | None = None  # if the job is to make its task's template; `spawn` closes it


class JobProcess(NamedTuple):
    """A spawned command, with the supervisor's ends of its pipes."""

    pid: int
    stdout: int
    stderr: int
    channel: socket.socket | None  # only to ngnd's job runtime
    refuser: SyscallRefuser | None  # only with a filter of system calls


def spawn(
    command: JobCommand, spec: RunSpec, environment: JobEnvironment, tree: ProcessTree, gate: int
) -> JobProcess:
    """Start a process in `tree` that runs the command once GO is written to the pipe `gate`."""
    argv = command.argv
    child_fds: dict[int, int] = {}  # the child's number for each descriptor, and ours
    if command.bash_init:
        argv = _with_bash_init(argv, command.bash_init, spec, environment, child_fds)
    refuser = None
    if spec["sandbox"]:
        argv, refuser = _in_sandbox(argv, spec, environment, child_fds)
    stdout, stderr = _make_stdio(command, environment, child_fds)
    if command.template_fd is not None:
        child_fds[TEMPLATE_FD] = command.template_fd
    use_callers_stdio(spec, environment.credentials, child_fds)

    channel = release_launcher = None
    gate_fd = _LAUNCHER_FD
    if command.context is not None:
        # The runtime loads before the tick, and then waits at the gate itself. So its launcher
        # waits on another pipe, and only until the limits are in place.
        channel, child_end = socket.socketpair()
        child_fds[CHANNEL_FD] = child_end.detach()
        child_fds[_LAUNCHER_FD], release_launcher = os.pipe()
        gate_fd = GATE_FD

    launcher_fds = {**child_fds, gate_fd: gate}
    create_launcher = functools.partial(_spawn_launcher, argv, spec, environment, launcher_fds)
    pid = start_as_job(spec, environment, tree, create_launcher)
    for descriptor in child_fds.values():
        os.close(descriptor)
    put_in_foreground(spec, pid)
    if release_launcher is not None:
        os.write(release_launcher, b"\n")
        os.close(release_launcher)
    return JobProcess(pid, stdout, stderr, channel, refuser)


def spawn_forked(
    command: JobCommand,
    spec: RunSpec,
    environment: JobEnvironment,
    tree: ProcessTree,
    gate: int,
    fork: Callable[[list[int]], int | None],
) -> JobProcess | None:
    """As `spawn`, for ngnd's job runtime. Returns None if `fork` gives no process.

    `fork` gets the job's descriptors in the order of their numbers, and returns the pid of a child
    of this process, which waits for its context.
    """
    child_fds: dict[int, int] = {}
    stdout, stderr = _make_stdio(command, environment, child_fds)
    channel, child_end = socket.socketpair()
    pid = fork([child_fds.get(0, 0), child_fds[1], child_fds[2], gate, child_end.fileno()])
    child_end.close()
    for descriptor in child_fds.values():
        os.close(descriptor)
    if pid is None:
        channel.close()
        os.close(stdout)
        os.close(stderr)
        return None
    apply_limits(spec, tree, pid)
    return JobProcess(pid, stdout, stderr, channel, None)


def _with_bash_init(
    argv: list[str],
    init: str,
    spec: RunSpec,
    environment: JobEnvironment,
    child_fds: dict[int, int],
) -> list[str]:
    """Have bash run `init` before its script. In the script, `ps` and errors would show it."""
    if not _BASH_START_VARIABLES.isdisjoint(environment.variables):
        return argv
    text = f"unset BASH_ENV; exec {_BASH_INIT_FD}<&-; {init}"
    child_fds[_BASH_INIT_FD] = _memory_file(text.encode())
    environment.variables["BASH_ENV"] = f"/proc/self/fd/{_BASH_INIT_FD}"
    if spec["sandbox"] and spec["sandbox"].get("syscalls"):
        # If getpeername is refused, bash takes itself for a remote shell and skips BASH_ENV.
        return [argv[0], "--norc", *argv[1:]]
    return argv


def _in_sandbox(
    argv: list[str], spec: RunSpec, environment: JobEnvironment, child_fds: dict[int, int]
) -> tuple[list[str], SyscallRefuser | None]:
    """The command that runs `argv` under bubblewrap. Adds what that reads to `child_fds`."""
    settings = spec["sandbox"]
    assert settings
    if (bubblewrap := find_bubblewrap()) is None:
        raise SetupError("sandbox: bubblewrap is not installed")
    code_paths = _code_paths(spec, argv[0])
    refuser = None
    if syscalls := settings.get("syscalls"):
        refuser = SyscallRefuser(syscalls)
        child_fds[refuser.loader_fd] = refuser.loader_fd
        code_paths += _python_paths(sys.executable)
        argv = [sys.executable, "-IS", _FILTER_LOADER, *refuser.loader_arguments(), *argv]
    copies = {path: _memory_file(data) for path, data in sandbox.files_to_copy(environment).items()}
    child_fds |= {descriptor: descriptor for descriptor in copies.values()}
    options = sandbox.options(settings, environment, code_paths, copies)
    if needs_filter(protect := settings.get("protect") or []):
        descriptor = _memory_file(compile_filter(protect))
        child_fds[descriptor] = descriptor
        options += ["--seccomp", str(descriptor)]
    # The options hold the job's variables, which must not be seen among bubblewrap's arguments.
    packed = b"".join(os.fsencode(option) + b"\0" for option in options)
    child_fds[_SANDBOX_ARGS_FD] = _memory_file(packed)
    return [bubblewrap, "--args", str(_SANDBOX_ARGS_FD), "--", *argv], refuser


def _make_stdio(
    command: JobCommand, environment: JobEnvironment, child_fds: dict[int, int]
) -> tuple[int, int]:
    """Adds the job's ends to `child_fds`, and returns ours of its stdout and stderr."""
    # Made as the user, so that the job may open /dev/stdout.
    with environment.credentials.assume():
        stdout, child_fds[1] = os.pipe()
        stderr, child_fds[2] = os.pipe()
        if command.stdin is not None:
            child_fds[0] = _memory_file(command.stdin.encode())
    return stdout, stderr


def launch_error(stderr: bytes, returncode: int, *, sandboxed: bool) -> str | None:
    """Why the command never started, if the launcher or bubblewrap has said so."""
    line = stderr.decode(errors="replace").partition("\n")[0]
    if returncode > 0 and line.startswith(f"{_LAUNCHER_NAME}: "):
        return line.split(": ", 2)[-1].removeprefix("exec: ")
    if returncode == 1 and sandboxed and line.startswith("bwrap: "):
        return f"sandbox: {line.removeprefix('bwrap: ')}"
    return None


def _launcher_script(env: dict[str, str], open_files: int | None) -> tuple[str, dict[str, str]]:
    """The launcher's script and variables. Those that would affect it are passed under an alias."""
    launcher_env = dict(env)
    statements = ["unset PWD"]
    for name in env:
        if name.startswith(_SHELL_VARIABLES) and name.isascii() and name.isidentifier():
            alias = f"ngn_{name}"
            launcher_env[alias] = launcher_env.pop(name)
            statements.append(f'export {name}="${alias}" && unset {alias}')
    statements += [f"read -r ngn__go <&{_LAUNCHER_FD}", f"exec {_LAUNCHER_FD}<&-"]
    if open_files:  # last, since a shell's redirections need descriptors above 9
        statements.append(f"ulimit -n {open_files}")
    statements.append('exec "$@"')
    return " && ".join(statements), launcher_env


def _spawn_launcher(
    argv: list[str], spec: RunSpec, environment: JobEnvironment, child_fds: dict[int, int]
) -> int:
    # Bubblewrap sets the job's variables itself, so that they do not reach its own loader.
    variables = {} if spec["sandbox"] else environment.variables
    script, env = _launcher_script(variables, spec["limits"]["open_files"])
    file_actions = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in child_fds.items()]
    return os.posix_spawn(
        "/bin/sh",
        [_LAUNCHER_NAME, "-c", script, _LAUNCHER_NAME, *argv],
        env,
        file_actions=file_actions,
        setpgroup=0,
        setsigdef=_RESET_SIGNALS,
    )


def _memory_file(data: bytes) -> int:
    descriptor = os.memfd_create("ngn")
    os.pwrite(descriptor, data, 0)
    return descriptor


def _python_paths(python: str) -> list[str]:
    """The paths that this interpreter needs in order to run ngnd's code."""
    paths = [_PACKAGE_FOLDER]
    for interpreter in (python, os.path.realpath(python)):
        paths.append(os.path.dirname(os.path.dirname(interpreter)))  # PREFIX of PREFIX/bin/python
    return paths


def _code_paths(spec: RunSpec, program: str) -> list[str]:
    """The paths that a sandbox must leave readable for the program to run."""
    if spec["brief"] is None:
        return [program] if os.path.isabs(program) else []
    paths = _python_paths(program)
    target = spec["brief"]["target"]
    if target["type"] == "python":
        paths.append(helper_folder(target))
    return paths
