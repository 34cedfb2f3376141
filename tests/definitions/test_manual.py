"""The manual names every field and setting, and its examples load."""

import contextlib
import os
import re
import sqlite3
from pathlib import Path

import pytest

from ngnd.core import locations
from ngnd.core.definitions import field_kinds
from ngnd.core.definitions.fields import ALIASES, FIELDS, build_task
from ngnd.core.definitions.yaml_text import yaml_definitions, yaml_documents
from ngnd.core.task import Origin
from ngnd.sources.check_paths import check_paths
from ngnd.sources.rows import RowParser
from ngnd.sources.settings_file import RETENTION_PARTS, options, parse_settings
from ngnd.sources.source_settings import source_options
from ngnd.sources.sqlite import SqliteSource, create_database

TOP = Path(__file__).parents[2]
DEFINITIONS = (TOP / "man/ngn.d.5.md").read_text()
SETTINGS = (TOP / "man/ngn.yaml.5.md").read_text()
PROJECT = locations.project("/p")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def rows_under(heading, text):
    tables = re.findall(rf"^\| {heading} \|.*?\n\n", text, re.MULTILINE | re.DOTALL)
    return set(re.findall(r"^\| `(\w+)` \|", "".join(tables), re.MULTILINE))


def test_the_tables_have_exactly_the_fields_and_settings():
    assert rows_under("Field", DEFINITIONS) == FIELDS.keys()
    assert rows_under("Limit", DEFINITIONS) == field_kinds.LIMIT_PARTS.keys()
    assert rows_under("Option", SETTINGS.partition("## Trust")[0]) == options(PROJECT).keys()
    assert rows_under("Type", SETTINGS) == source_options(PROJECT).keys()


def test_every_part_is_named():
    parts = field_kinds.SANDBOX_PARTS | field_kinds.RETRY_PARTS | field_kinds.NOTIFY_PARTS
    assert [name for name in (*parts, *ALIASES) if f"`{name}`" not in DEFINITIONS] == []
    names = {name for parts in source_options(PROJECT).values() for name in parts}
    assert [name for name in (*names, *RETENTION_PARTS) if f"`{name}`" not in SETTINGS] == []


EXAMPLES = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in [TOP / "README.md", *sorted(TOP.glob("man/*.md"))]
    for number, block in enumerate(blocks(page.read_text(), "ya?ml"))
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_yaml_example_loads(example):
    (_, first), *_ = yaml_documents(example.encode(), "example")
    if isinstance(first, dict) and first.keys() <= options(PROJECT).keys():
        is_service = example.startswith("# /etc/")
        assert parse_settings(
            example.encode(), locations.SERVICE if is_service else PROJECT, "example"
        )
        return
    for definition in yaml_definitions(example.encode(), "example", "example"):
        assert build_task(
            definition.fields, Origin("", "example"), key=definition.key, handwritten=True
        )


def test_the_yaml_examples_of_the_last_release_load(released_source):
    pages = [released_source / "README.md", *released_source.glob("man/*.md")]
    examples = [block for page in pages for block in blocks(page.read_text(), "yaml")]
    assert len(examples) == 12
    for example in examples:
        test_a_yaml_example_loads(example)


def test_the_row_and_the_line_file_load(tmp_path, manual):
    page = (manual / "ngn.yaml.5.md").read_text()
    path = os.fspath(tmp_path / "definitions.sqlite")
    create_database(path)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(*blocks(page, "sql"))
    (row,) = SqliteSource(path).read()
    assert build_task(RowParser().parse(row).fields, Origin("", "")).timeout == 60_000
    (tmp_path / "schedule.txt").write_text(*blocks(page, "text"))
    tasks, problems, _ = check_paths(parse_settings(b"", PROJECT, ""), [f"{tmp_path}/schedule.txt"])
    assert ([task.key for task in tasks], problems) == (["report", "sweep"], [])
