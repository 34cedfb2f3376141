"""Finding the scheduler that a command is for. Every command imports this, so it stays light."""

from __future__ import annotations

import contextlib
import os

from ngnd.core.locations import SERVICE, Locations, project
from ngnd.core.problem import RefusedError


def locate(root: str | None) -> Locations:
    """The project at `root`, or the caller's own in the current folder, or else the service."""
    if root is not None:
        if not os.path.isdir(root):
            raise RefusedError(f"--root: {root} is not a folder")
        return project(os.path.abspath(root))
    try:
        locations = project(os.getcwd())
        is_mine = os.lstat(locations.settings).st_uid == os.geteuid()
    except OSError:
        return SERVICE
    return locations if is_mine and locations.settings != SERVICE.settings else SERVICE


def history_path(locations: Locations) -> str:
    """Find the history, even if the settings are wrong or the caller cannot read them."""
    with contextlib.suppress(OSError):
        return os.readlink(locations.history_link)
    if not may_set(locations, "db_path"):
        return locations.history  # loading the parser is slow, so it is left out
    from ngnd.sources.last_good_settings import usable_settings
    from ngnd.sources.settings_file import load_settings

    try:
        return usable_settings(locations).db_path
    except RefusedError:
        return load_settings(locations, only="db_path").db_path


def may_set(locations: Locations, option: str) -> bool:
    """False if the settings certainly lack an option, which is much quicker than parsing them."""
    paths = (locations.settings, locations.last_good_settings)
    return any(_mentions(path, option.encode()) for path in paths)


def _mentions(settings_path: str, option: bytes) -> bool:
    try:
        with open(settings_path, "rb") as file:
            lines = file.read(1 << 20).replace(b"\0", b"").splitlines()  # NULs: it may be UTF-16
    except OSError:
        return False
    return any(option in line and not line.lstrip().startswith(b"#") for line in lines)
