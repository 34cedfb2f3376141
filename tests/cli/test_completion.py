"""Tab, pressed in the real shells."""

import os
import shutil

import pytest

from tests.support import need, wait_for
from tests.support.project import BIN
from tests.support.terminals import Running

SHELLS = {
    "bash": (["--norc", "-i"], "source <(ngn completion bash)"),
    "zsh": (["-f", "-i"], "autoload compinit; compinit -uD; source <(ngn completion zsh)"),
    "fish": (["--no-config", "-i"], "ngn completion fish | source"),
}
ODD_KEY = "odd $(touch pwned) key"
# What is typed before Tab, and the last word after it.
CASES = [
    ("ngn expl", "explain"),
    ("ngn run:o", "run:once"),
    ("ngn runs --sin", "--since"),
    ("ngn runs --status fai", "failure"),
    ("ngn runs --status=fai", "--status=failure"),
    ("ngn --root project logs -n 3 rep", "reports/sales"),
    ("ngn trigger --root=project odd", ODD_KEY),
    ("ngn trigger --root project 'odd", ODD_KEY),
    ("ngn runs --root proj", "project"),
    ("ngn check project/tas", "project/tasks"),
    ("ngn check some", "some.yaml"),
    ("ngn next --cron x --timezone Europe/Berl", "Europe/Berlin"),
]


@pytest.mark.parametrize("name", SHELLS)
def test_tab(name, project, add_run, tmp_path):
    need(shutil.which(name), f"{name} is not installed")
    add_run("reports/sales")
    add_run(ODD_KEY)
    (tmp_path / "some.yaml").touch()
    flags, set_up = SHELLS[name]
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    results = tmp_path / "results"
    results.touch()
    with Running([name, *flags], columns=200, cwd=tmp_path, env=env) as shell:
        shell.type(f"{set_up}; echo re''ady\n")
        shell.expect("ready")
        for number, (typed, word) in enumerate(CASES, 1):
            # Ctrl-A, then in front of the line a command that writes down its last word.
            shell.type(f"{typed}\t\x01sh -c 'for w; do :; done; echo \"$w\" >> results' \n")
            wait_for(lambda n=number: results.read_text().count("\n") == n, typed)
            assert results.read_text().splitlines()[-1].rstrip("/") == word
    assert not (tmp_path / "pwned").exists()
