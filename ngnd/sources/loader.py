"""Building tasks from definitions, checked against the settings, the host and their source."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ngnd.core.access import Access
from ngnd.core.channels import check_channel_name
from ngnd.core.definitions.assemble import is_python_file
from ngnd.core.definitions.blackout_kinds import add_entries
from ngnd.core.definitions.definition import Definition, DefinitionError
from ngnd.core.definitions.fields import build_task
from ngnd.core.definitions.located import FieldError, ValuePath
from ngnd.core.definitions.reconcile import Entry, Rejected, build_entry, rejected_entry
from ngnd.core.hosts import Host
from ngnd.core.locations import PRIVATE_USER, SERVICE_USER
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.settings import Settings, SourceSettings
from ngnd.core.syscalls import SyscallFilter, resolve_filter
from ngnd.core.task import FileTarget, HandlerTarget, Origin, Step, StepsTarget, Task
from ngnd.sources.confinement import Confinement, TaskArguments, defaults_for
from ngnd.sources.files import why_unreadable
from ngnd.sources.grants import folder_owner, refuse_outsiders, resolve_access
from ngnd.sources.host_lookups import HostLookups, OfflineLookups, look_up
from ngnd.system.accounts import User
from ngnd.system.identity import host_name
from ngnd.system.private_accounts import future_account, private_account_name

# Returns why this host cannot run a task, as "field: message" or just a message, or else None.
HostCheck = Callable[[Task], str | None]

_MAX_PROBLEMS_IN_FILE = 10_000  # each is kept in memory for as long as the file is unchanged


class Loader:
    """Builds the tasks of one source. It caches accounts, so each reload makes a new loader.

    A source with `users` is confined: see `Confinement`. `loaded` looks
    up the current task for a key, so that an unchanged one is reused.
    """

    def __init__(
        self,
        settings: Settings,
        source: SourceSettings,
        why_cannot_run: HostCheck | None = None,
        loaded: Callable[[str], Task | None] = lambda key: None,
        lookups: HostLookups | None = None,
    ) -> None:
        self.settings = settings
        self.source = source
        self._why_cannot_run = why_cannot_run
        self._loaded = loaded
        self._defaults = defaults_for(source, settings.defaults)
        self._lookups = lookups = lookups or HostLookups()
        self._find_user = functools.cache(self._find_present_or_future_user)
        self._private_accounts: set[str] = set()
        self._syscall_groups = functools.cache(lookups.syscall_groups)
        self._syscall_filter = functools.lru_cache(64)(self._resolve_filter)
        self._find_group = lookups.find_group
        self._confinement = Confinement(source, lookups, self._find_user)
        self.find_folder_owner = functools.partial(folder_owner, settings, source, lookups)
        self._folder_owner = functools.cache(self.find_folder_owner)
        self._access_for = functools.lru_cache(256)(resolve_access)
        self._uid = os.geteuid()
        self._host = Host(host_name(), settings.labels)
        self._root = settings.locations.root
        service_user = SERVICE_USER if self._root is None else None
        self._default_user = source.users[0] if source.users else service_user

    def clear_permission_cache(self) -> None:
        """Call before each read of the source, so that changed file permissions count."""
        self._confinement.clear_permission_cache()
        self._folder_owner.cache_clear()
        self._access_for.cache_clear()

    def load_entries(self, file: str, parse: Callable[[], Iterable[Definition]]) -> list[Entry]:
        """Parse and build one file or row. Any error rejects only that file or row."""
        try:
            # Popped to free them one by one: freeing thousands at once would hold the GIL too long.
            definitions = list(parse())
            definitions.reverse()
            entries: list[Entry] = []
            problem_count = 0
            while definitions:
                entries.append(entry := build_entry(definitions.pop(), self.build))
                if isinstance(entry, Rejected):
                    problem_count += len(entry.problems)
                    if problem_count > _MAX_PROBLEMS_IN_FILE:
                        return [_too_many_problems(file), *entries]
            return entries
        except DefinitionError as error:
            return [rejected_entry(error)]
        except Exception as error:
            return [Rejected([Problem(file, None, None, why_unreadable(error))])]

    def build(self, definition: Definition, *, last_good: bool = False) -> Task:
        """Build a task. A `last_good` version stays valid even if its channel has gone."""
        fields, file, line, key, handwritten, script, _ = definition
        owner = self._folder_owner()

        def finish(task: TaskArguments, own_fields: Mapping[str, Any]) -> None:
            is_for_this_host = self._host.matches(task.get("hosts", ()))
            (self if is_for_this_host else self._for_other_hosts)._resolve(task, own_fields)
            self._resolve_access(task, own_fields, owner)
            if not last_good:
                self._check_references(task)
            stored = definition
            if "except_files" in task:
                entries = self._add_except_files(task, definition.except_files or {})
                stored = definition._replace(except_files=entries)
            task["packed_definition"] = stored.pack()

        task = build_task(
            fields,
            Origin(
                self.source.name, file, line, not self.source.users, owner.name if owner else None
            ),
            defaults=self._defaults,
            key=key,
            handwritten=handwritten,
            script=script,
            finish=finish,
        )
        if reason := self._why_rejected(task):
            field, colon, message = reason.partition(": ")
            error = FieldError(field.split("."), message) if colon else FieldError((), reason)
            raise DefinitionError([error.problem(fields, file, line, task.key)])
        # Reusing an equal task saves its memory, and makes later comparisons instant.
        loaded = self._loaded(task.key)
        if loaded and loaded.packed_definition == task.packed_definition and loaded == task:
            return loaded
        return task

    def _why_rejected(self, task: Task) -> str | None:
        if self._why_cannot_run and self._host.matches(task.hosts):
            return self._why_cannot_run(task)
        return None

    @functools.cached_property
    def _for_other_hosts(self) -> Loader:
        """A task's accounts and files need exist only on the hosts that may run it."""
        return Loader(self.settings, self.source, lookups=OfflineLookups())

    def _resolve(self, task: TaskArguments, own_fields: Mapping[str, Any]) -> None:
        self._resolve_user_and_group(task)
        self._resolve_paths(task)
        self._resolve_syscalls(task)
        if self.source.users:
            self._confinement.confine(task, own_fields)
        self._resolve_steps(task, own_fields)

    def _find_present_or_future_user(self, name: str) -> User:
        try:
            return self._lookups.find_user(name)
        except InvalidError:
            if name not in self._private_accounts:
                raise
            return future_account(name)

    def _account_for(self, user: str, key: str) -> str:
        """The name of the account that a value of `user` stands for."""
        if user != PRIVATE_USER:
            return self._find_user(user).name
        if self._root is not None:
            raise InvalidError("only the service makes private accounts; leave this out here")
        name = private_account_name(key, self.source.name if self.source.users else None)
        self._private_accounts.add(name)
        return name

    def _resolve_syscalls(self, task: TaskArguments) -> None:
        if (sandbox := task.get("sandbox")) and sandbox.syscalls:
            found = look_up("sandbox.syscalls", self._syscall_filter, sandbox.syscalls)
            task["sandbox"] = replace(sandbox, syscall_filter=found)

    def _resolve_filter(self, lines: tuple[str, ...]) -> SyscallFilter | None:
        groups = self._syscall_groups()
        return None if groups is None else resolve_filter(lines, groups)

    def _resolve_user_and_group(self, task: TaskArguments) -> None:
        account_for = functools.partial(self._account_for, key=task["key"])
        if "user" in task:
            if self.source.users and task["user"] not in self.source.users:
                allowed = ", ".join(self.source.users)
                message = f"this source's tasks may only run as {allowed}; see its `users`"
                raise FieldError(("user",), message)
            task["user"] = look_up("user", account_for, task["user"])
        elif self._default_user == PRIVATE_USER:
            task["user"] = look_up("user", account_for, PRIVATE_USER)
        else:
            task["user"] = self._default_user
        if "group" in task:
            task["group"] = look_up("group", self._find_group, task["group"]).gr_name
        if self._root is None or self._uid == 0:
            return
        advice = "a project's jobs run as whoever starts it; leave this out, or use the service"
        if task["user"] and look_up("user", self._find_user, task["user"]).uid != self._uid:
            raise FieldError(("user",), advice)
        if "group" in task and self._find_group(task["group"]).gr_gid != os.getegid():
            raise FieldError(("group",), advice)
        if task.get("nice", 0) < 0:
            raise FieldError(("nice",), "only root may go below 0; leave this out, or raise it")
        task["user"] = task["group"] = None

    def _resolve_paths(self, task: TaskArguments) -> None:
        task["cwd"] = self._resolve_path(task, "cwd", task["cwd"]) if "cwd" in task else self._root
        if task["timing"].file_watch:
            resolve = functools.partial(self._resolve_path, task, task["timing"].field.name)
            task["timing"] = task["timing"].with_full_paths(resolve)
        if "env_file" in task:
            written = task["env_file"]
            task["env_file"] = tuple(
                self._resolve_path(task, "env_file", path.removeprefix("-")) for path in written
            )
            task["optional_env_files"] = tuple(
                path
                for path, as_written in zip(task["env_file"], written, strict=True)
                if as_written.startswith("-")
            )
        if "secrets" in task:
            task["secrets"] = tuple(
                (name, self._resolve_path(task, "secrets", path)) for name, path in task["secrets"]
            )
        if sandbox := task.get("sandbox"):
            task["sandbox"] = replace(
                sandbox,
                writable=tuple(
                    self._resolve_path(task, "sandbox.writable", p) for p in sandbox.writable
                ),
                readable=tuple(
                    self._resolve_path(task, "sandbox.readable", p) for p in sandbox.readable
                ),
            )
        target = task["target"]
        if is_python_file(target) and "python" not in task:
            script = os.path.join(task["cwd"] or "/", target.argv[0])
            if self.source.users and task["user"]:
                self._confinement.require_readable_script(task["user"], script)
            if self._lookups.is_plain_file(script):
                task["target"] = FileTarget(("python3", *target.argv))

    def _add_except_files(
        self, task: TaskArguments, last_good: Mapping[str, Sequence[str]]
    ) -> dict[str, Sequence[str]]:
        """Add the files' dates to the task's blackout, and return them by path."""
        paths = tuple(self._resolve_path(task, "except", path) for path in task["except_files"])
        reader = task["user"] if self.source.users else None
        found: dict[str, Sequence[str]] = {}
        for path in paths:
            try:
                found[path] = self._lookups.read_except_file(path, reader)
            except FieldError:
                if path not in last_good:
                    raise
                found[path] = last_good[path]
        entries = tuple(entry for entries in found.values() for entry in entries)
        task["blackout"] = add_entries(task.get("blackout"), entries, task.get("timezone", "UTC"))
        task["except_files"] = paths
        return found

    def _resolve_path(self, task: TaskArguments, field: str, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            user = task["user"]
            home = look_up("user", self._find_user, user).home if user else os.path.expanduser("~")
            path = home + path[1:]
        if path.startswith("/"):
            return path
        if self._root is None:
            raise FieldError(field.split("."), "must be a full path, starting with / or ~/")
        return os.path.normpath(os.path.join(self._root, path))

    def _resolve_steps(self, task: TaskArguments, own_fields: Mapping[str, Any]) -> None:
        if isinstance(task["target"], StepsTarget):
            steps = (
                self._resolve_step(step, ("steps", index), task, own_fields)
                for index, step in enumerate(task["target"].steps)
            )
            task["target"] = StepsTarget(tuple(steps))
        if step := task.get("final_step"):
            task["final_step"] = self._resolve_step(step, ("finally",), task, own_fields)

    def _resolve_step(
        self, step: Step, path: ValuePath, task: TaskArguments, own_fields: Mapping[str, Any]
    ) -> Step:
        """Resolve and check a step as a task of its own, so that it obeys the same rules."""
        as_task = task | {"target": FileTarget(step.argv)}
        try:
            if step.user:
                own_user = {"user": step.user, "key": task["key"]}
                self._resolve_user_and_group(own_user)
                step = replace(step, user=own_user["user"])
                if step.user != task["user"]:
                    as_task |= {"user": step.user, "group": None}
            cwd = step.cwd and self._resolve_path(as_task, "cwd", step.cwd)
            secrets = tuple(
                (name, self._resolve_path(as_task, "secrets", file)) for name, file in step.secrets
            )
            if self.source.users:
                as_task |= {"cwd": cwd or task["cwd"], "secrets": task.get("secrets", ()) + secrets}
                self._confinement.confine_to_user(as_task, own_fields)
        except FieldError as error:
            inner = ("command",) if error.path == ("target",) else error.path
            raise FieldError((*path, *inner), str(error)) from None
        return replace(step, cwd=cwd, secrets=secrets)

    def _resolve_access(
        self, task: TaskArguments, own_fields: Mapping[str, Any], owner: User | None
    ) -> None:
        if not (task.get("access") or owner):
            return
        if self._root is not None:
            raise FieldError(("access",), "only the service has delegates; leave this out here")
        if self.source.users:
            refuse_outsiders(own_fields.get("access") or {}, self.source)
        task["access"] = self._access_for(task.get("access") or Access(), owner, self._lookups)

    def _check_references(self, task: TaskArguments) -> None:
        if notify := task.get("notify"):
            for name in notify.to:
                look_up(
                    "notify.to", lambda to: check_channel_name(to, self.settings.channels), name
                )
        if isinstance(task["target"], HandlerTarget) and not self.settings.handlers:
            message = (
                f"a handler needs `handlers: module:registry` in {self.settings.locations.settings}"
            )
            raise FieldError(("target",), message)


def _too_many_problems(file: str) -> Rejected:
    """It has no key, so the tasks in the rest of the file keep their last good versions."""
    message = f"has over {_MAX_PROBLEMS_IN_FILE:,} faults, so the rest is not read; fix these first"
    return Rejected([Problem(file, None, None, message)])
