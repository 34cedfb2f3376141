"""What this host can enforce."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass

from ngnd.core.locations import SERVICE_USER
from ngnd.core.problem import RefusedError
from ngnd.core.protections import needs_filter
from ngnd.core.requirements import is_path
from ngnd.core.steps import steps_and_finally
from ngnd.core.task import Task
from ngnd.system import cgroup, landlock
from ngnd.system.identity import booted_with_systemd
from ngnd.system.programs import find_bubblewrap
from ngnd.system.scope import SystemdManager


@dataclass(frozen=True, slots=True)
class HostCapabilities:
    """Whether this host has systemd scopes, and which limits it can enforce."""

    manager: SystemdManager | None  # None: the process executor
    why_no_scopes: str | None
    controllers: frozenset[str]  # the cgroup controllers that a scope can have

    @property
    def executor(self) -> str:
        return "scope" if self.manager else "process"

    @property
    def bubblewrap(self) -> str | None:
        return find_bubblewrap()

    def why_cannot_run(self, task: Task) -> str | None:
        """Why this host cannot give a task what it asks for."""
        for field, controller in (("cpu", "cpu"), ("io_weight", "io")):
            if getattr(task.limits, field) and controller not in self.controllers:
                missing = (
                    f"the {controller} cgroup controller" if self.manager else "systemd scopes"
                )
                return f"limits.{field}: cannot be enforced without {missing}; see `ngn doctor`"
        if task.sandbox and not self.bubblewrap:
            return "sandbox: bubblewrap is not installed; install it, or drop the sandbox"
        if _filters_system_calls(task) and not importlib.util.find_spec("seccomp"):
            field = "syscalls" if task.sandbox and task.sandbox.syscalls else "protect"
            return f"sandbox.{field}: needs libseccomp's binding; apt install python3-seccomp"
        if os.getuid() != 0 and not _has_private_tmp(task) and _has_file_secrets(task):
            fix = "add tmp to `protect`" if task.sandbox else "add `sandbox: system`"
            return f"secrets: without root, `as: file` needs a sandbox with its own /tmp; {fix}"
        if _gives_shared_user_secrets(task) and not landlock.is_available():
            return (
                f"secrets: without Landlock, every task that runs as {SERVICE_USER} could read"
                " them; give this task a `user` of its own, such as `private`"
            )
        if not all(map(is_path, task.requires)) and not booted_with_systemd():
            return "requires: names a unit, but systemd is not running here; use `condition`"
        if task.nice and task.nice < 0 and os.getuid() != 0:
            return "nice: only root can give a job a negative one"
        return None


def _filters_system_calls(task: Task) -> bool:
    sandbox = task.sandbox
    return sandbox is not None and (bool(sandbox.syscalls) or needs_filter(sandbox.protect or ()))


def _has_private_tmp(task: Task) -> bool:
    sandbox = task.sandbox
    return sandbox is not None and (sandbox.protect is None or "tmp" in sandbox.protect)


def _has_file_secrets(task: Task) -> bool:
    return bool(task.file_secrets) or any(step.file_secrets for step in steps_and_finally(task))


def _gives_shared_user_secrets(task: Task) -> bool:
    if task.secrets and task.user == SERVICE_USER:
        return True
    return any(
        (step.secrets or task.secrets) and (step.user or task.user) == SERVICE_USER
        for step in steps_and_finally(task)
    )


def probe_host(executor: str = "auto") -> HostCapabilities:
    """Raises RefusedError if `executor` is `scope` and there can be none."""
    try:
        if executor == "process":
            raise OSError("the settings say `executor: process`")
        if not booted_with_systemd():
            raise OSError("systemd is not running here")
        if not os.path.exists(f"{cgroup.ROOT}/cgroup.controllers"):
            raise OSError("there is no cgroup v2; boot with systemd.unified_cgroup_hierarchy=1")
        manager = SystemdManager()
        controllers = cgroup.read(cgroup.ROOT + manager.cgroup, "cgroup.controllers").split()
    except OSError as error:
        if executor == "scope":
            raise RefusedError(f"executor: scope: {error}") from None
        return HostCapabilities(None, str(error), frozenset())
    return HostCapabilities(manager, None, frozenset(controllers))
