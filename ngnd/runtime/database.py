"""`ctx.sqlite`: tasks' own SQLite databases."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from _thread import get_ident
from collections.abc import Iterable, Iterator, Mapping, Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Arguments = Sequence[Any] | Mapping[str, Any]
    Statement = str | tuple[str, Arguments] | Mapping[str, Any]

BUSY_TIMEOUT_S = 60  # how long a write waits for another's to end
_MIGRATIONS_TABLE = "_ngn_migrations"


class QueryResult:
    """The result of one statement. A row is indexed by a column's name or position."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self.rows: list[sqlite3.Row] = cursor.fetchall()
        self.columns: list[str] = [column[0] for column in cursor.description or ()]
        self.rows_affected: int = max(cursor.rowcount, 0)
        self.last_insert_rowid: int | None = cursor.lastrowid

    def __iter__(self) -> Iterator[sqlite3.Row]:
        return iter(self.rows)


class Database:
    """One database file. Each thread and each process that uses it gets its own connection."""

    def __init__(self, path: str, *, sync_each_commit: bool = False) -> None:
        self.path = path
        self._sync_each_commit = sync_each_commit
        self._clients: dict[tuple[int, int], sqlite3.Connection] = {}
        self._spares: dict[int, sqlite3.Connection] = {}  # by process
        self._borrowed: set[sqlite3.Connection] = set()

    @property
    def client(self) -> sqlite3.Connection:
        """This thread's connection, in autocommit mode."""
        owner = os.getpid(), get_ident()
        if owner not in self._clients:
            client = self._clients[owner] = self._connect()
            client.row_factory = sqlite3.Row
            client.execute("PRAGMA foreign_keys = ON")
        return self._clients[owner]

    def execute(self, sql: str, args: Arguments = ()) -> QueryResult:
        return QueryResult(self.client.execute(sql, args))

    def batch(self, statements: Iterable[Statement]) -> list[QueryResult]:
        """Run all the statements or none. Each is SQL, (sql, args) or {"sql":, "args":}."""
        if isinstance(statements, (str, Mapping)):
            raise TypeError("batch takes a list of statements; for one, use execute")
        parts = [_sql_and_arguments(statement) for statement in statements]
        with transaction(self.client) as client:
            return [QueryResult(client.execute(*each)) for each in parts]

    def _connect(self) -> sqlite3.Connection:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        client = sqlite3.connect(
            self.path, timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        # A commit writes whole pages, and tasks mostly commit a small row at a time.
        client.execute("PRAGMA page_size = 1024")
        client.execute("PRAGMA wal_autocheckpoint = 4000")
        _enter_wal(client)
        # A run syncs once, as it ends: see _flush.
        client.execute(f"PRAGMA synchronous = {'FULL' if self._sync_each_commit else 'NORMAL'}")
        return client

    def _borrow(self) -> sqlite3.Connection:
        """A connection for several threads to share. It is reused, to save parsing the schema."""
        spare = self._spares.pop(os.getpid(), None)
        if spare is None:
            spare = self._connect()
            # Otherwise a statement that changes over 64 KiB writes its undo journal to a file.
            spare.execute("PRAGMA temp_store = MEMORY")
        self._borrowed.add(spare)
        return spare

    def _return_borrowed(self, spare: sqlite3.Connection) -> None:
        """Keep a borrowed connection for reuse, unless one is kept or its file was deleted."""
        same_file = spare in self._borrowed
        self._borrowed.discard(spare)
        is_kept = same_file and self._spares.setdefault(os.getpid(), spare) is spare
        if not is_kept:
            spare.close()

    def _migrate(self, steps: Mapping[str, str], table: str = _MIGRATIONS_TABLE) -> set[str]:
        """Run the steps that `table` does not list. Returns the listed ids that are not steps."""
        done: set[str] = set()
        cursor = self.client.cursor()
        cursor.row_factory = None  # the task may have set its own on the connection
        if cursor.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchall():
            done = {row[0] for row in cursor.execute(f"SELECT id FROM {table}")}
        if steps.keys() - done:
            with contextlib.closing(self._connect()) as client:
                client.execute(
                    f"CREATE TABLE IF NOT EXISTS {table}"
                    " (id TEXT PRIMARY KEY, applied_at INTEGER NOT NULL)"
                )
                for name, script in steps.items():
                    if name not in done:
                        _apply_migration(client, table, name, script)
        return done - set(steps)

    def _roll_back_open_transaction(self) -> bool:
        """Roll back what this thread has begun. Returns whether there was anything."""
        client = self._clients.get((os.getpid(), get_ident()))
        if client is None or not client.in_transaction:
            return False
        client.rollback()
        return True

    def _flush(self) -> None:
        """Put what was written on disk, so that a power cut cannot undo a recorded success."""
        if self._clients:
            with contextlib.suppress(FileNotFoundError), open(self.path + "-wal", "rb") as log:
                os.fdatasync(log.fileno())

    def close(self) -> None:
        """Close every thread's connection. The next use opens a new one."""
        self._borrowed.clear()
        for clients in (self._clients, self._spares):
            while clients:
                clients.popitem()[1].close()


class TaskDatabase(Database):
    """The task's own database, which can also open and delete others in its folder."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder = os.path.realpath(folder)
        super().__init__(self._resolve_inside_folder(name))
        self._opened: dict[str, Database] = {self.path: self}

    def init_db(
        self, file: str | os.PathLike[str], migrations: Iterable[Mapping[str, str]] = ()
    ) -> Database:
        """Open `file`, below the task's folder, and run each {"id":, "up":} that has not run."""
        path, steps = self._resolve_inside_folder(file), _checked_migrations(migrations)
        database = self._open(path)
        database.client  # noqa: B018 - makes the file
        if steps:
            database._migrate(steps)
        return database

    def destroy_db(self, file: str | os.PathLike[str] | None = None) -> None:
        """Delete a database, by default the task's own. It need not exist."""
        path = self.path if file is None else self._resolve_inside_folder(file)
        if path in self._opened:
            self._opened[path].close()
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as content:
            if content.read(16) not in (b"", b"SQLite format 3\0"):
                raise ValueError(f"{path} is not a SQLite database, so it is left alone")
        for suffix in ("-wal", "-shm", "-journal", ""):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path + suffix)

    def _open(self, path: str) -> Database:
        return self._opened.setdefault(path, Database(path))

    def _resolve_inside_folder(self, file: str | os.PathLike[str]) -> str:
        path = os.path.realpath(os.path.join(self._folder, file))
        if os.path.isabs(file) or not path.startswith(os.path.join(self._folder, "")):
            raise ValueError(
                f"{os.fspath(file)!r} is not a relative path that stays inside {self._folder}; "
                'give a name such as "cache.db"'
            )
        return path

    def _roll_back_all(self) -> list[str]:
        """Roll back this thread's open transactions, and return their files."""
        return [
            path for path, each in list(self._opened.items()) if each._roll_back_open_transaction()
        ]

    def _flush_all(self) -> None:
        for database in list(self._opened.values()):
            database._flush()


