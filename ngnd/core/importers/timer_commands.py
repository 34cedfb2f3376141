"""A service's commands, conditions and variables, as fields."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.importers.timer_draft import TaskDraft, duration
from ngnd.core.importers.unit_file import INFINITY, Unit
from ngnd.core.problem import InvalidError

Command = str | list[str]

_SHELL = "bash -f"  # as in a unit, a * in a variable's value matches no files
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_WHOLE_VARIABLE = re.compile(rf"\$({_NAME})")
_QUOTING = re.compile(r"""['"\\]""")
_IN_WORD = re.compile(rf"(\$\$|\$\{{{_NAME}\}})")


class ExecLine(NamedTuple):
    """One command of a service, from a property such as `ExecStartEx`."""

    path: str
    argv: list[str]
    flags: list[str]  # what its prefixes mean

    @property
    def as_root(self) -> bool:
        return "privileged" in self.flags or "no-setuid" in self.flags


def exec_lines(properties: Mapping[str, Any], name: str) -> list[ExecLine]:
    return [ExecLine(*entry[:3]) for entry in properties.get(f"{name}Ex", ())]


def to_command(line: ExecLine, variables: Mapping[str, str]) -> Command:
    """A list, or text for the shell if variables must be expanded at each run."""
    words = [line.path, *line.argv[1:]]
    expands = "no-env-expand" not in line.flags
    has_variables = expands and any(
        _WHOLE_VARIABLE.fullmatch(word) or set(_IN_WORD.findall(word)) - {"$$"} for word in words
    )
    is_renamed = line.argv[0] != line.path
    if not (has_variables or is_renamed):
        return [word.replace("$$", "$") for word in words] if expands else words
    text = " ".join(
        _shell_word(word, variables) if expands else shlex.quote(word) for word in words
    )
    if is_renamed:
        return f"exec -a {shlex.quote(line.argv[0])} {text}"
    return text if os.path.isabs(line.path) else f"exec {text}"  # the program, never a builtin


def _shell_word(word: str, variables: Mapping[str, str]) -> str:
    if whole := _WHOLE_VARIABLE.fullmatch(word):
        value = variables.get(whole[1], "")
        if not _QUOTING.search(value):
            return word
        try:  # systemd obeys the quotes in such a value, and a shell does not
            return shlex.join(shlex.split(value))
        except ValueError:
            raise InvalidError(f"the quotes in the value of {whole[1]} do not close") from None
    parts = ["$" if part == "$$" else part for part in _IN_WORD.split(word)]
    quoted = (
        f'"{part}"' if index % 2 and part != "$" else shlex.quote(part)
        for index, part in enumerate(parts)
        if part
    )
    return "".join(quoted) or "''"


def _as_text(command: Command) -> str:
    return shlex.join(command) if isinstance(command, list) else command.removeprefix("exec ")


def add_variables(draft: TaskDraft) -> set[str]:
    """Returns the names of those that its files now give a value with quotes in it."""
    env = dict(pair.split("=", 1) for pair in draft.value("Environment") or ())
    from_files: dict[str, str] = {}
    paths = []
    for path, is_optional in draft.value("EnvironmentFile", "EnvironmentFiles") or ():
        if re.search(r"[*?\[]", path):
            raise InvalidError(f"EnvironmentFile={path} is a pattern; name each file")
        from_files |= draft.host.read_variables(path)
        paths.append(f"-{path}" if is_optional else path)
    if env and (setting := draft.use("EnvironmentFile")):
        draft.remark(
            setting,
            "`env` wins over `env_file`, unlike in systemd, so it has only what no file sets now",
        )
    draft.fields["env"] = {name: value for name, value in env.items() if name not in from_files}
    draft.fields["env_file"] = paths[0] if len(paths) == 1 else paths
    return {name for name, value in from_files.items() if _QUOTING.search(value)}


class CommandConverter:
    """Adds the fields that say what runs: `condition`, `command` or `steps`, and `finally`."""

    def __init__(self, draft: TaskDraft, quoted_in_files: set[str]) -> None:
        self._draft = draft
        self._quoted_in_files = quoted_in_files
        self._properties = draft.service.properties
        self._is_oneshot = self._properties["Type"] == "oneshot"
        self._is_root = draft.fields["user"] == "root"
        self._needs_shell = False
        self._secret_paths: dict[str, str] = {}  # the variable for each credential's path

    def add_fields(self, delay_s: int) -> None:
        """`delay_s` is how long the run waits before its first command."""
        self._add_credentials()
        self._add_condition()
        self._add_steps(delay_s)
        self._add_finally()
        if self._needs_shell:
            self._draft.fields["shell"] = _SHELL

    def _lines(self, name: str) -> list[ExecLine]:
        setting = self._draft.use(name)
        lines = exec_lines(self._properties, name)
        escapes_sandbox = any("privileged" in line.flags for line in lines)
        if setting and escapes_sandbox and "sandbox" in self._draft.fields:
            self._draft.remark(setting, "a command with + runs as root, but in the sandbox")
        return lines

    def _command(self, line: ExecLine) -> Command:
        argv = list(line.argv)
        for path, variable in self._secret_paths.items():
            whole_path = re.compile(re.escape(path) + r"(?![\w.-])")
            argv[1:] = [whole_path.sub(f"${{{variable}}}", word) for word in argv[1:]]
        for name in self._quoted_in_files:
            # Its words are not written into the command, since a file's values may be secret.
            if f"${name}" in argv and (setting := self._draft.use("EnvironmentFile")):
                self._draft.remark(setting, f"a shell would not obey the quotes in ${name}")
                self._draft.lose_protection(setting)
        command = to_command(line._replace(argv=argv), self._draft.fields["env"])
        self._needs_shell |= isinstance(command, str)
        return command

    def _script(self, lines: Sequence[ExecLine]) -> list[str]:
        """Each command as text that can be joined with &&."""
        self._needs_shell = True
        texts = []
        for line in lines:
            text = _as_text(self._command(line))
            texts.append(f"{{ {text} || true; }}" if "ignore-failure" in line.flags else text)
        return texts

    def _add_credentials(self) -> None:
        """Each becomes a secret as a file. Its variable is the one that held its path, if any."""
        draft = self._draft
        if not (setting := draft.use("LoadCredential")):
            return
        secrets, env = draft.fields.setdefault("secrets", {}), draft.fields["env"]
        for name, source in self._properties["LoadCredential"]:
            if not os.path.isabs(source):
                draft.leave_out(setting, f"{name} is not a file; if it is in use, add `secrets`")
                continue
            path = f"/run/credentials/{draft.service.name}/{name}"
            holders = [variable for variable, value in env.items() if value == path]
            if not holders:
                holders = [re.sub(r"\W", "_", name.upper(), flags=re.ASCII) + "_FILE"]
                draft.remark(setting, f"{name} is at ${holders[0]}, not in $CREDENTIALS_DIRECTORY")
            for variable in holders:
                env.pop(variable, None)
                secrets[variable] = {"path": source, "as": "file"}
            for spelling in (path, f"${{CREDENTIALS_DIRECTORY}}/{name}"):
                self._secret_paths[spelling] = holders[0]

    def _add_condition(self) -> None:
        draft = self._draft
        checks = list(self._checks("Condition"))
        lines = self._lines("ExecCondition")
        needs_root = not self._is_root and any(line.as_root for line in lines)
        if needs_root and (setting := draft.use("ExecCondition")):
            draft.lose_protection(setting)
            lines = []
        if len(checks) == 1 and not lines:
            draft.fields["condition"] = checks[0]
        elif checks or lines:
            texts = [*map(shlex.join, checks), *self._script(lines)]
            draft.fields["condition"] = " && ".join(texts) + " || exit 1"

    def _checks(self, kind: str) -> Iterator[list[str]]:
        """Commands that have systemd test the units' `Condition…` or `Assert…` settings."""
        draft = self._draft
        groups = []
        for unit in (draft.timer, draft.service):
            for name in unit.settings:
                if name.startswith(kind) and (setting := draft.use(name, unit)):
                    about_files = re.match("Condition(Path|File|Directory)", name)
                    if name.endswith(("User", "Group")):
                        draft.remark(setting, "this now tests the job's account, and not systemd's")
                    elif about_files and not self._is_root:
                        draft.remark(
                            setting, "this is now tested with the rights of the job's user"
                        )
            groups.append(_conditions(unit, f"{kind}s"))
        # Of the tests with |, one must pass in each unit, so two such groups cannot be joined.
        if not all(any("=|" in test for test in group) for group in groups):
            groups = [list(dict.fromkeys(itertools.chain(*groups)))]
        yield from (["systemd-analyze", "condition", *group] for group in groups if group)

    def _add_steps(self, delay_s: int) -> None:
        draft = self._draft
        steps: list[dict[str, Any]] = []
        if delay_s:
            steps.append({"name": "delay", "command": ["sleep", str(delay_s)]})
        for check in self._checks("Assert"):
            steps.append({"name": "assert", "command": check} | self._user(as_root=True))
        kinds = ["ExecStartPre", "ExecStart", "ExecStartPost", "ExecStop"]
        if not self._is_oneshot and (setting := draft.use("ExecStartPost")):
            draft.remark(setting, "this now runs after the main command has ended")
        for kind in kinds:
            steps += [self._step(line, is_main=kind == "ExecStart") for line in self._lines(kind)]
        if len(steps) == 1 and not steps[0].keys() & {"user", "allow_failure"}:
            del steps[0]["name"]
            draft.fields |= steps[0]
        else:
            _name_steps(steps)
            draft.fields["steps"] = steps
        draft.fields.setdefault("timeout", "none")

    def _step(self, line: ExecLine, *, is_main: bool) -> dict[str, Any]:
        draft = self._draft
        step = {"name": os.path.basename(line.path), "command": self._command(line)}
        options = self._user(as_root=line.as_root)
        if "ignore-failure" in line.flags:
            options["allow_failure"] = True
        codes, signals = draft.value("SuccessExitStatus") or ([], [])
        if is_main and codes:
            options["success_codes"] = sorted({0, *codes})
        if is_main and signals and (setting := draft.use("SuccessExitStatus")):
            draft.remark(setting, "a command that a signal ends always counts as failed")
        start_limit = draft.value("TimeoutSec", "TimeoutStartUSec")
        limit = draft.value("TimeoutStartSec", "TimeoutStartUSec") or start_limit
        run_limit = draft.value("RuntimeMaxSec", "RuntimeMaxUSec")
        if is_main and not self._is_oneshot:
            limit = run_limit
        if limit and limit != INFINITY:
            options["timeout"] = duration(limit)
        return step | options

    def _user(self, *, as_root: bool) -> dict[str, Any]:
        return {"user": "root"} if as_root and not self._is_root else {}

    def _add_finally(self) -> None:
        draft = self._draft
        lines = self._lines("ExecStopPost")
        if not lines or not (setting := draft.use("ExecStopPost")):
            return
        if len({line.as_root for line in lines}) > 1 and not self._is_root:
            draft.lose_protection(setting)
            return
        is_plain = len(lines) == 1 and "ignore-failure" not in lines[0].flags
        command = self._command(lines[0]) if is_plain else " && ".join(self._script(lines))
        user = self._user(as_root=lines[0].as_root)
        draft.fields["finally"] = {"command": command, **user} if user else command
        draft.remark(setting, "it gets NGN_STATUS, and not SERVICE_RESULT or EXIT_STATUS")


def _conditions(unit: Unit, property_name: str) -> list[str]:
    """As lines of a unit file, which systemd lists last first."""
    return [
        f"{name}={'|' * is_trigger}{'!' * is_negated}{value.replace('%', '%%')}"
        for name, is_trigger, is_negated, value, _ in reversed(unit.properties[property_name])
    ]


def _name_steps(steps: Sequence[dict[str, Any]]) -> None:
    """Steps are named after their programs. Those that share one are numbered."""
    names = [re.sub(r"[^\w.-]", "-", step["name"]).strip(".-")[:50] or "step" for step in steps]
    for position, (step, name) in enumerate(zip(steps, names, strict=True), 1):
        is_free = names.count(name) == 1 and name not in ("command", "condition", "finally")
        step["name"] = name if is_free else f"{name} {position}"
