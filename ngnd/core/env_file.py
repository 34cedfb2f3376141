"""The text of an `env_file`: systemd's dialect, and dotenv's for a project's `.env`."""

from __future__ import annotations

import io
import os
import re

MAX_ENV_FILE_BYTES = 1 << 20

_BLANK_OR_COMMENT = re.compile(r"[ \t\n]+|[#;].*")
_NAME = re.compile(r"(?:export[ \t]+)?([A-Za-z_][A-Za-z0-9_]*)[ \t]*=")
_QUOTED = re.compile(r"""[ \t]*(?:'([^']*)'|"([^"\\]*(?:\\.[^"\\]*)*)")""", re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r"""\\(?:(["\\`$])|\n)""")
_END_OF_VALUE = re.compile(r"[ \t]+#.*|[ \t]*$", re.MULTILINE)
_SPACES = re.compile(r"[ \t]*")
_UNQUOTED_PIECE = re.compile(r"\\(?:\n|\Z)|\\(.)|([ \t]+|[^\\ \t\n]+)")


class EnvFileError(ValueError):
    """A file of variables cannot be parsed. The message quotes nothing, as it may be secret."""

    def __init__(self, path: str, line: int | None) -> None:
        if line is None:
            super().__init__(f"{path} is not UTF-8; save it as UTF-8")
        else:
            super().__init__(f"{path}:{line}: write NAME=value, and close each quote")


def is_dotenv(path: str, *, in_project: bool) -> bool:
    """Whether this is an application's `.env`, which its other tools read in dotenv's dialect."""
    return in_project and os.path.basename(path) == ".env"


def parse_env_file(data: bytes, path: str, *, dotenv: bool = False) -> dict[str, str]:
    """The variables that a file sets. Raises EnvFileError."""
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError:
        raise EnvFileError(path, None) from None
    return _parse_dotenv(text, path) if dotenv else _parse_systemd(text, path)


def names_that_dotenv_reads_differently(data: bytes, path: str) -> list[str]:
    """The variables whose values are not those that release 0.1 gave them, by name."""
    try:
        before, now = parse_env_file(data, path, dotenv=True), parse_env_file(data, path)
    except EnvFileError:
        return []  # no run started with it then, or none starts now
    return sorted(name for name in before | now if before.get(name) != now.get(name))


def _parse_systemd(text: str, path: str) -> dict[str, str]:
    """As systemd's EnvironmentFile, but a line that it would silently drop is an error."""
    variables = {}
    position = 0
    while position < len(text):
        if ignored := _BLANK_OR_COMMENT.match(text, position):
            position = ignored.end()
            continue
        name = _NAME.match(text, position)
        found = _read_value(text, name.end()) if name else None
        if name is None or found is None or "\0" in found[0]:
            raise EnvFileError(path, text.count("\n", 0, position) + 1)
        variables[name[1]], position = found
    return variables


def _read_value(text: str, position: int) -> tuple[str, int] | None:
    """The value that starts at `position`, and where it ends. None if a quote is not closed.

    A value is any number of quoted parts, and then unquoted text in which quotes are literal.
    """
    pieces = []
    while quoted := _QUOTED.match(text, position):
        single, double = quoted.groups()
        pieces.append(_ESCAPE_IN_QUOTES.sub(r"\1", double) if single is None else single)
        position = quoted.end()
    if not _END_OF_VALUE.match(text, position):
        spaces = _SPACES.match(text, position)
        assert spaces
        position = spaces.end()
        if text[position] in "'\"":
            return None
    while not (end := _END_OF_VALUE.match(text, position)):
        piece = _UNQUOTED_PIECE.match(text, position)
        assert piece
        pieces.append(piece[1] or piece[2] or "")
        position = piece.end()
    return "".join(pieces), end.end()


def _parse_dotenv(text: str, path: str) -> dict[str, str]:
    from dotenv.parser import parse_stream  # loaded only when needed: it takes a megabyte

    variables = {}
    for entry in parse_stream(io.StringIO(text)):
        name, value, written = entry.key, entry.value, entry.original.string
        if name is None and not entry.error:
            continue
        valid_name = name and name.isascii() and name.isidentifier()
        if name is None or not valid_name or value is None or "\0" in value:
            # An entry includes the blank lines before it.
            leading_space = written.removesuffix(written.lstrip())
            raise EnvFileError(path, entry.original.line + leading_space.count("\n"))
        variables[name] = value
    return variables
