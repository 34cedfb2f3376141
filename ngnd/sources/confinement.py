"""What the tasks of a source with `users` may do: nothing that those accounts could not."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from ngnd.core.definitions.fields import Defaults
from ngnd.core.definitions.located import FieldError
from ngnd.core.settings import SourceSettings
from ngnd.core.task import FileTarget
from ngnd.sources.host_lookups import HostLookups, look_up
from ngnd.system.accounts import User

TaskArguments = dict[str, Any]  # the keyword arguments of a `Task` that is being built

_DEFAULT_IO_WEIGHT = 100


class Confinement:
    """Checks the tasks of one confined source as they are built. Methods raise FieldError.

    `own_fields` are those that a definition sets itself, without the defaults.
    """

    def __init__(
        self, source: SourceSettings, lookups: HostLookups, find_user: Callable[[str], User]
    ) -> None:
        self._source = source
        self._lookups = lookups
        self._find_user = find_user
        self._is_barred = functools.lru_cache(256)(lookups.is_barred)

    def clear_permission_cache(self) -> None:
        self._is_barred.cache_clear()

    def require_readable_script(self, user: str, script: str) -> None:
        """Call this before looking at the file, or a task could probe for files as root."""
        account = look_up("user", self._find_user, user)
        is_barred = account.uid and self._is_barred(account, script, os.R_OK)
        _refuse_if(is_barred, "target", _cannot_read_message(account, script))

    def confine(self, task: TaskArguments, own_fields: Mapping[str, Any]) -> None:
        """Refuse alerts and pings that the source was not granted, and keep its locks private."""
        source = self._source
        if "notify" in own_fields and "to" in (own_fields["notify"] or ()):
            _refuse_if(
                not set(own_fields["notify"]["to"]) <= set(source.channels),
                "notify.to",
                "may only name what is in this source's `channels`",
            )
        _refuse_if(
            own_fields.get("ping") and not source.ping, "ping", "needs `ping: true` on its source"
        )
        if "exclusive" in own_fields:
            task["exclusive"] = tuple(
                name if name in source.locks else f"{name}@{source.name}"
                for name in own_fields["exclusive"]
            )
        self.confine_to_user(task, own_fields)

    def confine_to_user(self, task: TaskArguments, own_fields: Mapping[str, Any]) -> None:
        if task["user"] and (account := look_up("user", self._find_user, task["user"])).uid != 0:
            self._confine_to_account(account, task, own_fields.get("limits", {}))
        task.setdefault("allow_setuid", False)

    def _confine_to_account(
        self, account: User, task: TaskArguments, limits: Mapping[str, Any]
    ) -> None:
        """Refuse anything that the account could not do or read by itself."""
        not_allowed = f"is more than {account.name} may have, and this source cannot grant it"
        if task.get("group"):
            _refuse_if(
                self._lookups.find_group(task["group"]).gr_gid not in account.groups,
                "group",
                not_allowed,
            )
        _refuse_if(task.get("nice", 0) < 0, "nice", not_allowed)
        _refuse_if(task.get("allow_setuid"), "allow_setuid", not_allowed)
        _refuse_if(
            (limits.get("io_weight") or 0) > _DEFAULT_IO_WEIGHT, "limits.io_weight", not_allowed
        )
        if open_files := limits.get("open_files"):
            allowed = self._lookups.max_open_files()
            _refuse_if(open_files > allowed, "limits.open_files", not_allowed)
        files = [(f"secrets.{name}", path, os.R_OK) for name, path in task.get("secrets", ())]
        files += [("env_file", path, os.R_OK) for path in task.get("env_file", ())]
        files.append(("cwd", task["cwd"] or "", os.X_OK))
        if isinstance(task["target"], FileTarget):
            files.append(("target", task["target"].argv[0], os.R_OK | os.X_OK))
        for field, path, wanted in files:
            if path.startswith("/") and self._is_barred(account, path, wanted):
                raise FieldError(field.split("."), _cannot_read_message(account, path))


def _cannot_read_message(account: User, path: str) -> str:
    return f"{account.name} may not read {path}, so neither may this task"


def defaults_for(source: SourceSettings, defaults: Defaults) -> Defaults:
    """The defaults, without any that a confined source's tasks may not have."""
    if not source.users:
        return defaults
    value = {name: default.value for name, default in defaults.items()}
    excluded = {"group", "allow_setuid"}
    if value.get("nice", 0) < 0:
        excluded.add("nice")
    if value.get("user") not in source.users:
        excluded.add("user")
    return {name: default for name, default in defaults.items() if name not in excluded}


def _refuse_if(condition: object, field: str, message: str) -> None:
    if condition:
        raise FieldError(field.split("."), message)
