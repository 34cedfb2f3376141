"""Finding the scheduler that a command is for. Every command imports this, so it stays light."""

from __future__ import annotations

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
    """Find the history, even if other settings are wrong or the caller cannot read them."""
    try:
        with open(locations.settings, "rb") as file:
            lines = file.read(1 << 20).replace(b"\0", b"").splitlines()  # NULs: it may be UTF-16
    except OSError:
        return locations.history
    # Loading the parser is slow, so it is left out unless the setting may be there.
    if not any(b"db_path" in line and not line.lstrip().startswith(b"#") for line in lines):
        return locations.history
    from ngnd.sources.settings_file import load_settings

    return load_settings(locations, only="db_path").db_path
