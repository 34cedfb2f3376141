"""Turning a crontab's jobs into definitions that behave as they did, and saying where not."""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.channels import MAILTO, parse_mail_address
from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.fields import build_task
from ngnd.core.importers.crontab import CrontabJob
from ngnd.core.importers.pam_env import PamFile, pam_variables
from ngnd.core.problem import InvalidError
from ngnd.core.task import Origin

_SHELL = "/bin/sh"
_PATH = "/usr/bin:/bin"
# A task is not named after a command that only prepares, or a word that runs the next word.
_SETUP_COMMAND = re.compile(r"\[\[?|test|cd|command|which|sleep|export|umask|source|\.|fi|\}|true")
_WRAPPER_WORD = re.compile(
    r"if|then|else|!|\{|exec|env|nice|ionice|nohup|time|timeout|flock|sudo|chronic|run-parts"
    r"|(ba|da|z)?sh|(python|php|perl|ruby|node)[0-9.]*|-.*|[0-9]+[smhd]?|\w+=.*|.*\.lock"
)
_LEADING_TEST = re.compile(
    r"(^|[;&{]\s*)(! +)?(\S*/)?(test|\[\[?|command -v|which|e?grep|pgrep|pidof|mountpoint)"
    r" [^;|]*&&"
)
# The last command of a line, if exit code 1 is one of its normal answers.
_ENDS_IN_AN_ANSWER = re.compile(
    r"(?:^|[|;]|&&)\s*(?:\S*/)?([efz]?grep|pgrep|pkill|diff|cmp|flock(?= +-\w*n| +--nonblock))\s"
    r"""(?:'[^']*'|"[^"]*"|>&|[^|;&'"])*$"""
)
_RUN_PARTS = re.compile(
    r"(?:/usr)?(?:/bin/)?run-parts +(?:--report +)?(/[\w./-]+)(?= *($|[;)>&|]))"
)
_USUAL_USERS = ("root", "www-data")  # which may be a copied line's user even if not on this host


class CronAccount(NamedTuple):
    """What a user's cron jobs start with on this host."""

    home: str | None = None  # if it exists
    umask: int = 0o022
    pam_items: tuple[tuple[str, str], ...] = ()  # the values of pam_env's `@{NAME}`


class CronHost(NamedTuple):
    """The facts about this machine that decide how cron runs a job."""

    timezone: str
    pam_files: tuple[PamFile, ...]  # that set variables for every job, in order
    accounts: Mapping[str, CronAccount]  # of the users that exist
    mistaken_users: Collection[str]  # commands' first words that are accounts, and not programs
    mailer: bool  # it has a sendmail
    anacron: bool  # anacron is installed


def job_per_script(job: CrontabJob, list_scripts: Callable[[str], list[str]]) -> list[CrontabJob]:
    """For a line that calls run-parts, the same line for each script. Otherwise only the job."""
    if not (found := _RUN_PARTS.search(job.command)):
        return [job]
    before, after = job.command[: found.start()], job.command[found.end() :]
    return [
        job._replace(command=before + script + after, script=script, comments=())
        for script in list_scripts(found[1])
    ]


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
    if job.script:
        return "/".join(job.script.split("/")[-2:])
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
    account = host.accounts.get(job.user, CronAccount())
    inherited = {
        name: value
        for name, value in pam_variables(host.pam_files, dict(account.pam_items)).items()
        if name not in ("HOME", "LOGNAME", "PATH", "SHELL")
    }
    env = {"SHELL": _SHELL, "PATH": _PATH, "LANG": "C", **inherited, **job.variables}
    to = [MAILTO + address for address in _recipients(job, host) if _is_address(address)]
    umask = CronAccount().umask if job.script else account.umask  # run-parts sets its own
    fields = {
        "key": key,
        "schedule": job.schedule,
        "timezone": None if job.schedule == "@reboot" else host.timezone,
        "user": job.user,
        "command": job.command,
        "stdin": job.stdin,
        "shell": env["SHELL"],
        "cwd": env.get("HOME") or account.home,
        "umask": None if umask == CronAccount().umask else f"{umask:03o}",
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
    if job.script:  # run-parts runs one at a time
        fields |= {"exclusive": job.script.rpartition("/")[0], "lock_wait": "24h"}
    if job.ignored_because:
        fields["enabled"] = False
    try:
        build_task(fields, Origin("", ""))
    except DefinitionError as error:
        raise InvalidError(str(error.problems[0])) from None
    return fields


def _recipients(job: CrontabJob, host: CronHost) -> list[str]:
    written = job.variables.get("MAILTO", job.user if host.mailer else "")
    return written.replace(",", " ").split()


def _is_address(text: str) -> bool:
    try:
        parse_mail_address(text)
    except InvalidError:
        return False
    return True


def remarks_on(job: CrontabJob, host: CronHost) -> Iterator[str]:
    """What cron did badly here, and what will look different from now on."""
    command = job.command
    if job.user not in host.accounts:
        yield f"there is no user {job.user} on this host"
    for text in _recipients(job, host):
        if not _is_address(text) and text != "/dev/null":
            yield f"{text[:80]} in MAILTO is not a mail address, so it gets no mail"
    first_word, *arguments = command.split()
    if arguments and (first_word in _USUAL_USERS or first_word in host.mistaken_users):
        yield f"{job.user} would run {first_word} as a program; if that is a user, give --system"
    if job.cut and _looks_truncated(command):
        yield "a % cuts the command short, so it is broken under cron too; cron wanted \\%"
    if "/run/systemd/system" in command:
        yield "it looks for systemd, most likely to do nothing there because a timer does its work"
    if "/usr/sbin/anacron ||" in command and host.anacron:
        yield "it does nothing while anacron is installed"
    if _LEADING_TEST.search(command) and "||" not in command and not command.startswith("if "):
        yield "when its test is false the run counts as failed; move the test to `condition`"
    if found := _ENDS_IN_AN_ANSWER.search(command):
        yield (
            f"{found[1]} can exit with 1 when all is well, and the run then counts as failed;"
            " add `success_codes: [0, 1]`"
        )
    if _RUN_PARTS.search(command):
        yield "its scripts share one task and one outcome; --split gives each a task of its own"
    if re.search(r"[^&>]&\s*$", command):
        yield "it goes into the background, so the run lasts for as long as that process does"


def _looks_truncated(command: str) -> bool:
    try:
        shlex.split(command)
    except ValueError:
        return True
    unclosed = command.count("(") > command.count(")") or command.count("`") % 2 == 1
    return unclosed or re.search(r"\bdate\b[^;|&]* \+\S*$", command) is not None
