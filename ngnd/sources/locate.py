"""Which scheduler a command means. Every command imports this, so it stays light."""

from __future__ import annotations

import os

from ngnd.core.locations import SERVICE, Locations, project
from ngnd.core.problem import RefusedError


def locate(root: str | None) -> Locations:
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
    """Other settings may be wrong, or unreadable to the caller, and the history is still found."""
    try:
        with open(locations.settings, "rb") as file:
            lines = file.read(1 << 20).replace(b"\0", b"").splitlines()
    except OSError:
        return locations.history
    if not any(b"db_path" in line and not line.lstrip().startswith(b"#") for line in lines):
        return locations.history
    from ngnd.sources.settings_file import load_settings

    return load_settings(locations, only="db_path").db_path