@contextlib.contextmanager
def transaction(client: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """All or nothing, as part of the caller's own transaction if one is open."""
    nested = client.in_transaction
    client.execute("SAVEPOINT ngn" if nested else "BEGIN IMMEDIATE")
    try:
        yield client
        client.execute("RELEASE ngn" if nested else "COMMIT")
    except BaseException:
        if client.in_transaction and nested:
            client.execute("ROLLBACK TO ngn")
            client.execute("RELEASE ngn")
        elif client.in_transaction:
            client.execute("ROLLBACK")
        raise


def _enter_wal(client: sqlite3.Connection) -> None:
    # When two processes switch a new file at once, SQLite refuses one without waiting.
    end = time.monotonic() + BUSY_TIMEOUT_S
    while True:
        try:
            client.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if "readonly" in str(error):
                return
            if "locked" not in str(error) or time.monotonic() > end:
                raise
            time.sleep(0.005)


def _sql_and_arguments(statement: Statement) -> tuple[str, Arguments]:
    if isinstance(statement, str):
        return statement, ()
    if not isinstance(statement, Mapping):
        sql, args = statement
        return sql, args
    if "sql" not in statement or statement.keys() - {"sql", "args"}:
        raise ValueError(f'a statement has the keys "sql" and "args", not {list(statement)}')
    return statement["sql"], statement.get("args", ())


def _checked_migrations(migrations: Iterable[Mapping[str, str]]) -> dict[str, str]:
    steps: dict[str, str] = {}
    for step in migrations:
        well_formed = isinstance(step, Mapping) and set(step) == {"id", "up"}
        if not well_formed or not isinstance(step["up"], str):
            raise ValueError(f'migration {len(steps) + 1} must be {{"id": NAME, "up": SQL}}')
        if str(step["id"]) in steps:
            raise ValueError(f"two migrations have the id {step['id']!r}; give each its own")
        steps[str(step["id"])] = step["up"]
    return steps


def _apply_migration(client: sqlite3.Connection, table: str, name: str, script: str) -> None:
    """Run a script whole, unless another process has just done so."""
    literal = client.execute("SELECT quote(?)", (name,)).fetchone()[0]
    # executescript ends any open transaction, so it has to begin its own.
    opening = f"BEGIN IMMEDIATE; INSERT INTO {table} VALUES ({literal}, {time.time() * 1000:.0f});"

    def deny_transaction_control(action: int, *_: object) -> int:
        if action == sqlite3.SQLITE_TRANSACTION and client.in_transaction:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    try:
        client.set_authorizer(deny_transaction_control)
        try:
            client.executescript(opening + script)
        finally:
            client.set_authorizer(lambda *_: sqlite3.SQLITE_OK)
        client.commit()
    except sqlite3.Error as error:
        client.rollback()
        if not client.execute(f"SELECT 1 FROM {table} WHERE id = ?", (name,)).fetchone():
            hint = "; leave out BEGIN and COMMIT" if "not authorized" in str(error) else ""
            raise type(error)(f"migration {name!r} was rolled back: {error}{hint}") from None
