"""The history of release 0.1.0: read as it is, and migrated whole."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

from ngnd.store import schema
from tests.support import histories

RELEASED = Path(__file__).parents[1] / "fixtures/0.1.0/ngn.sqlite"


def columns(db):
    tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    sql = "SELECT name FROM pragma_table_info(?)"
    return {table: [name for (name,) in db.execute(sql, [table])] for (table,) in tables}


def contents(db, layout):
    return {
        table: db.execute(f"SELECT {', '.join(names)} FROM {table}").fetchall()
        for table, names in layout.items()
    }


def test_a_migration_keeps_every_value_and_gives_the_current_layout(tmp_path):
    path = shutil.copy(RELEASED, tmp_path)
    with (
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db,
        contextlib.closing(histories.create(tmp_path / "new.sqlite")) as new,
    ):
        old_layout = columns(db)
        before = contents(db, old_layout)
        assert (schema.check_readable(db), bool(before["task_runs"])) == (1, True)
        schema.migrate(db, path)
        assert schema.check_readable(db) == schema.VERSION
        assert contents(db, old_layout) == before
        assert columns(db) == columns(new)
        assert db.execute("PRAGMA page_size").fetchone() == (schema.PAGE_BYTES,)


def test_commands_read_it_before_any_scheduler_has_migrated_it(project):
    path = Path(shutil.copy(RELEASED, project.root))
    project.write("tasks/count.yaml", "schedule: '@manual'\ncommand: 'true'")
    commands = (["runs"], ["runs", "count"], ["show", "1"], ["logs", "1"], ["list"], ["metrics"])
    for command in commands:
        done = project.ngn(*command, "--json")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)
    assert json.loads(project.ngn("status", "--json").stdout)["tasks"] == 2
    assert path.read_bytes() == RELEASED.read_bytes()
