"""ngn completion: each shell's script asks ngn itself, which answers from its own parsers."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import sqlite3

from ngnd.cli import main
from ngnd.cli.history import Reader
from ngnd.core.problem import RefusedError
from ngnd.store import queries

# The answer's first line says what to complete: files, folders, or the words that follow.
SCRIPTS = {
    "bash": r"""# bash completion for ngn
_ngn() {
    local -a answer
    local line=${COMP_LINE:0:COMP_POINT}
    mapfile -t answer < <(ngn completion bash --line="$line" --word="$2" 2>/dev/null)
    COMPREPLY=("${answer[@]:1}")
    case ${answer[0]-} in
        files) compopt -o default ;;
        folders) compopt -o dirnames ;;
    esac
}
complete -F _ngn ngn
""",
    "zsh": r"""#compdef ngn
_ngn() {
    local -a answer
    local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
    answer=("${(@f)$(ngn completion zsh --line=$line 2>/dev/null)}")
    compset -P '--[^=]#='
    case $answer[1] in
        files) _files ;;
        folders) _files -/ ;;
        words) shift answer; _describe ngn answer ;;
    esac
}
if [[ $funcstack[1] == _ngn ]]; then _ngn "$@"; else compdef _ngn ngn; fi
""",
    "fish": r"""# fish completion for ngn
function __ngn_complete
    set -l answer (ngn completion fish --line=(commandline -cp | string collect) 2>/dev/null)
    switch "$answer[1]"
        case files
            __fish_complete_path (commandline -ct)
        case folders
            __fish_complete_directories (commandline -ct)
        case words
            string join -- \n $answer[2..]
    end
end
complete -c ngn -f -a '(__ngn_complete)'
""",
}
PATHS = {"FILE": "files", "PATH": "files", "DIR": "folders"}

Choices = dict[str, str]  # word: description


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "bash:  source <(ngn completion bash)   in ~/.bashrc\n"
        "zsh:   source <(ngn completion zsh)    in ~/.zshrc, after compinit\n"
        "fish:  ngn completion fish > ~/.config/fish/completions/ngn.fish"
    )
    parser.add_argument("shell", choices=SCRIPTS, metavar="SHELL", help="bash, zsh or fish")
    parser.add_argument("--line", help=argparse.SUPPRESS)  # what is typed, up to the cursor
    parser.add_argument("--word", default="", help=argparse.SUPPRESS)  # the part bash will replace


def run(args: argparse.Namespace) -> int:
    if args.line is None:
        print(SCRIPTS[args.shell], end="")
        return 0
    (*before, current), quote = _split(args.line)
    flag = ""
    if current.startswith("--") and "=" in current:
        flag, _, current = current.partition("=")
        before.append(flag)
    found = complete(before[1:], current)
    if isinstance(found, str):
        print(found)
        return 0
    print("words")
    for word, description in found.items():
        if not (word.startswith(current) and word.isprintable()):
            continue
        about = description.partition("\n")[0] if description.isprintable() else ""
        if args.shell == "bash":
            rest = word[max(0, len(current) - len(_split(f"{quote}{args.word}")[0][-1])) :]
            print(rest if quote else re.sub(r"([^\w@%+=:,./-])", r"\\\1", rest))
        elif args.shell == "zsh":
            print(re.sub(r"([:\\])", r"\\\1", word) + (f":{about}" if about else ""))
        else:
            print(f"{flag}{'=' * bool(flag)}{word}\t{about}")
    return 0


def _split(line: str) -> tuple[list[str], str]:
    """The words of a line, the last of them being typed, and any quote that is still open."""
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *before, last = shlex.split(f"{line}.{quote}")  # the dot keeps an empty word
            return [*before, last[:-1]], quote
    return [""], ""


def complete(before: list[str], current: str) -> Choices | str:
    """What can follow the words `before`: choices, or `files` or `folders`."""
    parser, command = main.top_parser(), None
    root: str | None = None
    wanting: argparse.Action | None = None  # a flag whose value comes next
    given = 0
    for word in before:
        flag, equals, value = word.partition("=")
        if wanting is None and (action := parser._option_string_actions.get(flag)):
            wanting = None if action.nargs == 0 else action
            if not equals:
                continue
            word = value
        if wanting:
            root = os.path.expanduser(word) if wanting.dest == "root" else root
            wanting = None
        elif command is None and word in main.COMMANDS:
            command, parser = word, main.load(word)[1]
        else:
            given += 1
    if wanting:
        return _values(wanting, root)
    if command is None and not current.startswith("-"):
        return {name: summary for name, (_, summary) in main.COMMANDS.items()}
    positionals = [action for action in parser._actions if not action.option_strings]
    left = [action for index, action in enumerate(positionals) if index >= given]
    left = left or [action for action in positionals if action.nargs in ("*", "+")]
    if left and not current.startswith("-"):
        return _values(left[0], root)
    return {
        flag: action.help or ""
        for flag, action in parser._option_string_actions.items()
        if action.help != argparse.SUPPRESS and flag.startswith("--")
    }


def _values(action: argparse.Action, root: str | None) -> Choices | str:
    kinds = str(action.metavar).split("|")
    if action.choices:
        return dict.fromkeys(map(str, action.choices), "")
    if "TASK" in kinds or "PATTERN" in kinds:
        return _tasks(root)
    if kinds == ["ZONE"]:
        from zoneinfo import available_timezones

        return dict.fromkeys(sorted(available_timezones()), "")
    return PATHS.get(kinds[0], {})


def _tasks(root: str | None) -> Choices:
    """From the history, as reading the sources could leave the shell waiting on a server."""
    try:
        tasks = queries.tasks(Reader(root).db, "key, description")
        return {task["key"]: task["description"] for task in tasks}
    except (RefusedError, sqlite3.Error):
        return {}
