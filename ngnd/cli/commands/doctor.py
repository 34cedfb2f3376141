"""ngn doctor"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ngnd.cli import crontabs, preflight, systemd_units, upgrade_notes
from ngnd.cli.preflight import run_briefly
from ngnd.cli.table import wrap
from ngnd.cli.terminal import add_json_flag, print_json, styled_for_stdout
from ngnd.core.channels import MAILTO
from ngnd.core.definitions.redaction import without_passwords
from ngnd.core.env_file import is_dotenv, names_that_dotenv_reads_differently
from ngnd.core.importers.crontab import CrontabJob
from ngnd.core.importers.crontab_tasks import job_per_script
from ngnd.core.importers.duplicates import also_run_elsewhere
from ngnd.core.importers.timer_commands import exec_lines, to_command
from ngnd.core.locations import SERVICE_USER
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.executor.host import HostCapabilities, probe_host
from ngnd.notify.channels.mail import MailChannel
from ngnd.notify.recipients import can_mail_root
from ngnd.sources.check import check
from ngnd.sources.files import read_file
from ngnd.sources.last_good_settings import usable_settings
from ngnd.sources.locate import locate
from ngnd.system import landlock

_MARKS = {"ok": ("✓", "green"), "limited": ("!", "yellow"), "fault": ("✗", "red")}
_MAX_FINDINGS_SHOWN = 20  # of each name; JSON has them all
_NAME_WIDTH = 11
_STOP_COMMANDS = {"static": "mask --now", "transient": "stop"}  # for timers that cannot be disabled
_CONTROLLER_BY_LIMIT = {"memory": "memory", "tasks": "pids", "cpu": "cpu", "io_weight": "io"}


class Finding(NamedTuple):
    """The result of one check of the host, and how to fix it if it failed."""

    name: str
    state: Literal["ok", "limited", "fault"]  # limited: missing, but no task needs it yet
    detail: str
    fix: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Changes nothing. Exits 1 if the settings or a task need what this host lacks,\n"
        "or if cron or a timer also runs a task's command."
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    settings = usable_settings(locate(args.root))
    host = probe_host("process" if settings.executor == "process" else "auto")
    tasks, _ = check(settings)
    duplicates = _also_in_cron(tasks)
    timer_duplicates = _also_in_timers(tasks)
    changes = list(upgrade_notes.affected_tasks(settings, tasks))
    findings = [
        *_check_enforcement(settings, host, tasks),
        _check_sandbox(host, needed=any(task.sandbox for task in tasks)),
        *_check_separation(settings),
        *_check_settings(settings),
        *_check_channels(settings, tasks),
        *_check_env_files(settings, tasks),
        *_check_upgrade(settings, changes),
        *_check_default_alerts(settings, tasks),
        *_check_clock(),
        *_check_cron(duplicates),
        *_check_timers(timer_duplicates),
    ]
    ok = all(finding.state != "fault" for finding in findings)
    if args.json:
        print_json(
            {
                "ok": ok,
                "executor": host.executor,
                "checks": [finding._asdict() for finding in findings],
                "changed_by_upgrade": [
                    {"change": change.what, "keys": keys} for change, keys in changes
                ],
                "also_in_cron": [
                    {"key": task.key, "file": job.file, "line": job.line}
                    for task, job in duplicates
                ],
                "also_in_timers": [
                    {"key": task.key, "timer": timer} for task, timer in timer_duplicates or ()
                ],
            }
        )
    else:
        _print_findings(findings)
    return 0 if ok else 1


def _check_enforcement(
    settings: Settings, host: HostCapabilities, tasks: Sequence[Task]
) -> list[Finding]:
    if settings.locations.root is None and os.geteuid() != 0:
        detail = "the service runs as root, so only root can try out its scopes and limits"
        return [Finding("scopes", "limited", detail, "sudo ngn doctor")]
    return [*_check_scopes(settings, host), *_check_limits(host), *_check_tasks(host, tasks)]


def _check_scopes(settings: Settings, host: HostCapabilities) -> Iterator[Finding]:
    if host.manager is None:
        needed = settings.executor == "scope"
        result = "the scheduler cannot start" if needed else "runs are tracked as process trees"
        fix = "in a container, use a project folder (ngn init)" if needed else None
        if "D-Bus" in (host.why_no_scopes or ""):
            fix = "install dbus" if os.geteuid() == 0 else "sudo loginctl enable-linger $USER"
        detail = f"none, so {result}: {host.why_no_scopes}"
        yield Finding("scopes", "fault" if needed else "limited", detail, fix)
        return
    yield Finding(
        "scopes", "ok", "each run gets a systemd scope, so all of its processes can be killed"
    )
    if settings.locations.root and os.geteuid() != 0:
        user = crontabs.caller()
        if not os.path.exists(f"/var/lib/systemd/linger/{user}"):
            fix = f"sudo loginctl enable-linger {user}"
            yield Finding("linger", "limited", "runs end when you log out", fix)


def _check_limits(host: HostCapabilities) -> Iterator[Finding]:
    for limit, controller in _CONTROLLER_BY_LIMIT.items():
        if controller in host.controllers:
            where = ", on disks with the bfq scheduler or io.cost" if controller == "io" else ""
            yield Finding(limit, "ok", f"enforced by the kernel{where}")
            continue
        if host.manager is None:
            fix = None  # it follows from the finding on scopes
        elif os.geteuid() != 0:
            fix = f"sudo systemctl edit user@.service, add Delegate={controller} under [Service]"
        else:
            fix = f"enable the {controller} cgroup controller, or give it to this container"
        sampled = limit in ("memory", "tasks")
        detail = "enforced by sampling, so a brief peak can exceed it" if sampled else None
        yield Finding(limit, "limited", detail or "a task with this limit is refused", fix)


def _check_sandbox(host: HostCapabilities, *, needed: bool) -> Finding:
    state: Literal["limited", "fault"] = "fault" if needed else "limited"
    if not host.bubblewrap:
        return Finding("sandbox", state, "bubblewrap is missing", "apt install bubblewrap")
    # Not as root: most jobs are not, and many hosts allow namespaces only to root.
    if reason := preflight.why_sandbox_fails(as_root=False):
        return Finding("sandbox", state, reason, preflight.SANDBOX_FIX)
    return Finding("sandbox", "ok", "bubblewrap works")


def _check_separation(settings: Settings) -> Iterator[Finding]:
    if settings.locations.root is not None:
        return
    if landlock.is_available():
        yield Finding("separation", "ok", f"jobs of {SERVICE_USER} cannot read each other's memory")
        return
    detail = f"no Landlock, so a task of {SERVICE_USER} with secrets is refused"
    fix = "use Linux 5.19 or later with landlock in lsm=, and let a container make its system calls"
    yield Finding("separation", "limited", detail, fix)


def _check_env_files(settings: Settings, tasks: Sequence[Task]) -> Iterator[Finding]:
    """Values that have changed since release 0.1, which read these files in dotenv's dialect."""
    readers: dict[str, list[str]] = {settings.env_file: ["every task"]} if settings.env_file else {}
    for task in tasks:
        for path in task.env_file:
            readers.setdefault(path, []).append(task.key)
    for path, keys in readers.items():
        if is_dotenv(path, in_project=settings.locations.root is not None):
            continue
        with contextlib.suppress(OSError, InvalidError):
            if names := names_that_dotenv_reads_differently(read_file(path)[0], path):
                detail = (
                    f"release 0.1 read {', '.join(names)} in {path} differently;"
                    f" it is used by {', '.join(keys)}"
                )
                fix = "check each value; text in single quotes is taken exactly as written"
                yield Finding("env_file", "limited", detail, fix)


