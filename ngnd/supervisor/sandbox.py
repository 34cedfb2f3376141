"""The bubblewrap options for a sandbox."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence

from ngnd.core.protections import PROTECTIONS
from ngnd.core.spec import SandboxSpec
from ngnd.supervisor.environment import JobEnvironment

_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")
_PRIVATE_FOLDERS = ("/home", "/root", "/run")
_RESOLV_CONF = "/etc/resolv.conf"
_SSH_INCLUDES = "/etc/ssh/ssh_config.d"


def files_to_copy(environment: JobEnvironment) -> dict[str, bytes]:
    """The path and contents of each file that the job must see as its own.

    In a user's sandbox, root's files appear to be `nobody`'s, and ssh refuses to include such a
    file. Mapping root into the sandbox instead would let the user become root.
    """
    files = dict(environment.secret_files)
    if environment.credentials.uid != 0 and os.path.isdir(_SSH_INCLUDES):
        with environment.credentials.assume(), contextlib.suppress(PermissionError):
            for name in os.listdir(_SSH_INCLUDES):
                if os.path.isfile(path := f"{_SSH_INCLUDES}/{name}"):
                    with contextlib.suppress(OSError), open(path, "rb") as file:
                        files[os.path.realpath(path)] = file.read()
    return files


def options(
    sandbox: SandboxSpec,
    environment: JobEnvironment,
    code_paths: Iterable[str],
    copies: Mapping[str, int],
) -> list[str]:
    """`code_paths` are those that the job cannot run without, which stay visible.

    `copies` has a descriptor with the contents of each of `files_to_copy`.
    """
    temporary = [path for path in _TEMPORARY_FOLDERS if os.path.isdir(path)]
    scheduler_folders = [path for path in sandbox["hidden"] if os.path.isdir(path)]
    if sandbox["strict"]:
        private = (*_PRIVATE_FOLDERS, *_service_home(environment))
        hidden = [path for path in private if os.path.isdir(path)]
        args = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--cap-drop", "ALL"]
        args += ["--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        if not sandbox["network"]:
            args.append("--unshare-net")
        if environment.credentials.uid == 0:  # root may write these without any capability
            args += _binds("--ro-bind-try", ["/proc/sys", "/proc/sysrq-trigger"])
        bind_needed, writable = "--ro-bind-try", [environment.data_folder, *sandbox["writable"]]
    elif (protect := sandbox.get("protect")) is not None:
        args, hidden = _protection_options(protect)
        scheduler_folders = []
        if "tmp" not in protect:
            temporary = []
        bind_needed = "--ro-bind-try" if "files" in protect else "--bind-try"
        writable = sandbox["writable"]
    else:
        hidden, scheduler_folders = [], []
        args = ["--dev-bind", "/", "/", *_binds("--ro-bind-try", ["/usr", "/boot", "/etc"])]
        args += ["--cap-drop", "CAP_SYS_ADMIN"]  # or root could mount them writable again
        bind_needed, writable = "--bind-try", []
    needed = [environment.cwd, *code_paths]
    if sandbox["network"]:
        needed.append(os.path.realpath(_RESOLV_CONF))  # often a link into /run
    covered = (*temporary, *hidden)
    mounts = [(path, ["--tmpfs", path]) for path in (*covered, *scheduler_folders)]
    mounts += [
        (path, [bind_needed, path, path])
        for path in needed
        if path not in covered and path.startswith(tuple(f"{cover}/" for cover in covered))
    ]
    mounts += [(path, ["--ro-bind", path, path]) for path in sandbox["readable"]]
    mounts += [(path, ["--bind", path, path]) for path in writable]
    secret_folders = {os.path.dirname(path) for path in environment.secret_files}
    mounts += [(path, ["--tmpfs", path]) for path in secret_folders]
    mounts += [
        (path, ["--perms", "0400", "--ro-bind-data", str(copy), path])
        for path, copy in copies.items()
    ]
    # Outer paths first, so that the more particular rule is the one on top.
    for _, mount in sorted(mounts, key=lambda mount: _depth(mount[0])):
        args += mount
    granted = {os.path.normpath(path) for path in (*writable, *sandbox["readable"])}
    for path in (*hidden, *scheduler_folders, *secret_folders):
        if path not in granted:
            args += ["--remount-ro", path]
    for name, value in environment.variables.items():
        args += ["--setenv", name, value]
    return [*args, "--chdir", environment.cwd]


def _protection_options(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The options that take only what these protections take, and the folders to hide."""
    if "files" in names:
        args = ["--ro-bind", "/", "/", *_binds("--bind", ["/proc", "/sys"])]
    else:
        args = ["--dev-bind", "/", "/"]
    if "devices" in names:
        args += ["--dev", "/dev", *_binds("--bind-try", ["/dev/shm", "/dev/mqueue", "/dev/log"])]
    elif "files" in names:
        args += _binds("--dev-bind", ["/dev"])
    protections = [PROTECTIONS[name] for name in names]
    for protection in protections:
        args += _binds("--ro-bind-try", map(os.path.realpath, protection.read_only))
        for capability in protection.capabilities:
            args += ["--cap-drop", capability]
        if protection.namespace:
            args.append(f"--unshare-{protection.namespace}")
    hidden = [path for protection in protections for path in protection.hidden]
    for path in hidden:
        # A file that is a mount point has been covered already, by a container.
        if os.path.exists(path) and not (os.path.isdir(path) or os.path.ismount(path)):
            args += ["--ro-bind", os.devnull, path]  # mounted without devices, it cannot be opened
    return args, [path for path in hidden if os.path.isdir(path)]


def _depth(path: str) -> int:
    return os.path.normpath(path).count("/")


def _binds(option: str, paths: Iterable[str]) -> list[str]:
    return [arg for path in paths for arg in (option, path, path)]


def _service_home(environment: JobEnvironment) -> list[str]:
    """The user's home, if it needs hiding too. Some accounts have /bin or / for a home."""
    home, uid = environment.credentials.home, environment.credentials.uid
    try:
        owned = uid != 0 and os.stat(home).st_uid == uid
    except OSError:
        return []
    already_hidden = home.startswith(
        tuple(f"{path}/" for path in (*_PRIVATE_FOLDERS, *_TEMPORARY_FOLDERS))
    )
    holds_data = environment.data_folder.startswith(home)
    return [home] if owned and not already_hidden and not holds_data else []
