"""ngn import-crontab"""

from __future__ import annotations

import argparse
import os
import re
import stat
import sys
from collections.abc import Iterator

from ngnd.cli import crontabs
from ngnd.cli.crontabs import Crontab
from ngnd.cli.imported import ImportedTask, make_output_private, print_tasks, with_shared_values
from ngnd.cli.terminal import print_stderr
from ngnd.core import words
from ngnd.core.cron.expression import check_zone
from ngnd.core.importers import crontab_tasks
from ngnd.core.importers.crontab import CrontabJob
from ngnd.core.importers.remarks import ImportRemark
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.system.accounts import is_user

_OWN_FIELDS = ("key", "enabled", "schedule", "command", "stdin")  # the others may be shared
_MAX_COMMENT_LINES = 5  # a longer block is about the file, not the job
_COMMENTED_OUT_JOB = re.compile(r"#+\s*(@[a-z]+\s|[0-9*]\S*\s+[0-9*]|m\s+h\s)")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="a crontab, or - for stdin")
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument(
        "--system",
        action="store_true",
        help="read the system format, in which each line names its user",
    )
    whose.add_argument("-u", "--user", metavar="NAME", help="whose crontab it is (default: yours)")
    parser.add_argument("--timezone", metavar="ZONE", help="cron's zone (default: this host's)")
    parser.add_argument(
        "--split",
        action="store_true",
        help="make a task of each script in /etc/cron.daily and similar folders",
    )
    parser.epilog = (
        "With no FILE, reads what is piped in, or else what is installed: the user's\n"
        "crontab, or with --system /etc/crontab and /etc/cron.d. Prints YAML, and\n"
        "exits 1 if a line could not be imported. See ngn help crontab."
    )


def run(args: argparse.Namespace) -> int:
    tabs = list(_chosen_crontabs(args))
    found = [item for tab in tabs for item in tab.read()]
    jobs = [item for item in found if isinstance(item, CrontabJob)]
    if args.split:
        jobs = [
            part for job in jobs for part in crontab_tasks.job_per_script(job, crontabs.scripts_in)
        ]
    remarks = [item for item in found if isinstance(item, ImportRemark)]
    host = crontab_tasks.CronHost(
        timezone=check_zone(args.timezone) if args.timezone else crontabs.timezone(),
        pam_files=crontabs.pam_files(),
        accounts=crontabs.accounts(job.user for job in jobs),
        mistaken_users=crontabs.mistaken_users(jobs),
        mailer=os.path.exists("/usr/sbin/sendmail"),
        anacron=os.path.exists("/usr/sbin/anacron"),
    )
    tasks = []
    for job, key in zip(jobs, crontab_tasks.task_keys(jobs), strict=True):
        try:
            tasks.append(ImportedTask(crontab_tasks.task_fields(job, key, host), _comments(job)))
        except InvalidError as error:
            remarks.append(ImportRemark(job.file, job.line, str(error), fatal=True))
        else:
            remarks += (
                ImportRemark(job.file, job.line, text)
                for text in crontab_tasks.remarks_on(job, host)
            )
    if not all(tab.public for tab in tabs):
        make_output_private()
    print_tasks(with_shared_values(tasks, _OWN_FIELDS))
    for item in sorted(set(remarks)):
        print_stderr(str(item))
    if not host.mailer and any(isinstance(task.fields.get("notify"), dict) for task in tasks):
        print_stderr("There is no /usr/sbin/sendmail for MAILTO; install one, or use a channel.")
    failed = sum(item.fatal for item in remarks)
    print_stderr(_summary(jobs, len(tasks), failed, host.timezone))
    return 1 if failed else 0


def _chosen_crontabs(args: argparse.Namespace) -> Iterator[Crontab]:
    def user(path: str) -> str | None:
        if args.system or (not args.user and crontabs.is_system(path)):
            return None
        return str(args.user or crontabs.spool_owner(path) or crontabs.caller())

    paths = args.files
    if not paths and sys.stdin and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
        piped = crontabs.from_stream(sys.stdin.buffer, "stdin", user("-"))
        # Under ssh or Ansible stdin is an empty pipe, and a flag says what was meant.
        if piped.text or not (args.system or args.user):
            yield piped
            return
    if not (paths or args.system):
        yield crontabs.of_user(args.user or crontabs.caller())
        return
    for path in paths or crontabs.system_files():
        if path == "-":
            yield crontabs.from_stream(sys.stdin.buffer, "stdin", user(path))
        elif crontabs.is_ignored_by_cron(path):
            print_stderr(f"{path}: ignored, as cron does not read a file with such a name")
        elif not os.path.exists(path) and is_user(path):
            raise RefusedError(f"there is no file {path}; for that user's crontab: --user {path}")
        else:
            yield crontabs.from_file(path, user(path))


def _comments(job: CrontabJob) -> list[str]:
    comments = job.comments if len(job.comments) <= _MAX_COMMENT_LINES else ()
    kept = [
        line
        for line in comments
        if line.strip("# \t")
        and not _COMMENTED_OUT_JOB.match(line)
        and line.replace("\t", "").isprintable()
    ]
    if job.ignored_because:
        kept.append(f"# Disabled, because cron ignored its whole file: {job.ignored_because}.")
    return kept


def _summary(jobs: list[CrontabJob], imported: int, failed: int, timezone: str) -> str:
    left = f"; {words.count(failed, 'line')} not imported" if failed else ""
    if not imported:
        return f"No tasks{left}."
    users = ", ".join(sorted({job.user for job in jobs}))
    return (
        f"{words.count(imported, 'task')}, run as {users}, in {timezone}{left}."
        " Cron runs each job too until you remove its line; ngn doctor checks for that."
    )
