import csv
import hashlib
import io
import signal
import sqlite3

import psutil
import pytest

from tests.support import wait_for


def test_rows_go_to_stdout_and_the_count_to_stderr(project, add_run):
    add_run(status="failure")
    add_run()
    add_run()
    done = project.ngn("sql", "SELECT status, COUNT(*) FROM task_runs GROUP BY status")
    assert done.stdout.split() == ["status", "COUNT(*)", "failure", "1", "success", "2"]
    assert done.stderr == "2 rows\n"


def test_json_carries_any_value(report, db):
    query = "SELECT 1 AS a, NULL AS a, x'00ff' AS b, 9e999 AS c, CAST(x'ff' AS TEXT) AS d"
    assert report("sql", query) == [{"a": 1, "a_": None, "b": "00ff", "c": "Inf", "d": r"\xff"}]
    assert report("sql", "SELECT 1 WHERE 0") == []


def test_max_width_cuts_text_in_the_table_only(project, report, db):
    query = "SELECT printf('%.100c', 'x') AS text, 1234567890123 AS number"

    def cells(*flags):
        return project.ngn("sql", query, *flags).stdout.split()[2:]

    assert cells() == ["x" * 59 + "…", "1234567890123"]
    assert cells("--max-width", 5) == ["xxxx…", "1234567890123"]
    assert cells("--max-width", 0)[0] == report("sql", query)[0]["text"] == "x" * 100


def test_csv_cells_stay_text(project, add_run):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1"]
    add_run(output=[*formulas, 'a "b", c\r\nd'])
    done = project.ngn("sql", 'SELECT value AS "=v", -1 FROM logs', "--csv", text=False)
    header, *rows = csv.reader(io.StringIO(done.stdout.decode(), newline=""))
    assert header == ["'=v", "'-1"]
    assert rows == [*([f"'{text}", "-1"] for text in formulas), ['a "b", c\r\nd', "-1"]]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM task_runs",
        "WITH old AS (SELECT 1) DELETE FROM task_runs RETURNING id",
        "DROP TABLE logs",
        "CREATE TEMP TABLE scratch (a)",
        "ATTACH 'made.sqlite' AS other",
        "ATTACH 'file:made.sqlite?mode=rwc' AS other",
        "VACUUM INTO 'made.sqlite'",
        "VACUUM",
        "PRAGMA user_version = 9",
        "PRAGMA JOURNAL_MODE(WAL)",
        "PRAGMA query_only = OFF",
    ],
)
def test_nothing_is_written_without_write(project, add_run, statement):
    def files():
        paths = filter(lambda path: path.is_file(), project.root.iterdir())
        return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in paths}

    add_run()
    before = files()
    done = project.ngn("sql", statement, cwd=project.root)
    assert done.returncode == 1
    assert "--write" in done.stderr
    assert files() == before


def test_write(project, add_run):
    add_run()
    assert project.ngn("sql", "DELETE FROM task_runs", "--write").stderr == "1 row changed\n"
    assert project.rows("SELECT * FROM task_runs") == []


def test_another_database_is_read_and_never_made(project, report):
    path = project.root / "tasks" / "pages? 100%.db"
    assert project.ngn("sql", "--db", path, "CREATE TABLE t (a)", "--write").returncode == 1
    assert not path.exists()
    sqlite3.connect(path).executescript("CREATE TABLE t (a); INSERT INTO t VALUES (7)")
    assert report("sql", "--db", path, "SELECT * FROM t") == [{"a": 7}]
    assert report("sql", "--db", path, "PRAGMA table_info(t)")[0]["name"] == "a"


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("SELECT * FROM taskruns", "did you mean task_runs?"),
        ("SELECT exitcode FROM task_runs", "did you mean exit_code?"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("SELEC 1", "syntax error"),
    ],
)
def test_a_bad_query_is_explained(project, db, query, said):
    done = project.ngn("sql", query)
    assert (done.returncode, done.stdout) == (1, "")
    assert said in done.stderr


def test_help_lists_every_column(project, db):
    text = project.ngn("sql", "--help").stdout
    for table in ("task_runs", "logs", "tasks", "task_versions", "timings", "kvs", "locks"):
        columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
        assert f"{table} {', '.join(columns)}" in " ".join(text.split())


def test_ctrl_c_ends_an_endless_query(launch, db):
    query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    asking = launch("sql", query)
    wait_for(psutil.Process(asking.process.pid).open_files, "it to open a file")
    wait_for(lambda: psutil.Process(asking.process.pid).cpu_times().user > 0.5, "it to be busy")
    asking.process.send_signal(signal.SIGINT)
    assert (asking.finish(), asking.text) == (-signal.SIGINT, "")
