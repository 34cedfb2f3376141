"""Which runs are forked from a template, and how long templates are kept."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import sys
from typing import NamedTuple

from ngnd.core.launch import Launch
from ngnd.core.messages import RUN_ID_PLACEHOLDER
from ngnd.core.task import PROGRAM_TARGETS, ApiTarget
from ngnd.core.warm_starts import startup_variables
from ngnd.executor.pool import IdleSupervisor, Zygote, is_alive
from ngnd.executor.specs import (
    TEMPLATE_IDLE_TIMEOUT_S,
    ExecutorConfig,
    runtime_argv,
    without_systemd_variables,
)

_TEMPLATE_MODULE = "ngnd.scheduler.shared_template"
_MEMORY_SHARE = 0.1  # of the host's, for all the templates of `preload`


class SharedTemplate:
    """A zygote with the job runtime loaded. It runs while runs come often enough to need it."""

    def __init__(self, kind: str, config: ExecutorConfig, open_files_limit: int) -> None:
        argv = runtime_argv(sys.executable, is_api=kind == "api")
        # Every job gets a copy of its memory, so it has only variables that every job may see.
        variables = {"LANG": os.environ.get("LANG", "C.UTF-8"), "HOME": "/nonexistent"}
        if config.inherit_env:
            variables = {"LANG": variables["LANG"], **without_systemd_variables(os.environ)}
        variables["NGN_RUN_ID"] = RUN_ID_PLACEHOLDER
        argv += ["--main", _TEMPLATE_MODULE, kind, str(open_files_limit)]
        self._zygote = Zygote(argv, variables)
        self._loop = asyncio.get_running_loop()
        self._wanted_until = self._avoided_until = -math.inf
        self._expiry_timer: asyncio.TimerHandle | None = None

    def spawn(self) -> socket.socket | None:
        """Ask for a supervisor with a standby. None if this run is to start fresh."""
        now = self._loop.time()
        is_frequent = now < self._wanted_until
        self._wanted_until = now + TEMPLATE_IDLE_TIMEOUT_S
        if self._zygote.has_failed:
            self._zygote.close()
            self._avoided_until = now + TEMPLATE_IDLE_TIMEOUT_S
        if not is_frequent or now < self._avoided_until:
            return None
        if self._expiry_timer is None:
            self._expiry_timer = self._loop.call_at(self._wanted_until, self._expire)
        return self._zygote.spawn()

    def _expire(self) -> None:
        if self._loop.time() < self._wanted_until:
            self._expiry_timer = self._loop.call_at(self._wanted_until, self._expire)
        else:
            self.close()

    def close(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()
        self._expiry_timer = None
        self._zygote.close()


class KeptTemplate(NamedTuple):
    """An idle supervisor whose child is one task's template."""

    supervisor: IdleSupervisor
    memory_bytes: int
    expiry_timer: asyncio.TimerHandle


class TemplatePool:
    """The shared templates, and the templates of tasks with `preload`."""

    def __init__(self, config: ExecutorConfig, open_files_limit: int) -> None:
        self._shared = {
            kind: SharedTemplate(kind, config, open_files_limit) for kind in ("python", "api")
        }
        self._kept: dict[str, KeptTemplate] = {}  # by task
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.budget_bytes = int(host_bytes * _MEMORY_SHARE)

    def spawn_shared(self, launch: Launch) -> socket.socket | None:
        """Ask a shared template for the run's supervisor. None if the run is not to use one.

        The supervisor has the last word, since only it sees all of the job's variables.
        """
        task = launch.task
        if isinstance(task.target, PROGRAM_TARGETS) or task.python not in (None, sys.executable):
            return None
        if task.preload or task.sandbox or task.condition or task.file_secrets:
            return None
        if launch.run.request.env is not None or startup_variables(dict(task.env)):
            return None
        return self._shared["api" if isinstance(task.target, ApiTarget) else "python"].spawn()

    def take(self, launch: Launch) -> IdleSupervisor | None:
        """The supervisor that has this task's template, if there is one."""
        if not launch.task.preload:
            self._drop(launch.task.key)
        if (kept := self._kept.pop(launch.task.key, None)) is None:
            return None
        kept.expiry_timer.cancel()
        if is_alive(kept.supervisor.stream):
            return kept.supervisor
        kept.supervisor.stream.close()
        return None

    def keep(self, key: str, stream: socket.socket, pid: int, memory_bytes: int) -> None:
        """Past the budget it is the newcomer that goes, or tasks would evict each other in turn."""
        self._drop(key)
        used_bytes = sum(kept.memory_bytes for kept in self._kept.values())
        if used_bytes + memory_bytes > self.budget_bytes:
            stream.close()
            return
        timer = asyncio.get_running_loop().call_later(TEMPLATE_IDLE_TIMEOUT_S, self._drop, key)
        self._kept[key] = KeptTemplate(
            IdleSupervisor(stream, pid, timer.when()), memory_bytes, timer
        )

    def _drop(self, key: str) -> None:
        """A supervisor ends its template, and exits, when its socket is closed."""
        if kept := self._kept.pop(key, None):
            kept.expiry_timer.cancel()
            kept.supervisor.stream.close()

    def close(self) -> None:
        for key in list(self._kept):
            self._drop(key)
        for template in self._shared.values():
            template.close()
