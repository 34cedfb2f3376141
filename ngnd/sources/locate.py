"""Which scheduler a command means. Every command imports this, so it stays light."""

from __future__ import annotations

import os

from ngnd.core.place import SERVICE, Place, project
from ngnd.core.problem import RefusedError


def locate(root: str | None) -> Place:
    if root is not None:
        if not os.path.isdir(root):
            raise RefusedError(f"--root: {root} is not a folder")
        return project(os.path.abspath(root))
    try:
        place = project(os.getcwd())
        is_mine = os.lstat(place.settings).st_uid == os.geteuid()
    except OSError:
        return SERVICE
    return place if is_mine and place.settings != SERVICE.settings else SERVICE


def history_path(place: Place) -> str:
    """Other settings may be wrong, or unreadable to the caller, and the history is still found."""
    try:
        with open(place.settings, "rb") as file:
            lines = file.read(1 << 20).replace(b"\0", b"").splitlines()
    except OSError:
        return place.history
    if not any(b"db_path" in line and not line.lstrip().startswith(b"#") for line in lines):
        return place.history
    from ngnd.sources.settings_file import load_settings

    return load_settings(place, only="db_path").db_path
