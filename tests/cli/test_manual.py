"""The manual keeps up with the commands, the schema and the journal."""

import argparse
import os
import re
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from ngnd.api.user_sql import table_columns
from ngnd.cli import main, parsers
from ngnd.core import run
from ngnd.daemon import journal_entries
from tests.support import histories, release
from tests.support.project import BIN

REPOSITORY = Path(__file__).parents[2]
NGN = (REPOSITORY / "man/ngn.1.md").read_text()
HISTORY = (REPOSITORY / "man/ngn-history.5.md").read_text()


def sections(page):
    return dict(re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", page, re.M | re.S))


def test_every_command_has_a_section():
    assert sections(NGN).keys() == parsers.COMMANDS.keys()


@pytest.mark.parametrize("name", parsers.COMMANDS)
def test_a_commands_flags_are_those_in_its_section(name):
    actions = parsers.load_command(name)[1]._actions
    real = {flag for a in actions if a.help != argparse.SUPPRESS for flag in a.option_strings}
    section = sections(NGN)[name]
    synopsis = section.strip().partition("\n")[0]
    assert real - set(re.findall(r"-[\w-]+", section)) <= {"-h", "--help", "--root"}
    assert set(re.findall(r"(?<![\w-])--?\w[\w-]*", synopsis)) <= real


def test_tables_and_columns_are_those_of_the_schema(db):
    def columns(section):
        first_cells = re.findall(r"^\| (`.*?`) \|", section.split("| `reason` | |")[0], re.M)
        return set(re.findall(r"\w+", " ".join(first_cells)))

    documented = {table: columns(section) for table, section in sections(HISTORY).items()}
    assert documented == {table: set(names) for table, names in table_columns(db).items()}


def test_every_status_reason_and_trigger_is_explained():
    constants = [value for name, value in vars(run).items() if name.isupper()]
    skips = [text for text in constants if isinstance(text, str) and text != run.ALL_TASKS]
    words = [*get_args(run.Status), *get_args(run.Reason), *get_args(run.RunCause), *skips]
    assert [word for word in [*words, run.lock_held("NAME")] if f"`{word}`" not in HISTORY] == []


def test_every_journal_field_is_explained():
    code = "".join(path.read_text() for path in (REPOSITORY / "ngnd").rglob("*.py"))
    fields = set(re.findall(r"\b(NGN_\w+)=\w", code))
    assert "NGN_STREAM" in fields
    ids = {journal_entries.STARTED, journal_entries.ENDED, journal_entries.SKIPPED}
    assert [name for name in fields | ids if f"`{name}`" not in HISTORY] == []


@pytest.mark.parametrize("page", ["ngn.1.md", "ngn-history.5.md"])
def test_examples_run(project, manual, page):
    histories.build(project.locations.history, 200)
    script = "".join(release.examples(manual / page, "sh"))
    # With no scheduler and a failing task, status is right to exit 1.
    script = script.replace("ngn status\n", "! ngn status\n")
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=project.root, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_help_prints_each_page_that_a_message_names(capsys):
    code = "".join(path.read_text() for path in (REPOSITORY / "ngnd").rglob("*.py"))
    topics = set(re.findall(r"ngn help ([a-z]+(?:\.[a-z]+)?)\b", code))
    assert {"tasks", "ngn.d"} <= topics
    for topic in [*topics, "ngn-queues(7)", "ngn-ui"]:
        assert main.main(["help", topic]) == 0
        assert capsys.readouterr().out.startswith("# ngn")
    assert main.main(["help", "taks"]) == 1
    assert "did you mean tasks?" in capsys.readouterr().err
