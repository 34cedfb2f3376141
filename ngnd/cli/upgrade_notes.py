"""Which tasks behave differently since release 0.1.0, for `ngn doctor`."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from ngnd.api.database import open_history_or_empty
from ngnd.core.locations import PRIVATE_USER, SERVICE_USER
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.core.task import PROGRAM_TARGETS, ApiTarget, FileTarget, PythonTarget, Task
from ngnd.notify.channels.webhook import WebhookChannel
from ngnd.notify.channels.webhook_formats import default_format
from ngnd.notify.recipients import can_mail_root
from ngnd.supervisor.failed_line import script_to_trace

# Release 0.1.0 sent JSON to any other host.
_HOSTS_WITH_A_FORMAT_IN_0_1 = ("hooks.slack.com", "discord.com", "ntfy.sh")


class BehaviourChange(NamedTuple):
    """Something that release 0.1.0 did differently, and which tasks it concerns."""

    affects: Callable[[Task], object]
    what: str
    upgrade_step: str


def old_history_path(settings: Settings) -> str:
    """The copy that the upgrade left. Deleting it is how an operator says that they are done."""
    return f"{settings.db_path}.v1"


def affected_tasks(
    settings: Settings, tasks: Sequence[Task]
) -> Iterator[tuple[BehaviourChange, list[str]]]:
    """Each change that concerns a task from before the upgrade, with those tasks' keys."""
    old_keys = _keys_from_before_the_upgrade(settings)
    old_tasks = [task for task in tasks if task.enabled and task.key in old_keys]
    changes = _changes_everywhere(settings)
    if settings.locations.root is None:
        changes += _changes_in_the_service(settings)
    for change in changes:
        if keys := sorted(task.key for task in old_tasks if change.affects(task)):
            yield change, keys


def _keys_from_before_the_upgrade(settings: Settings) -> set[str]:
    try:
        upgraded_at_ms = os.path.getmtime(old_history_path(settings)) * 1000
        with contextlib.closing(open_history_or_empty(settings.db_path)) as history:
            rows = history.task_values(["key", "created_at"])
    except (OSError, RefusedError, sqlite3.DatabaseError):
        return set()  # never upgraded, or `ngn status` reports the history
    return {key for key, created_at in rows if (created_at or 0) < upgraded_at_ms}


def _changes_everywhere(settings: Settings) -> list[BehaviourChange]:
    reformatted = _webhooks_with_a_new_format(settings)
    dotenv = settings.env_file if settings.locations.root else None
    return [
        BehaviourChange(
            _names_the_user_private,
            "`user: private` now means an account of the task's own",
            "name an account that is called private by its number",
        ),
        BehaviourChange(
            _allows_setuid_by_default,
            "setuid programs such as sudo now work",
            "to forbid them, put `allow_setuid: false` in `defaults`",
        ),
        BehaviourChange(
            lambda task: task.notify and task.notify.to,
            "a lost fire now alerts, and an alert is repeated daily until its fault is over",
            "for one alert only, set `notify: {repeat: none}`",
        ),
        BehaviourChange(
            lambda task: task.notify and reformatted.intersection(task.notify.to),
            f"the default format of {', '.join(sorted(reformatted))} is no longer json",
            "to keep it, give the channel `format: json`",
        ),
        BehaviourChange(
            lambda task: task.ping,
            "a lost fire now fails the `ping`",
            "to lose none, set `catch_up`, `lock_wait` or `overlap: queue`",
        ),
        BehaviourChange(
            lambda task: task.timing.upstream,
            "NGN_SCHEDULED_FOR is now the upstream's time, and a skipped upstream skips the task",
            "a job that needs the time of its own start should read the clock",
        ),
        BehaviourChange(
            lambda task: task.jitter,
            "a fire that is late after downtime now waits out its `jitter`",
            "shorten `jitter` if that is too late",
        ),
        BehaviourChange(
            _is_a_script,
            "if a signal ends the script's last command, `exit_code` is now 128 plus the signal",
            "put `exec` before that command to have it as before",
        ),
        BehaviourChange(
            lambda task: os.path.isabs(task.python or "") and "PATH" not in dict(task.env),
            "the folder of `python` is now first on PATH",
            "to keep it off, set PATH in `env`",
        ),
        BehaviourChange(
            lambda task: not isinstance(task.target, PROGRAM_TARGETS),
            "a frequent run is now forked from a template, whose command line `ps` shows",
            "find a run by its scope, and read its variables from os.environ",
        ),
        BehaviourChange(
            lambda task: settings.coordinator and _is_a_shared_task_file(task),
            "ctx.kv and ctx.lock are now shared by all hosts of the fleet",
            "for values of each host, set `each_host` or put the host's name in the keys",
        ),
        BehaviourChange(
            _uses_an_https_proxy,
            "the login of an https:// proxy is no longer sent unencrypted, so the run fails",
            "if that is acceptable on your network, write https_proxy=http://...",
        ),
        BehaviourChange(
            lambda task: task.secrets or task.env or task.env_file,
            "a job with variables of its own now leaves no core dump",
            "to get one, run `ulimit -c unlimited` in the job",
        ),
        BehaviourChange(
            lambda task: dotenv and os.path.exists(dotenv) and dotenv not in task.env_file,
            f"the caller's variables now win over those in {dotenv}",
            "for the old order, name that file in `defaults: {env_file: ...}`",
        ),
    ]


