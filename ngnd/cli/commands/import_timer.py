"""ngn import-timer"""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping

from ngnd.cli import systemd_units
from ngnd.cli.imported import ImportedTask, make_output_private, print_tasks
from ngnd.cli.terminal import print_stderr
from ngnd.core import words
from ngnd.core.env_file import EnvFileError, parse_env_file
from ngnd.core.importers.remarks import ImportRemark
from ngnd.core.importers.timer_draft import TaskDraft, TimerHost
from ngnd.core.importers.timer_tasks import convert_timer
from ngnd.core.problem import InvalidError
from ngnd.sources.files import read_file
from ngnd.system.accounts import is_user


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("units", nargs="*", metavar="UNIT", help="a timer, such as logrotate.timer")
    parser.add_argument(
        "--force", action="store_true", help="print a task even if it would lose a protection"
    )
    parser.epilog = (
        "With no UNIT, reads each of the system's timers that is active or enabled.\n"
        "Prints YAML, and exits 1 if a timer could not be imported. See ngn help timers."
    )


def run(args: argparse.Namespace) -> int:
    names = list(dict.fromkeys(map(_timer_name, args.units))) or systemd_units.timers_in_use()
    drafts = []
    for name in names:
        try:
            drafts.append(_import_timer(name, force=args.force))
        except InvalidError as error:
            print_stderr(str(ImportRemark(name, 0, str(error), fatal=True)))
    if any("env" in draft.fields or "env_file" in draft.fields for draft in drafts):
        make_output_private()
    print_tasks([ImportedTask(draft.fields, _comments(draft)) for draft in drafts])
    failed = len(names) - len(drafts)
    summary = words.count(len(drafts), "task") if drafts else "No tasks"
    if failed:
        summary += f"; {words.count(failed, 'timer')} not imported"
    advice = " Systemd runs each job too until you stop its timer; ngn doctor checks for that."
    print_stderr(f"{summary}.{advice if drafts else ''}")
    return 1 if failed else 0


def _timer_name(given: str) -> str:
    return os.path.basename(given).removesuffix(".service").removesuffix(".timer") + ".timer"


def _import_timer(name: str, *, force: bool) -> TaskDraft:
    """Prints the remarks. Raises InvalidError."""
    timer = systemd_units.load_unit(name)
    started = timer.properties["Unit"]
    if not started.endswith(".service"):
        raise InvalidError(f"it starts {started}, which is not a service")
    host = TimerHost(systemd_units.properties_of, _read_variables, os.path.exists, is_user)
    in_use = systemd_units.is_in_use(timer.properties)
    draft = convert_timer(timer, systemd_units.load_unit(started), host, enabled=in_use)
    if not in_use:
        print_stderr(f"{name}: it is neither active nor enabled, so its task has `enabled: false`")
    for remark in draft.remarks:
        print_stderr(str(remark))
    if draft.lost_protections and not force:
        lost = ", ".join(setting.name for setting in draft.lost_protections)
        raise InvalidError(f"it would lose {lost}; keep the timer, or give --force")
    return draft


def _read_variables(path: str) -> Mapping[str, str]:
    try:
        return parse_env_file(read_file(path)[0], path)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InvalidError(f"{path}: {error.strerror}; run this as root") from None
    except EnvFileError as error:
        raise InvalidError(str(error)) from None


def _comments(draft: TaskDraft) -> list[str]:
    names = dict.fromkeys(setting.name for setting in draft.left_out)
    return [f"# Not carried over from {draft.timer.name}: {', '.join(names)}"] if names else []
