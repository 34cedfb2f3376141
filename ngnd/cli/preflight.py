"""Finding out, without starting a task, why each of its runs would fail."""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache

from ngnd.cli import times
from ngnd.core.definitions.lint import Mistake, commands_of, find_mistakes, shell_of, steps_by_field
from ngnd.core.env_file import MAX_ENV_FILE_BYTES, EnvFileError, is_dotenv, parse_env_file
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.requirements import is_path
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.sources.files import read_file
from ngnd.sources.host_lookups import SERVICE_OPEN_FILES
from ngnd.system.programs import find_bubblewrap

SANDBOX_FIX = "allow unprivileged user namespaces (sysctl user.max_user_namespaces, or AppArmor)"

_COMMAND_TIMEOUT_S = 10
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_NOBODY_UID = 65534
_SIMPLE_QUOTES = re.compile(r"""'[^'\\]*'|"[^"\\`({\[]*\"""")
_SEPARATOR = re.compile(r"&&|\|\||[|;]")
_WORD = r"[\w./~=:,@%+*$-]+"
_SIMPLE_COMMAND = re.compile(rf"{_WORD}( +(2>&1|(2?>>? *|< *)?{_WORD}))*")
_SHELL_KEYWORD = re.compile(
    r"(if|then|else|elif|fi|case|esac|in|for|select|while|until|do|done|function|time|coproc)\b"
)


def problem_for(task: Task, mistake: Mistake) -> Problem:
    """The mistake at the place where its field was set, which may be in the settings."""
    file, line = task.origin.file, mistake.line or task.origin.line
    shown = json.loads(task.redacted_fields).get(mistake.field.partition(".")[0])
    if shown and not mistake.line and (found := re.match(rf"{re.escape(file)}:(\d+)", shown[1])):
        line = int(found[1])
    return Problem(file, line, mistake.field or None, mistake.message, task.key)


def mistakes_on_any_host(task: Task) -> Iterator[Mistake]:
    yield from find_mistakes(task)
    for warning in task.timing.warnings(times.now()) if task.enabled else ():
        yield Mistake(task.timing.field.name, warning)
    if task.enabled and _has_no_fire_left(task):
        message = "will not fire again, as `active` or `except` leaves out every time to come"
        yield Mistake(task.timing.field.name, message)
    for field, argv in commands_of(task):
        if (shell := shell_of(argv)) and (error := _syntax_error(shell, argv[-1])):
            message = f"{shell} cannot parse it ({error}); check its quotes and brackets"
            yield Mistake(field, message, fails_every_run=True)


def _has_no_fire_left(task: Task) -> bool:
    """Whether its trigger would fire again, but for its blackout."""
    if task.blackout is None:
        return False
    now, all_times, allowed_times = times.now(), task.timing.calendar, task.calendar
    if all_times and allowed_times:
        return all_times.first_after(now) is not None and allowed_times.first_after(now) is None
    return task.blackout.first_allowed(now) is None


def is_plainly_valid(script: str) -> bool:
    """Whether it is only words, quotes, pipes and redirections. Most are, which spares a fork."""
    commands = _SEPARATOR.split(_SIMPLE_QUOTES.sub("x", script.strip(" \n")))
    return all(
        _SIMPLE_COMMAND.fullmatch(command) and not _SHELL_KEYWORD.match(command)
        for command in (command.strip(" ") for command in commands)
    )


@cache
def _syntax_error(shell: str, script: str) -> str | None:
    """Asks the system's own shell, never a program that the definition names. -n runs nothing."""
    if is_plainly_valid(script):
        return None
    if not (program := shutil.which(shell, path=_SYSTEM_PATH)):
        return None
    # The script may turn extglob on, which -n would not see.
    options = ["-O", "extglob"] if shell == "bash" else []
    done = run_briefly([program, *options, "-n", "-c", "--", script])
    if done.returncode <= 0:
        return None
    first_line = done.stdout.partition("\n")[0]
    return first_line.removeprefix(f"{program}: ").removeprefix("-c: ")


def mistakes_in_files(task: Task, settings: Settings) -> Iterator[Mistake]:
    """Files that a run needs. A missing one is no error, as it may exist by then."""
    paths = [("cwd", "cwd", task.cwd or ""), ("python", "python", task.python or "")]
    needed = [path for path in task.env_file if path not in task.optional_env_files]
    paths += [("env_file", "env_file", path) for path in needed]
    paths += [(f"secrets.{name}", "the secret", path) for name, path in task.secrets]
    for field, step in steps_by_field(task):
        paths.append((f"{field}.cwd", "cwd", step.cwd or ""))
        paths += [(f"{field}.secrets.{name}", "the secret", path) for name, path in step.secrets]
    if task.sandbox:
        granted = (*task.sandbox.writable, *task.sandbox.readable)
        paths += [("sandbox", "the path", path) for path in granted]
    for field, what, path in paths:
        if path.startswith("/") and is_missing(path):
            yield Mistake(field, f"{task.key} cannot start yet: {what} {path} does not exist")
    for path in filter(is_path, task.requires):
        if (real_path := os.path.realpath(path)) != path:
            message = (
                f"{path} is behind a symbolic link, so it is not a mount point; write {real_path}"
            )
            yield Mistake("requires", message, fails_every_run=True)
    for path in task.env_file:
        if error := _env_file_error(path, in_project=settings.locations.root is not None):
            yield Mistake("env_file", error, fails_every_run=True)