def _changes_in_the_service(settings: Settings) -> list[BehaviourChange]:
    mails_root = can_mail_root(settings)
    return [
        BehaviourChange(
            lambda task: mails_root and task.notify is None,
            "failures are now mailed to root",
            "to turn that off, set `notify: none` on the task or under `defaults`",
        ),
        BehaviourChange(
            lambda task: task.user == SERVICE_USER,
            f"a job of {SERVICE_USER} can no longer inspect other processes, nor signal them"
            " (Debian 13) or mount (Debian 12)",
            "give a task that needs that a `user`",
        ),
        BehaviourChange(
            lambda task: _can_fire_at_boot(task) and task.wait > 0,
            "a fire at boot now waits up to two minutes for the network",
            "to run before the network is up, set `wait: 0s`",
        ),
        BehaviourChange(
            lambda task: task.nice or task.limits.io_weight,
            "`nice` and `io_weight` now hold against the host's services, outside ngn.slice",
            "list runs with: systemctl status 'ngn-*.scope'",
        ),
    ]


def _names_the_user_private(task: Task) -> bool:
    written, *_ = json.loads(task.redacted_fields).get("user", [None])
    return bool(written == PRIVATE_USER)


def _allows_setuid_by_default(task: Task) -> bool:
    is_default = "allow_setuid" not in json.loads(task.redacted_fields)
    return task.allow_setuid and is_default and task.user != "root"


def _is_a_script(task: Task) -> bool:
    return isinstance(task.target, FileTarget) and bool(script_to_trace(list(task.target.argv)))


def _is_a_shared_task_file(task: Task) -> bool:
    return isinstance(task.target, PythonTarget) and not task.each_host


def _can_fire_at_boot(task: Task) -> bool:
    return task.catch_up != "none" or task.timing.label == "@reboot"


def _uses_an_https_proxy(task: Task) -> bool:
    proxies = [value for name, value in task.env if name.lower() == "https_proxy"]
    has_login = any(proxy.startswith("https://") and "@" in proxy for proxy in proxies)
    return has_login and isinstance(task.target, ApiTarget)


def _webhooks_with_a_new_format(settings: Settings) -> set[str]:
    names = set()
    for name, channel in settings.channels.items():
        if isinstance(channel, WebhookChannel) and channel.format != "json":
            host = urlsplit(channel.url).hostname or ""
            if host not in _HOSTS_WITH_A_FORMAT_IN_0_1 and channel.format == default_format(host):
                names.add(name)
    return names
