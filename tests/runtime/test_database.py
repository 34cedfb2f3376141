import multiprocessing
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tasks import local_context

THREE = """
    CREATE TABLE a (text TEXT);  -- a comment; with a semicolon
    CREATE TRIGGER copy AFTER INSERT ON a BEGIN SELECT 1; SELECT 2; END;
    INSERT INTO a VALUES ('x;y')
"""


def column(db, sql):
    return [row[0] for row in db.execute(sql)]


def test_the_file_is_made_on_first_use(ctx, tmp_path):
    assert ctx.sqlite.path == str(tmp_path / "job.db")
    assert not list(tmp_path.iterdir())
    ctx.sqlite.execute("CREATE TABLE t (n)")
    added = ctx.sqlite.execute("INSERT INTO t VALUES (:n), (2)", {"n": 1})
    assert (added.rows_affected, added.last_insert_rowid) == (2, 2)
    found = local_context(tmp_path).sqlite.execute("SELECT n FROM t WHERE n > ?", [1])
    assert (found.columns, found.rows[0]["n"], found.rows[0][0]) == (["n"], 2, 2)


def test_a_batch_is_all_or_nothing(ctx):
    db = ctx.sqlite
    db.batch(["CREATE TABLE t (n UNIQUE)", {"sql": "INSERT INTO t VALUES (?)", "args": [1]}])
    clash = [("INSERT INTO t VALUES (?)", [2]), "INSERT INTO t VALUES (1)"]
    with pytest.raises(sqlite3.IntegrityError):
        db.batch(clash)
    db.execute("BEGIN")
    db.execute("INSERT INTO t VALUES (3)")
    with pytest.raises(sqlite3.IntegrityError):
        db.batch(clash)
    db.execute("COMMIT")
    assert column(db, "SELECT n FROM t") == [1, 3]
    with pytest.raises(ValueError, match="params"):
        db.batch([{"sql": "SELECT ?", "params": [1]}])


def test_a_migration_runs_whole_and_once(ctx):
    steps = [{"id": "it's first", "up": THREE}]
    ctx.sqlite.init_db("sub/cache.db", steps)
    steps.append({"id": "b", "up": "ALTER TABLE a ADD COLUMN n"})
    db = ctx.sqlite.init_db(file="sub/cache.db", migrations=steps)
    assert [tuple(row) for row in db.execute("SELECT * FROM a")] == [("x;y", None)]
    assert column(db, "SELECT id FROM _ngn_migrations ORDER BY rowid") == ["it's first", "b"]


@pytest.mark.parametrize(
    ("rest", "message"), [("SELECT nonsense", "no such column"), ("COMMIT; SELECT 1", "leave out")]
)
def test_a_failed_migration_leaves_nothing(ctx, rest, message):
    with pytest.raises(sqlite3.Error, match=f"'one' was rolled back.*{message}"):
        ctx.sqlite.init_db("c.db", [{"id": "one", "up": f"CREATE TABLE a (n); {rest}"}])
    db = ctx.sqlite.init_db("c.db", [{"id": "one", "up": THREE}])
    assert column(db, "SELECT text FROM a") == ["x;y"]


@pytest.mark.parametrize("steps", [[{"id": "a"}], ["SELECT 1"], [{"id": "a", "up": ""}] * 2])
def test_malformed_migrations_are_refused(ctx, steps):
    with pytest.raises(ValueError, match="migration"):
        ctx.sqlite.init_db("c.db", steps)


def test_processes_that_race_migrate_once(tmp_path):
    forks = multiprocessing.get_context("fork")
    together = forks.Barrier(4)

    def migrate():
        for round_ in range(10):
            together.wait(60)
            ctx = local_context(tmp_path)
            ctx.queue("q", db=ctx.sqlite.init_db(f"{round_}.db", [{"id": "1", "up": THREE}]))

    racers = [forks.Process(target=migrate) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 4
    assert column(local_context(tmp_path).sqlite.init_db("9.db"), "SELECT * FROM a") == ["x;y"]


@pytest.mark.parametrize(
    "file", ["../x.db", "a/../../x.db", "../tasks2/x.db", "{home}/x.db", "out/x.db", "link.db", ""]
)
def test_no_path_leaves_the_folder(tmp_path, file):
    home = tmp_path / "tasks"
    home.mkdir()
    (home / "out").symlink_to(tmp_path)
    (home / "link.db").symlink_to(tmp_path / "x.db")
    for call in (local_context(home).sqlite.init_db, local_context(home).sqlite.destroy_db):
        with pytest.raises(ValueError, match="stays inside"):
            call(file.format(home=home))
    assert list(tmp_path.iterdir()) == [home]


def test_destroy_removes_databases_only(ctx, tmp_path):
    (tmp_path / "job.py").write_text("precious")
    ctx.sqlite.execute("CREATE TABLE t (n)")
    ctx.sqlite.init_db("other.db", [{"id": "1", "up": THREE}])
    for file in (None, "other.db", "absent.db"):
        ctx.sqlite.destroy_db(file)
    with pytest.raises(ValueError, match="not a SQLite database"):
        ctx.sqlite.destroy_db("job.py")
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]
    ctx.sqlite.execute("CREATE TABLE t (n)")


def test_threads_have_their_own_transactions(ctx):
    ctx.sqlite.execute("CREATE TABLE t (n)")

    def add(n):
        ctx.sqlite.execute("BEGIN IMMEDIATE")
        ctx.sqlite.execute("INSERT INTO t VALUES (?)", [n])
        ctx.sqlite.execute("ROLLBACK" if n % 2 else "COMMIT")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(100)))
    assert column(ctx.sqlite, "SELECT n FROM t ORDER BY n") == list(range(0, 100, 2))
