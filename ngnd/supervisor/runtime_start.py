"""Bringing a Python, api or handler job to its gate, by a fork of a template where that will do."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ngnd.core.messages import PRELOAD_TIMEOUT_SIGNAL, RUN_ID_PLACEHOLDER, package_folder
from ngnd.core.spec import RunSpec
from ngnd.core.units import format_duration
from ngnd.supervisor import preload
from ngnd.supervisor.environment import JobEnvironment
from ngnd.supervisor.monitor import JobMonitor, StopCause
from ngnd.supervisor.spawn import JobCommand, JobProcess, spawn, spawn_forked
from ngnd.supervisor.standby import Standby
from ngnd.system.processes import send_signal

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_READY_TIMEOUT_S = 60
_TRACEBACK_WAIT_S = 2
_TEMPLATE_CONTEXT_KEYS = ("target", "preload", "secrets", "file_secrets")


class WarmSources(NamedTuple):
    """What a supervisor may have to fork a job from."""

    standby: Standby | None
    template: preload.PreloadTemplate


class RuntimeStarter:
    """Starts ngnd's job runtime for one run: `spawn` it, attach it to the monitor, then `load`."""

    def __init__(
        self, spec: RunSpec, environment: JobEnvironment, monitor: JobMonitor, sources: WarmSources
    ) -> None:
        self._spec = spec
        self._environment = environment
        self._monitor = monitor
        self._standby, self._template = sources
        self._run_variables = preload.run_variables(spec, environment)
        self._makes_template = False

    def spawn(self, command: JobCommand, gate: int) -> JobProcess:
        spec, environment, tree = self._spec, self._environment, self._monitor.tree
        if (fork := self._choose_fork()) and (
            process := spawn_forked(command, spec, environment, tree, gate, fork)
        ):
            return process
        if self._standby:
            self._standby.close()
        self._template.close()
        tree.template_pid = None
        if self._run_variables is not None:
            self._makes_template = True
            inputs = preload.template_inputs(spec, environment)
            command = command._replace(template_fd=self._template.expect(inputs))
            for name in self._run_variables:
                del environment.variables[name]
            environment.variables["NGN_RUN_ID"] = RUN_ID_PLACEHOLDER
        return spawn(command, spec, environment, tree, gate)

    def _choose_fork(self) -> Callable[[list[int]], int | None] | None:
        spec, environment = self._spec, self._environment
        if self._run_variables is not None:
            suits = self._template.suits(preload.template_inputs(spec, environment))
            return self._template.fork if suits else None
        if self._standby and self._standby.suits(spec, environment):
            return functools.partial(self._standby.start, spec, environment)
        return None

    def load(self, context: Message, pid: int) -> bool:
        """Send the runtime its context, and wait. Returns whether it is ready."""
        channel = self._monitor.channel
        assert channel
        if context["target"].get("root_only"):
            channel.root_only_folder = package_folder(context["target"])
        deadline = time.monotonic() + _READY_TIMEOUT_S
        if self._makes_template and not self._make_template(context, pid):
            return False
        own = {"data_folder": self._environment.data_folder, "variables": self._run_variables}
        return self._send_and_wait(context | own, deadline)

    def _make_template(self, context: Message, pid: int) -> bool:
        """The job is told nothing about its own run until the template has been forked."""
        spec, monitor = self._spec, self._monitor
        options = {"own_keyring": self._environment.credentials.switches_user}
        message = {key: context[key] for key in _TEMPLATE_CONTEXT_KEYS} | {"template": options}
        timeout_ms = min(spec["timeout"] or _READY_TIMEOUT_S * 1000, _READY_TIMEOUT_S * 1000)
        if self._send_and_wait(message, time.monotonic() + timeout_ms / 1000):
            self._template.accept(pid)
            if self._template.pid:
                monitor.tree.set_template_aside(self._template.pid)
            return True
        if monitor.returncode is None and not monitor.discarded:
            detail = f"preload: the imports timed out after {format_duration(timeout_ms)}"
            monitor.stop_cause = monitor.stop_cause or StopCause("timeout", detail)
            send_signal([pid], PRELOAD_TIMEOUT_SIGNAL)
            self._wait(time.monotonic() + _TRACEBACK_WAIT_S)
        return False

    def _send_and_wait(self, message: Message, deadline: float) -> bool:
        channel = self._monitor.channel
        assert channel
        channel.ready = False
        channel.send(message)
        self._wait(deadline)
        return channel.ready

    def _wait(self, deadline: float) -> None:
        monitor, channel = self._monitor, self._monitor.channel
        assert channel
        while not channel.ready and monitor.returncode is None and not monitor.discarded:
            if (left_s := deadline - time.monotonic()) < 0:
                return
            monitor.poll(left_s)
