"""Turning a crontab's jobs into definitions that behave as they did, and saying where not."""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.channels import MAILTO, check_channel_name
from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.fields import build_task
from ngnd.core.importers.crontab import CrontabJob
from ngnd.core.locations import SERVICE_USER
from ngnd.core.problem import InvalidError
from ngnd.core.task import FileTarget, Origin, Task
from ngnd.core.triggers.manual import ManualTrigger

_SHELL = "/bin/sh"
_PATH = "/usr/bin:/bin"
# A task is not named after a command that only prepares, or a word that runs the next word.
_SETUP_COMMAND = re.compile(r"\[\[?|test|cd|command|which|sleep|export|umask|source|\.|fi|\}|true")
_WRAPPER_WORD = re.compile(
    r"if|then|else|!|\{|exec|env|nice|ionice|nohup|time|timeout|flock|sudo|chronic|run-parts"
    r"|(ba|da|z)?sh|(python|php|perl|ruby|node)[0-9.]*|-.*|[0-9]+[smhd]?|\w+=.*|.*\.lock"
)
_LEADING_TEST = r"(^|[;&{]\s*)(test|\[\[?|command -v|which) [^;|]*&&"


class CronAccount(NamedTuple):
    """What a user's cron jobs start with on this host."""

    home: str | None = None  # if it exists
    umask: int = 0o022


class CronHost(NamedTuple):
    """The facts about this machine that decide how cron runs a job."""

    timezone: str
    variables: Mapping[str, str]  # that PAM gives to every job
    accounts: Mapping[str, CronAccount]  # of the users that exist
    mailer: bool  # it has a sendmail
    anacron: bool  # anacron is installed


def task_keys(jobs: Sequence[CrontabJob]) -> list[str]:
    """A key for each job, which does not depend on their order."""
    base_keys = [_base_key(job) for job in jobs]
    found = [""] * len(jobs)
    uses = dict.fromkeys(base_keys, 0)
    # Jobs with one base key are ordered by their variables, which may be secret and are not hashed.
    tie_breakers = [(sorted(job.variables.items()), job.stdin) for job in jobs]
    for index in sorted(range(len(jobs)), key=tie_breakers.__getitem__):
        base_key = base_keys[index]
        uses[base_key] += 1
        found[index] = base_key if uses[base_key] == 1 else f"{base_key}-{uses[base_key]}"
    return found


def _base_key(job: CrontabJob) -> str:
    digest = hashlib.sha256(f"{job.user}\n{job.schedule}\n{job.command}".encode()).hexdigest()
    name = "-".join(
        re.findall("[A-Za-z0-9_]+", f"{job.user[:32]} {_program_name(job.command)[:40]}")
    )
    return f"{name or 'job'}-{digest[:6]}"


def _program_name(command: str) -> str:
    """The name of the program that does a command's real work, to name its task after."""
    for part in re.split(r"[;&|()]+", re.sub(r"\$\([^()]*\)|'[^']*'", "", command)):
        for word in part.split():
            name = word.strip('"')
            if "=" not in name:
                name = name.rpartition("/")[2]
            if _SETUP_COMMAND.fullmatch(name):
                break
            if name and not _WRAPPER_WORD.fullmatch(name):
                return re.sub(r"\.(sh|py|php|pl|rb|js)$", "", name)
    return "job"


def task_fields(job: CrontabJob, key: str, host: CronHost) -> dict[str, Any]:
    """The fields of a task that behaves as the job did. Raises InvalidError if none can."""
    # Cron's own variables hide PAM's. With no LANG it leaves the C locale, where we set UTF-8.
    inherited = {
        name: value
        for name, value in host.variables.items()
        if name not in ("HOME", "LOGNAME", "PATH", "SHELL")
    }
    env = {"SHELL": _SHELL, "PATH": _PATH, "LANG": "C", **inherited, **job.variables}
    to, account = _recipients(job, host), host.accounts.get(job.user, CronAccount())
    fields = {
        "key": key,
        "schedule": job.schedule,
        "timezone": None if job.schedule == "@reboot" else host.timezone,
        "user": job.user,
        "command": job.command,
        "stdin": job.stdin,
        "shell": env["SHELL"],
        "cwd": env.get("HOME") or account.home,
        "umask": None if account.umask == CronAccount().umask else f"{account.umask:03o}",
        "env": env,
        "overlap": "allow",
        "timeout": "none",
        "allow_setuid": True,
        "leftovers": "wait",
        "notify": {"to": to, "output": True, "recovery": False} if to else None,
    }
    if not to and "MAILTO" in job.variables:
        fields["notify"] = "none"  # or the service would mail its failures to root
    fields = {name: value for name, value in fields.items() if value}
    try:
        build_task(fields, Origin("", ""))
    except DefinitionError as error:
        raise InvalidError(str(error.problems[0])) from None
    return fields


def _recipients(job: CrontabJob, host: CronHost) -> list[str]:
    written = job.variables.get("MAILTO", job.user if host.mailer else "")
    names = [MAILTO + address for address in written.replace(",", " ").split()]
    for name in names:
        check_channel_name(name, {})
    return names


def remarks_on(job: CrontabJob, host: CronHost) -> Iterator[str]:
    """What cron did badly here, and what will look different from now on."""
    command = job.command
    if job.user not in host.accounts:
        yield f"there is no user {job.user} on this host"
    if job.cut and _looks_truncated(command):
        yield "a % cuts the command short, so it is broken under cron too; cron wanted \\%"
    if "/run/systemd/system" in command:
        yield "it looks for systemd, most likely to do nothing there because a timer does its work"
    if "/usr/sbin/anacron ||" in command and host.anacron:
        yield "it does nothing while anacron is installed"
    if re.search(_LEADING_TEST, command) and "||" not in command and not command.startswith("if "):
        yield "when its test is false the run counts as failed; move the test to `condition`"
    if re.search(r"[^&>]&\s*$", command):
        yield "it goes into the background, so the run lasts for as long as that process does"


def _looks_truncated(command: str) -> bool:
    try:
        shlex.split(command)
    except ValueError:
        return True
    unclosed = command.count("(") > command.count(")") or command.count("`") % 2 == 1
    return unclosed or re.search(r"\bdate\b[^;|&]* \+\S*$", command) is not None


def also_run_by_cron(
    tasks: Iterable[Task], jobs: Iterable[CrontabJob]
) -> Iterator[tuple[Task, CrontabJob]]:
    """Scheduled tasks whose command cron runs too, wherever each sends its output."""
    by_command: dict[str, list[CrontabJob]] = {}
    for job in jobs:
        by_command.setdefault(_without_redirects(job.command), []).append(job)
    for task in tasks:
        if task.enabled and isinstance(task.target, FileTarget) and task.timing != ManualTrigger():
            argv = task.target.argv
            command = argv[-1] if argv[-2:-1] == ("-c",) else shlex.join(argv)
            for job in by_command.get(_without_redirects(command), ()):
                if task.user in (job.user, SERVICE_USER, None):  # the last two are defaults
                    yield task, job


def _without_redirects(command: str) -> str:
    return re.sub(r"( ?[12&]?>>? ?[^ >]+){1,3}$", "", " ".join(command.split()))