def _check_upgrade(
    settings: Settings, changes: Sequence[tuple[upgrade_notes.BehaviourChange, list[str]]]
) -> Iterator[Finding]:
    for change, keys in changes:
        names = ", ".join(keys[:_MAX_FINDINGS_SHOWN])
        if len(keys) > _MAX_FINDINGS_SHOWN:
            names += f" and {len(keys) - _MAX_FINDINGS_SHOWN:,} more (--json lists all)"
        detail = f"{names}: {change.what}"
        yield Finding("upgrade", "limited", detail, change.upgrade_step)
    if changes:
        remove = shlex.join(["rm", upgrade_notes.old_history_path(settings)])
        detail = "these changes since release 0.1.0 are listed while the copy of its history exists"
        fix = f"when you are sure that you will not downgrade: {remove}"
        yield Finding("upgrade", "limited", detail, fix)


def _check_tasks(host: HostCapabilities, tasks: Sequence[Task]) -> Iterator[Finding]:
    for task in tasks:
        if why := host.why_cannot_run(task):
            why = why.removesuffix("; see `ngn doctor`")
            yield Finding("refused", "fault", f"{task.key}: {why}")


def _check_settings(settings: Settings) -> Iterator[Finding]:
    path = settings.locations.settings
    if settings.problem:
        yield Finding("settings", "fault", str(settings.problem), "fix the file, then: ngn reload")
        return
    urls = [settings.coordinator or "", *(source.location for source in settings.sources)]
    has_secret = any(without_passwords(url) != url for url in urls)
    has_secret |= any(source.headers for source in settings.sources)
    has_secret |= any(channel.has_secret() for channel in settings.channels.values())
    if has_secret and os.stat(path).st_mode & 0o004:
        detail = "anyone can read the passwords, webhooks or headers in them"
        yield Finding("settings", "limited", detail, shlex.join(["chmod", "o-r", path]))


