"""ngn completion"""

from __future__ import annotations

import argparse

from argcomplete.shell_integration import shellcode

# The argcomplete of Debian 12 has no script for zsh. This one asks in the way that its script for
# fish does, and gets a line for each choice: the word unescaped, a tab, and a description.
_ZSH_SCRIPT = r"""#compdef ngn
_ngn() {
    local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" choice
    local -a choices
    for choice in ${(f)"$(COMP_LINE=$line COMP_POINT=${#line} _ARGCOMPLETE=1 \
            _ARGCOMPLETE_SHELL=fish _ARGCOMPLETE_IFS=$'\n' _ARGCOMPLETE_DFS=$'\t' \
            _ARGCOMPLETE_SUPPRESS_SPACE=1 ngn 8>&1 9>/dev/null 1>&9 2>&9)"}; do
        choice=${${choice//\\/\\\\}//:/\\:}
        choices+=("${${choice%$'\t'}/$'\t'/:}")
    done
    local -a folders=(${(M)choices:#*/})
    choices=(${choices:#*/})
    _describe ngn choices -- folders -S '' || _files
}
if [[ $funcstack[1] == _ngn ]]; then _ngn "$@"; else compdef _ngn ngn; fi
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "bash:  source <(ngn completion bash)   in ~/.bashrc\n"
        "zsh:   source <(ngn completion zsh)    in ~/.zshrc, after compinit\n"
        "fish:  ngn completion fish > ~/.config/fish/completions/ngn.fish"
    )
    parser.add_argument(
        "shell", choices=("bash", "zsh", "fish"), metavar="SHELL", help="bash, zsh or fish"
    )


def run(args: argparse.Namespace) -> int:
    script = _ZSH_SCRIPT if args.shell == "zsh" else shellcode(["ngn"], shell=args.shell)
    print(script, end="")
    return 0