def problems_in_settings(settings: Settings) -> Iterator[tuple[Problem, bool]]:
    """Each problem with the `env_file` of all tasks, and whether it fails every run."""
    if not (path := settings.env_file):
        return
    file = settings.locations.settings
    is_optional = os.path.basename(path) == ".env"
    if is_missing(path) and not is_optional:
        yield (
            Problem(file, None, "env_file", f"no task can start yet: {path} does not exist"),
            False,
        )
    elif is_optional and os.path.isdir(path):
        return  # a virtualenv
    elif error := _env_file_error(path, in_project=settings.locations.root is not None):
        yield Problem(file, None, "env_file", error), True


@cache
def is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


@cache
def _env_file_error(path: str, *, in_project: bool) -> str | None:
    """Why a file of variables cannot be used. None also if the caller cannot open it."""
    try:
        data, _ = read_file(path)
        if len(data) > MAX_ENV_FILE_BYTES:
            return f"{path} is over {MAX_ENV_FILE_BYTES >> 20}M; split it"
        parse_env_file(data, path, dotenv=is_dotenv(path, in_project=in_project))
    except EnvFileError as error:
        return str(error)
    except InvalidError as error:
        return f"{path} {error}"
    except OSError:
        pass
    return None


def limits_beyond_host(task: Task, settings: Settings, *, offline: bool) -> Iterator[Mistake]:
    """What the scheduler accepts, but this host then denies to the job."""
    is_service = settings.locations.root is None
    is_root = task.user == "root" or (task.user is None and os.geteuid() == 0)
    if wanted := task.limits.open_files:
        allowed = SERVICE_OPEN_FILES if offline else _max_open_files(is_service, is_root)
        if wanted > allowed and not (offline and is_root):
            raise_it = "LimitNOFILE with `systemctl edit ngnd`" if is_service else "`ulimit -Hn`"
            message = f"is over the hard limit of {allowed}; lower it, or raise {raise_it}"
            yield Mistake("limits.open_files", message, fails_every_run=True)
    if task.sandbox and not offline and (reason := why_sandbox_fails(as_root=is_root)):
        yield Mistake("sandbox", f"{reason}; {SANDBOX_FIX}", fails_every_run=True)


@cache
def _max_open_files(is_service: bool, is_root: bool) -> int:
    """A job inherits the scheduler's hard limit. Root may go beyond it, up to the kernel's."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if is_service:
        show = ["systemctl", "show", "--value", "-p", "LimitNOFILE", "ngnd.service"]
        answer = run_briefly(show).stdout.strip()
        allowed = int(answer) if answer.isdigit() else SERVICE_OPEN_FILES
    if is_root:
        with contextlib.suppress(OSError), open("/proc/sys/fs/nr_open") as file:
            kernel_limit = int(file.read())
            # Root in a container may lack the capability.
            trial = run_briefly(["sh", "-c", f"ulimit -n {kernel_limit}"])
            if os.geteuid() != 0 or trial.returncode == 0:
                return kernel_limit
    return allowed


@cache
def why_sandbox_fails(*, as_root: bool) -> str | None:
    """Tries one out. None also if bubblewrap is missing, for which the scheduler rejects a task."""
    if not (bubblewrap := find_bubblewrap()):
        return None
    if as_root and os.geteuid() != 0:
        return None  # what root may do cannot be told from here
    flags = "--ro-bind / / --dev /dev --proc /proc --unshare-pid --unshare-net true"
    user = _NOBODY_UID if os.geteuid() == 0 and not as_root else None
    trial = run_briefly([bubblewrap, *flags.split()], user)
    return f"bubblewrap fails: {trial.stdout.strip()}" if trial.returncode else None


def run_briefly(argv: list[str], user: int | None = None) -> subprocess.CompletedProcess[str]:
    """Both streams are in `stdout`. If the program is missing or hangs, the code is -1."""
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env={"PATH": _SYSTEM_PATH},
            timeout=_COMMAND_TIMEOUT_S,
            cwd="/",
            user=user,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, -1, str(error))
