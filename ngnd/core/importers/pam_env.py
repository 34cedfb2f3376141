"""The variables that pam_env(8) sets, as it reads its two kinds of file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_OPTION = re.compile(r'[ \t]+(DEFAULT|OVERRIDE)=("[^"]*"|[^"\s]\S*|)')
_EXPANSION = re.compile(r"\\([$@\"\\]?)|([$@])\{([^}]*)\}")
_MAX_VALUE_CHARS = 8192  # pam_env's own limit


class PamFile(NamedTuple):
    """The text of pam_env.conf, or of a file such as /etc/environment."""

    text: str
    is_conf: bool = False


def pam_variables(files: tuple[PamFile, ...], items: Mapping[str, str]) -> dict[str, str]:
    """What is set once `files` have been read in order. `items` has the values of `@{NAME}`."""
    variables: dict[str, str] = {}
    for file in files:
        for line in _lines(file.text):
            found = _conf_setting(line, variables, items) if file.is_conf else _assignment(line)
            if found is None:
                continue
            name, value = found
            if value is None:
                variables.pop(name, None)
            else:
                variables[name] = value
    return variables


def _lines(text: str) -> Iterator[str]:
    """A # starts a comment anywhere, even inside quotes. A backslash at the end joins two lines."""
    joined = ""
    for line in text.split("\n"):
        content, comment, _ = line.partition("#")
        if not content.strip(" \t"):
            continue
        if not comment and content.rstrip(" \t").endswith("\\"):
            joined += content.rstrip(" \t")[:-1]
        else:
            yield (joined + content).lstrip(" \t")
            joined = ""


def _assignment(line: str) -> tuple[str, str | None] | None:
    """A name alone unsets its variable."""
    found = re.fullmatch(r"(?:export )?(\w+)(?:=(.*))?", line, re.ASCII)
    if not found:
        return None
    name, value = found.groups()
    if value and value[0] in "'\"":  # the quotes need not match, and only those at the ends go
        value = re.sub("['\"]$", "", value[1:])
    return name, value


def _conf_setting(
    line: str, variables: Mapping[str, str], items: Mapping[str, str]
) -> tuple[str, str | None] | None:
    """`NAME DEFAULT=value OVERRIDE=value`. With no value, the variable is unset."""

    def replace(found: re.Match[str]) -> str:
        escaped, kind, name = found.groups()
        return escaped if kind is None else (variables if kind == "$" else items).get(name, "")

    name = line.split()[0] if line.strip() else ""
    rest = line[len(name) :]
    if _OPTION.sub("", rest).strip(" \t"):
        return None
    if "=" in name:  # not the documented form, but PAM takes it as an assignment
        name, _, value = name.partition("=")
        return name, value
    options = {
        option: _EXPANSION.sub(replace, text[1:-1] if text[0] == '"' else text)[:_MAX_VALUE_CHARS]
        for option, text in _OPTION.findall(rest)
        if text
    }
    return name, options.get("OVERRIDE") or options.get("DEFAULT")
