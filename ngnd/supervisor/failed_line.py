"""Finding the line and the command at which a script stopped under the default shell.

Bash is given an ERR trap, which reports them on stderr. A descriptor of its own would be inherited
by every program that the script runs, and some, such as LVM's, complain of that.
"""

from __future__ import annotations

import re

from ngnd.core.definitions.redaction import without_passwords
from ngnd.core.spec import DEFAULT_SHELL
from ngnd.supervisor.output import OutputStream, RunLog

# The report is readable, because a script that redirects its stderr will find it there. The outer
# redirections keep the trap out of the trace of `set -x`. It is one line, or LINENO would be off.
ERR_TRAP = (
    "trap '{ case $- in *e*)"
    r' printf "ngn: exit code %d at line %d, in a pipeline of %d: %s\n"'
    ' "$?" "$LINENO" "${#PIPESTATUS[@]}" "${BASH_COMMAND%%[[:cntrl:]]*}" >&3 || :;'
    " esac; } 3>&2 2>/dev/null' ERR"
)
_REPORT_START = b"ngn: exit code "
_REPORT = re.compile(rb"(\d{1,3}) at line (\d{1,9}), in a pipeline of (\d{1,9}): (.*)\n")
_SEVERAL_COMMANDS = re.compile(r"[\n;|`]|\$\(")
_MAX_SHOWN_CHARS = 200


def script_to_trace(argv: list[str]) -> str | None:
    """The text that `argv` gives the default shell, if it has several commands that could fail.

    A single command needs no trap, and is better off without: bash then execs it, with no fork.
    """
    is_script = tuple(argv[:-1]) == DEFAULT_SHELL and _SEVERAL_COMMANDS.search(argv[-1].strip())
    return argv[-1] if is_script else None


class ScriptStderr(OutputStream):
    """A script's stderr, which goes to the log without the report of `ERR_TRAP`."""

    def __init__(self, script: str, log: RunLog) -> None:
        super().__init__("stderr", "warning", log)
        self._script = script
        self._report: re.Match[bytes] | None = None

    def feed(self, data: bytes) -> None:
        start = data.rfind(_REPORT_START)
        if start >= 0 and (report := _REPORT.match(data, start + len(_REPORT_START))):
            self._report = report
            data = data[:start] + data[report.end() :]
        super().feed(data)

    def where_it_failed(self, exit_code: int) -> str | None:
        """Such as `line 3: make`. It quotes only the script, and never an expanded variable."""
        if self._report is None:
            return None
        reported_code, number, pipeline_length = map(int, self._report.groups()[:3])
        lines = self._script.split("\n")
        if reported_code != exit_code or not 1 <= number <= len(lines):
            return None
        command = self._report[4].decode(errors="replace")
        # Bash names only the last command of a pipeline, and under `eval` names expanded text.
        if pipeline_length > 1 or _without_spaces(command) not in _without_spaces(self._script):
            command = lines[number - 1]
        shown = without_passwords(self._log.masker.mask_text(command.strip()))
        if len(shown) > _MAX_SHOWN_CHARS:
            shown = f"{shown[:_MAX_SHOWN_CHARS]}…"
        return f"line {number}: {shown}"


def _without_spaces(text: str) -> str:
    """Bash spaces a command in its own way."""
    return "".join(text.split())