def _check_channels(settings: Settings, tasks: Sequence[Task]) -> Iterator[Finding]:
    channels = list(settings.channels.values())
    if any(to.startswith(MAILTO) for task in tasks if task.notify for to in task.notify.to):
        channels.append(MailChannel(()))
    missing = {
        (channel.kind, requirement)
        for channel in channels
        if (requirement := channel.missing_requirement())
    }
    for kind, requirement in sorted(missing):
        yield Finding(kind, "fault", requirement.message, requirement.fix)


def _check_default_alerts(settings: Settings, tasks: Sequence[Task]) -> Iterator[Finding]:
    keys = [task.key for task in tasks if task.enabled and task.notify is None]
    if settings.locations.root is not None or not keys:
        return
    subject = keys[0] if len(keys) == 1 else f"{keys[0]} or {len(keys) - 1:,} more"
    if can_mail_root(settings):
        yield Finding("alerts", "ok", f"root gets mail if {subject} fails")
        return
    detail = f"nobody will be told if {subject} fails: there is no `notify`, and no sendmail"
    fix = f"apt install default-mta, or set defaults.notify in {settings.locations.settings}"
    yield Finding("alerts", "limited", detail, fix)


def _check_clock() -> Iterator[Finding]:
    answer = run_briefly(["timedatectl", "show", "--value", "-p", "NTPSynchronized"]).stdout.strip()
    if answer == "yes":
        yield Finding("clock", "ok", "synchronised with a time server")
    elif answer == "no":
        yield Finding(
            "clock", "limited", "not synchronised with a time server", "timedatectl set-ntp on"
        )


def _also_in_cron(tasks: Sequence[Task]) -> list[tuple[Task, CrontabJob]]:
    if not any(map(os.path.exists, crontabs.DAEMONS)):
        return []
    items = (item for crontab in crontabs.installed() for item in crontab.read())
    commands = []
    for job in items:
        if isinstance(job, CrontabJob) and not job.ignored_because:
            parts = []
            with contextlib.suppress(OSError):
                parts = job_per_script(job, crontabs.scripts_in)
            texts = {job.command, *(part.command for part in parts)}
            texts |= {part.script for part in parts if part.script}
            commands += [(text, job.user, job) for text in texts]
    return list(also_run_elsewhere(tasks, commands))


def _also_in_timers(tasks: Sequence[Task]) -> list[tuple[Task, str]] | None:
    """None if there is no systemd to ask."""
    commands = []
    try:
        for timer in systemd_units.timers_in_use():
            service = systemd_units.properties_of(systemd_units.properties_of(timer)["Unit"])
            variables = dict(pair.split("=", 1) for pair in service.get("Environment", ()))
            user = None if service.get("DynamicUser") else service.get("User") or "root"
            for line in exec_lines(service, "ExecStart"):
                with contextlib.suppress(InvalidError):
                    commands.append((to_command(line, variables), user, timer))
    except RefusedError:
        return None
    return list(also_run_elsewhere(tasks, commands))


def _check_timers(duplicates: Sequence[tuple[Task, str]] | None) -> Iterator[Finding]:
    for task, timer in duplicates or ():
        state = systemd_units.properties_of(timer)["UnitFileState"]
        fix = f"systemctl {_STOP_COMMANDS.get(state, 'disable --now')} {shlex.quote(timer)}"
        yield Finding("timers", "fault", f"{timer} also runs the command of {task.key}", fix)
    if duplicates == []:
        yield Finding("timers", "ok", "no task's command is also run by a timer of the system")


def _check_cron(duplicates: Sequence[tuple[Task, CrontabJob]]) -> Iterator[Finding]:
    for task, job in duplicates:
        where = job.file if crontabs.is_system(job.file) else f"crontab -e -u {job.user}"
        fix = f"remove line {job.line} in {where}"
        yield Finding("cron", "fault", f"cron also runs the command of {task.key}", fix)
    if not duplicates:
        seen = "" if os.geteuid() == 0 else " that you may read"
        yield Finding("cron", "ok", f"no task's command is also in a crontab{seen}")


def _print_findings(findings: Sequence[Finding]) -> None:
    margin = _NAME_WIDTH + 2
    for name in dict.fromkeys(finding.name for finding in findings):
        group = [finding for finding in findings if finding.name == name]
        for finding in group[:_MAX_FINDINGS_SHOWN]:
            text = finding.detail + (f"\nTo fix it: {finding.fix}" if finding.fix else "")
            lines = ("\n" + " " * margin).join(wrap(text, margin))
            print(styled_for_stdout(*_MARKS[finding.state]), f"{name:<{_NAME_WIDTH}}{lines}")
        if len(group) > _MAX_FINDINGS_SHOWN:
            print(f"{'':<{margin}}and {len(group) - _MAX_FINDINGS_SHOWN:,} more; --json lists all")
