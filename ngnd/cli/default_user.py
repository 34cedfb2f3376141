"""Which account runs a task that sets no `user`."""

from __future__ import annotations

import os
import pwd

from ngnd.api.history import Row
from ngnd.cli.context import CommandContext
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, SERVICE_USER
from ngnd.core.problem import RefusedError
from ngnd.sources.locate import may_set


def default_user(context: CommandContext, task: Row, version: Row | None) -> str:
    """The account that the history recorded, or else the one that the settings give now.

    It is only described if the caller cannot find that out.
    """
    if version and version["user"]:
        return str(version["user"])
    locations = context.locations
    is_further_source = task["source"] not in (locations.definitions, SERVICE_DEFINITIONS_DB)
    if is_further_source and (user := _first_user_of_source(context, task["source"])):
        return user
    if locations.root:
        return _project_user(locations.state)
    if is_further_source and not os.access(locations.settings, os.R_OK):
        return f"the first of its source's users, or {SERVICE_USER}"
    return SERVICE_USER


def _first_user_of_source(context: CommandContext, name: str) -> str | None:
    if not may_set(context.locations, "sources"):
        return None
    try:
        sources = context.settings.sources
    except RefusedError:
        return None
    return next((one.users[0] for one in sources if one.name == name and one.users), None)


def _project_user(state_folder: str) -> str:
    """A scheduler refuses a state folder that is not its own, so the owner is its user."""
    try:
        uid = os.stat(state_folder).st_uid
    except OSError:
        uid = os.geteuid()  # none has started yet, and the caller would be its user
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # a container's user may have no account
        return str(uid)
