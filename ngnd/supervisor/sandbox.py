"""The bubblewrap options for a sandbox."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ngnd.core.spec import SandboxSpec
from ngnd.supervisor.setting import Setting

TEMPORARY = ("/tmp", "/var/tmp")
PRIVATE = ("/home", "/root", "/run")
RESOLVER = "/etc/resolv.conf"


def options(sandbox: SandboxSpec, setting: Setting, code: Iterable[str]) -> list[str]:
    """`code` is what the job cannot run without."""
    temporary = [path for path in TEMPORARY if os.path.isdir(path)]
    own = [path for path in sandbox["hidden"] if os.path.isdir(path)]
    if sandbox["strict"]:
        hidden = [path for path in (*PRIVATE, *_home(setting)) if os.path.isdir(path)]
        words = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--cap-drop", "ALL"]
        words += ["--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        words += [] if sandbox["network"] else ["--unshare-net"]
        if setting.account.uid == 0:  # root may write these without any capability
            words += _binds("--ro-bind-try", ["/proc/sys", "/proc/sysrq-trigger"])
        lend, writable = "--ro-bind-try", [setting.data_folder, *sandbox["writable"]]
    else:
        hidden, own = [], []
        words = ["--dev-bind", "/", "/", *_binds("--ro-bind-try", ["/usr", "/boot", "/etc"])]
        words += ["--cap-drop", "CAP_SYS_ADMIN"]  # or root could mount them writable again
        lend, writable = "--bind-try", []
    needed = [setting.cwd, *code, *([os.path.realpath(RESOLVER)] if sandbox["network"] else [])]
    covered = (*temporary, *hidden)
    mounts = [(path, ["--tmpfs", path]) for path in (*covered, *own)]
    mounts += [
        (path, [lend, path, path])
        for path in needed
        if path not in covered and path.startswith(tuple(f"{cover}/" for cover in covered))
    ]
    mounts += [(path, ["--ro-bind", path, path]) for path in sandbox["readable"]]
    mounts += [(path, ["--bind", path, path]) for path in writable]
    # Outer paths first, so that the more particular rule is the one on top.
    for _, mount in sorted(mounts, key=lambda mount: len(os.path.normpath(mount[0]).split("/"))):
        words += mount
    opened = {os.path.normpath(path) for path in (*writable, *sandbox["readable"])}
    for path in (*hidden, *own):
        if path not in opened:
            words += ["--remount-ro", path]
    for name, value in setting.env.items():
        words += ["--setenv", name, value]
    return [*words, "--chdir", setting.cwd]


def _binds(option: str, paths: Iterable[str]) -> list[str]:
    return [word for path in paths for word in (option, path, path)]


def _home(setting: Setting) -> list[str]:
    """A service account's home lies outside /home; but some have /bin or / for one."""
    home, uid = setting.account.home, setting.account.uid
    try:
        mine = uid != 0 and os.stat(home).st_uid == uid
    except OSError:
        return []
    inside = home.startswith(tuple(f"{path}/" for path in (*PRIVATE, *TEMPORARY)))
    return [home] if mine and not inside and not setting.data_folder.startswith(home) else []
